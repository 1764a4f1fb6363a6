//! What the Python package needs beyond the public API. This module changes with that package, so no other
//! program should use it.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Fields;
pub use colfeed_tensor::{Allocator, Region};
use colfeed_tensor::{OutputPool, rebased};

use crate::error::{Error, Result};
pub use crate::exec::cancel::{abandonable, interruptible};
use crate::exec::{RunContext, batch_pool};
use crate::loader::{
    BatchGatherer, CachedTable, Delivery, Handover, Loader, LoaderBuilder, ResidentTable, Transfer,
};
pub use crate::loader::{EpochPosition, HostColumn, HostTensor};
pub use crate::query::QuerySpec;
pub use crate::source::{FileSnapshot, TableData};
use crate::{Fit, Parameter, Query, Session, Transform};

/// A batch in main memory, from which the Python package makes tensors or arrays.
pub struct HostBatch {
    /// With the resident transfer, it has an empty column in place of each that is selected.
    pub batch: RecordBatch,
    /// Each tensor belongs to this batch alone, so the consumer may write to it.
    pub columns: Vec<HostColumn>,
    /// With the resident transfer, what the selected columns are taken from.
    pub table: Option<WholeTable>,
}

/// All of a loader's rows, for a device to keep.
#[derive(Clone)]
pub struct WholeTable {
    table: Arc<ResidentTable>,
    pool: OutputPool,
}

impl WholeTable {
    /// The number of rows in each part of a source.
    pub fn part_rows(&self, source: usize) -> Result<Vec<usize>> {
        Ok(self.table.parts(source)?.iter().map(|part| part.len()).collect())
    }

    /// A copy of one part of a source.
    pub fn copy(&self, source: usize, part: usize) -> Result<HostTensor> {
        let shared =
            HostTensor::of(&self.table.parts(source)?[part], &self.pool)?.expect("a source is numeric");
        Ok(HostTensor { bytes: self.pool.filled(shared.bytes.iter().copied())?, ..shared })
    }

    /// The same for all copies of one table, and for no other table while this one lives.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.table).addr()
    }
}

impl BatchGatherer<HostBatch> for WholeTable {
    fn fetch(&self, rows: &[u64], run: &RunContext) -> Result<Handover<HostBatch>> {
        let (batch, columns) = self.table.batch(rows, run)?;
        let batch = HostBatch { batch, columns, table: Some(self.clone()) };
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
        let columns = batch.columns().iter().map(|column| HostColumn::of(column, &self.pool));
        let columns = columns.collect::<Result<_>>()?;
        Ok(Box::new(|| Ok(HostBatch { batch, columns, table: None })))
    }

    fn reside(
        self: Arc<Self>,
        table: &Arc<CachedTable>,
    ) -> Result<Option<Box<dyn BatchGatherer<HostBatch>>>> {
        if !self.resident {
            return Ok(None);
        }
        let whole = |table| Box::new(WholeTable { table: Arc::new(table), pool: self.pool.clone() }) as _;
        Ok(ResidentTable::new(table)?.map(whole))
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
    builder.build_with(OnHost { pool: allocator.map_or_else(batch_pool, OutputPool::reusing), resident })
}

/// See [`Transform::apply`]. `columns` has `count` values for each of the transform's fields. A row that the query
/// leaves out is an error, because the caller has no other way to line the result up with its rows.
pub fn transform_columns(transform: &Transform, columns: &[ArrayRef], count: usize) -> Result<RecordBatch> {
    let result = transform.apply_to_columns(columns, count)?;
    transform.left_out(count, &result).map_or(Ok(result), Err)
}

/// The position of `field` among the `names` that a caller has given, or the error for a missing field.
pub fn find_field(transform: &Transform, field: &str, names: &[String]) -> Result<usize> {
    transform.find_field(field, names.iter().map(String::as_str))
}

/// Whether a call starts no threads, and so is quick for a few rows.
pub fn runs_on_caller(transform: &Transform) -> bool {
    transform.runs_on_caller()
}

/// The number of values in a row of `column`, whether it is one-hot, and the keys that its inverse needs.
pub fn inverse_facts(transform: &Transform, column: &str) -> Result<(usize, bool, Fields)> {
    let inverse = transform.inverse_of(column)?;
    Ok((inverse.width(), inverse.is_one_hot, inverse.group_keys().next().cloned().unwrap_or_default()))
}

/// A transform's result, in memory of its own. Without the copy, a column could be that of the caller's table or of
/// a joined one, which the consumer must not write to.
pub fn owned_batch(batch: RecordBatch) -> Result<HostBatch> {
    let pool = OutputPool::lock_free();
    let owned = |column: &ArrayRef| {
        Ok(match HostColumn::of(&rebased(column)?, &pool)? {
            HostColumn::Dense(shared) => {
                HostColumn::Dense(HostTensor { bytes: pool.filled(shared.bytes.iter().copied())?, ..shared })
            }
            other => other,
        })
    };
    Ok(HostBatch { columns: batch.columns().iter().map(owned).collect::<Result<_>>()?, batch, table: None })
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

/// Lets the caller take batches from `epoch` ahead of its own consumer. The loader then moves only in [`confirm`].
/// Returns the number of the query's workers.
pub fn hold_back<B: 'static>(epoch: &mut crate::Epoch<B>) -> usize {
    epoch.hold_back()
}

/// Moves the loader past the oldest batch that was held back, for which the consumer has `waited`. Returns false if
/// there is none, because the epoch or the pass has ended.
pub fn confirm<B: 'static>(epoch: &mut crate::Epoch<B>, waited: std::time::Duration) -> bool {
    epoch.confirm(waited)
}

/// The files that `query` reads, as they were when it was planned: a [`FileSnapshot`] in JSON. Returns `None`
/// if no snapshot can be made, as when a path is not UTF-8.
pub fn files(query: &Query) -> Option<String> {
    query.files()
}

/// Reads the parameters that the package has written as JSON, if it has any.
pub fn parameters(json: Option<&str>) -> Result<BTreeMap<String, Parameter>> {
    serde_json::from_str(json.unwrap_or("{}"))
        .map_err(|cause| Error::setting(format!("params cannot be read: {cause}")))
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
