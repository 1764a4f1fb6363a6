//! What the Python package needs beyond the public API. This module changes with that package, so no other
//! program should use it.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use colfeed_tensor::OutputPool;
pub use colfeed_tensor::{Allocator, Region};

use crate::error::{Error, Result};
use crate::exec::Metrics;
pub use crate::exec::cancel::{abandonable, interruptible};
use crate::loader::{BatchGatherer, CachedTable, Delivery, Handover, Loader, LoaderBuilder, Transfer};
pub use crate::loader::{EpochPosition, HostTensor};
pub use crate::query::QuerySpec;
pub use crate::source::{FileSnapshot, TableData};
use crate::{Fit, Query, Session};

/// A batch in main memory, from which the Python package makes tensors or arrays.
pub enum HostBatch {
    /// The batch and, for each column, its tensor, or `None` if the column cannot be one. Each numeric column
    /// belongs to this batch alone, so the consumer may write to it.
    Columns(RecordBatch, Vec<Option<HostTensor>>),
    /// With the resident transfer: the numbers of the batch's rows, and the table to take them from.
    Rows(HostTensor, WholeTable),
}

/// All of a loader's rows, for a device to keep.
#[derive(Clone)]
pub struct WholeTable {
    table: Arc<CachedTable>,
    delivery: Arc<OnHost>,
}

impl WholeTable {
    /// The number of rows in the table.
    pub fn rows(&self) -> u64 {
        self.table.rows()
    }

    /// A copy of some rows, of which there must be at least one.
    pub fn copy(&self, rows: Range<u64>) -> Result<HostBatch> {
        let rows: Vec<u64> = rows.collect();
        let batch = self.table.gather(&rows, &self.delivery.pool, &Arc::default())?;
        let handover = self.delivery.stage(batch)?;
        handover()
    }
}

impl BatchGatherer<HostBatch> for WholeTable {
    fn fetch(&self, rows: &[u64], _: &Arc<Metrics>) -> Result<Handover<HostBatch>> {
        let batch = HostBatch::Rows(HostTensor::indices(rows, &self.delivery.pool)?, self.clone());
        Ok(Box::new(|| Ok(batch)))
    }
}

/// The delivery for Python. It leaves batches in main memory, and the package moves them to a device.
struct OnHost {
    pool: OutputPool,
    resident: bool,
}

impl Delivery<HostBatch> for OnHost {
    fn pool(&self) -> &OutputPool {
        &self.pool
    }

    fn stages_ahead(&self) -> bool {
        false
    }

    fn stage(&self, batch: RecordBatch) -> Result<Handover<HostBatch>> {
        let numbers = batch.columns().iter().map(|column| HostTensor::of(column, &self.pool));
        let numbers = numbers.collect::<Result<_>>()?;
        Ok(Box::new(|| Ok(HostBatch::Columns(batch, numbers))))
    }

    fn reside(
        self: Arc<Self>,
        table: &Arc<CachedTable>,
    ) -> Result<Option<Box<dyn BatchGatherer<HostBatch>>>> {
        if !self.resident {
            return Ok(None);
        }
        Ok(Some(Box::new(WholeTable { table: table.clone(), delivery: self })))
    }
}

/// Builds the loader for one of a rank's `DataLoader` workers, which take the rank's batches in turn. Without
/// a `DataLoader`, pass worker 0 of 1.
///
/// Batches are put together in `allocator`'s memory. That memory is reused as soon as a batch is dropped, so
/// the caller must keep the batch for as long as a GPU may read it.
pub fn loader(
    mut builder: LoaderBuilder,
    (worker, workers): (usize, usize),
    allocator: Option<Allocator>,
) -> Result<Loader<HostBatch>> {
    builder.settings.ranks.worker = worker;
    builder.settings.ranks.workers = workers;
    let resident = builder.settings.transfer == Transfer::Resident;
    builder.build_with(OnHost { pool: allocator.map(OutputPool::reusing).unwrap_or_default(), resident })
}

/// The epoch and position that `loader` has reached.
pub fn position<B: 'static>(loader: &Loader<B>) -> EpochPosition {
    loader.progress().current
}

/// Moves `loader` to the position of another copy of it, and ends any running pass. Unlike
/// [`Loader::restore`], this does not check that the two have the same order of rows.
pub fn move_to<B: 'static>(loader: &mut Loader<B>, position: EpochPosition) {
    loader.progress().move_to(position);
}

/// The files that `query` reads, as they were when it was planned: a [`FileSnapshot`] in JSON. Returns `None`
/// if no snapshot can be made, as when a path is not UTF-8.
pub fn files(query: &Query) -> Option<String> {
    query.files()
}

/// Plans `spec` with the threads and the warning handler of `session`.
pub fn plan(session: &Session, spec: QuerySpec) -> Result<Query> {
    session.plan(spec)
}

/// For tests: a session that cuts chunks, batches, cache blocks and row groups at this many rows.
pub fn with_max_batch_rows(mut session: Session, rows: usize) -> Session {
    session.max_batch_rows = rows.max(1);
    session
}

/// The error's text, with any advice as it applies in Python.
pub fn python_message(error: &Error) -> String {
    error.clone().worded_for_python().to_string()
}

/// A fit with which another process plans `query` again, on the same data, and fits nothing.
pub fn fit_for_copies(query: &Query) -> Fit {
    query.fit_for_copies()
}
