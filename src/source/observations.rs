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

/// A column's index, and the file and the first row of a row group.
type ChunkKey = (usize, (usize, u64));

/// What has been seen in a table.
#[derive(Default)]
pub(crate) struct Observations {
    /// By column index.
    columns: Mutex<HashMap<usize, Observed>>,
    /// Whether a column has a NaN in a row group, where pruning has had to look.
    nan_in_groups: Mutex<HashMap<ChunkKey, bool>>,
}

impl Observations {
    pub fn of(&self, column: usize) -> Observed {
        self.columns.lock().get(&column).copied().unwrap_or_default()
    }

    pub(super) fn group_has_nan(&self, column: usize, group_start: (usize, u64)) -> Option<bool> {
        self.nan_in_groups.lock().get(&(column, group_start)).copied()
    }

    pub(super) fn record_group_nan(&self, column: usize, group_start: (usize, u64), has_nan: bool) {
        self.nan_in_groups.lock().insert((column, group_start), has_nan);
    }

    /// The float columns of one batch of a scan that have a null or a NaN. `arrays` has one entry for each of
    /// `projections`.
    pub(super) fn gaps_in(projections: &[ScanProjection], arrays: &[ArrayRef]) -> Vec<(usize, Observed)> {
        let floats = projections.iter().zip(arrays).filter(|(_, array)| array.data_type().is_floating());
        let observed = floats.map(|(projection, array)| {
            let seen =
                Observed { has_null: array.null_count() > 0, has_nan: has_nan(array), is_complete: false };
            (projection.columns()[0], seen)
        });
        observed.filter(|(_, seen)| seen.has_null || seen.has_nan).collect()
    }

    /// Records what [`Self::gaps_in`] has found.
    pub(super) fn add(&self, gaps: &[(usize, Observed)]) {
        let mut columns = self.columns.lock();
        for (column, seen) in gaps {
            let observed = columns.entry(*column).or_default();
            observed.has_null |= seen.has_null;
            observed.has_nan |= seen.has_nan;
        }
    }

    /// Records that a scan has read every row of the plain columns among `projections`.
    pub(super) fn complete(&self, projections: &[ScanProjection]) {
        let mut columns = self.columns.lock();
        for projection in projections {
            if let ScanProjection::Column(column) = projection {
                columns.entry(*column).or_default().is_complete = true;
            }
        }
    }
}
