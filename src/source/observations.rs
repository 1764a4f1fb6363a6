//! What the scans of one table have seen of its plain columns. A fit records it.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef};
use colfeed_tensor::ScanProjection;
use parking_lot::Mutex;

use super::convert::has_nan;

#[derive(Clone, Copy, Default)]
pub(crate) struct Observed {
    pub has_null: bool,
    pub has_nan: bool,
    /// Whether some scan has read the column to its end, so that its type can no longer widen.
    pub is_complete: bool,
}

#[derive(Default)]
pub(crate) struct Observations(Mutex<HashMap<usize, Observed>>);

impl Observations {
    pub fn of(&self, column: usize) -> Observed {
        self.0.lock().get(&column).copied().unwrap_or_default()
    }

    /// `arrays` has one entry for each thing wanted.
    pub(super) fn add(&self, wanted: &[ScanProjection], arrays: &[ArrayRef]) {
        let mut columns = self.0.lock();
        for (wanted, array) in wanted.iter().zip(arrays).filter(|(_, array)| array.data_type().is_floating())
        {
            let observed = columns.entry(wanted.columns()[0]).or_default();
            if !observed.is_complete {
                observed.has_null |= array.null_count() > 0;
                observed.has_nan = observed.has_nan || has_nan(array);
            }
        }
    }

    pub(super) fn complete(&self, wanted: &[ScanProjection]) {
        let mut columns = self.0.lock();
        for wanted in wanted {
            if let ScanProjection::Column(column) = wanted {
                columns.entry(*column).or_default().is_complete = true;
            }
        }
    }
}
