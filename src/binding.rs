//! What the Python package needs beyond the public API. It changes with that package, so no other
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

/// A batch in main memory.
pub enum HostBatch {
    /// Each numeric column belongs to this batch alone, and has its `HostTensor`.
    Columns(RecordBatch, Vec<Option<HostTensor>>),
    /// Under the resident transfer: which rows to take from the whole table.
    Rows(HostTensor, WholeTable),
}

/// All of a loader's rows, for a device to keep.
#[derive(Clone)]
pub struct WholeTable(Arc<CachedTable>, Arc<OnHost>);

impl WholeTable {
    /// How many rows it has.
    pub fn rows(&self) -> u64 {
        self.0.rows()
    }

    /// A copy of some rows, of which there must be at least one.
    pub fn copy(&self, rows: Range<u64>) -> Result<HostBatch> {
        self.1.stage(self.0.gather(&rows.collect::<Vec<_>>(), &self.1.pool, &Arc::default())?)?()
    }
}

impl BatchGatherer<HostBatch> for WholeTable {
    fn fetch(&self, rows: &[u64], _: &Arc<Metrics>) -> Result<Handover<HostBatch>> {
        let batch = HostBatch::Rows(HostTensor::indices(rows, &self.1.pool)?, self.clone());
        Ok(Box::new(|| Ok(batch)))
    }
}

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
        Ok(self.resident.then(|| Box::new(WholeTable(table.clone(), self)) as _))
    }
}

/// A loader that gives one of `workers` processes its turn of the rank's batches. They are put
/// together in `allocator`'s memory, which is reused as soon as a batch is dropped.
pub fn loader(
    mut builder: LoaderBuilder,
    (worker, workers): (usize, usize),
    allocator: Option<Allocator>,
) -> Result<Loader<HostBatch>> {
    (builder.settings.ranks.worker, builder.settings.ranks.workers) = (worker, workers);
    let resident = builder.settings.transfer == Transfer::Resident;
    builder.build_with(OnHost { pool: allocator.map(OutputPool::reusing).unwrap_or_default(), resident })
}

/// Where `loader` is.
pub fn place<B: 'static>(loader: &Loader<B>) -> EpochPosition {
    loader.progress().place
}

/// Puts `loader` where a copy of it is.
pub fn move_to<B: 'static>(loader: &mut Loader<B>, place: EpochPosition) {
    loader.progress().move_to(place);
}

/// The files that `query` reads, as they were when it was planned.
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
