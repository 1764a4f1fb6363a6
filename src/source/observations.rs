//! Records what the scans of one table have seen in its plain columns (those that are not packed into a
//! tensor). A fit saves how missing values were written, so that prediction can write them the same way.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef};
use colfeed_tensor::ScanProjection;
use parking_lot::Mutex;

use super::convert::has_nan;

/// What has been seen in one column. Nulls and NaNs are tracked only for floats.
#[derive(Clone, Copy, Default)]
pub(crate) struct Observed {
    pub has_null: bool,
    pub has_nan: bool,
    /// Whether some scan has read the column to its end, so that its type can no longer widen.
    pub is_complete: bool,
}

/// What has been seen in each column of a table, by column index.
#[derive(Default)]
pub(crate) struct Observations(Mutex<HashMap<usize, Observed>>);

impl Observations {
    pub fn of(&self, column: usize) -> Observed {
        self.0.lock().get(&column).copied().unwrap_or_default()
    }

    /// Records one batch of a scan. `arrays` has one entry for each of `projections`.
    pub(super) fn add(&self, projections: &[ScanProjection], arrays: &[ArrayRef]) {
        let mut columns = self.0.lock();
        for (projection, array) in projections.iter().zip(arrays) {
            if !array.data_type().is_floating() {
                continue;
            }
            let observed = columns.entry(projection.columns()[0]).or_default();
            if !observed.is_complete {
                observed.has_null |= array.null_count() > 0;
                observed.has_nan = observed.has_nan || has_nan(array);
            }
        }
    }

    /// Records that a scan has read every row of the plain columns among `projections`.
    pub(super) fn complete(&self, projections: &[ScanProjection]) {
        let mut columns = self.0.lock();
        for projection in projections {
            if let ScanProjection::Column(column) = projection {
                columns.entry(*column).or_default().is_complete = true;
            }
        }
    }
}
