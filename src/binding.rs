//! What the Python package needs beyond the public API. This module changes with that package, so no other
//! program should use it.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::Fields;
pub use colfeed_tensor::Region;
use colfeed_tensor::{OutputPool, rebased};

pub use crate::error::type_name;
use crate::error::{Error, ErrorKind, Result};
pub use crate::exec::cancel::{abandonable, interruptible};
pub use crate::loader::{Backend, ColumnData, EpochPosition, HostTensor};
use crate::loader::{HostColumn, Loader, LoaderBuilder, ToDevices, Transfer};
pub use crate::query::QuerySpec;
pub use crate::source::{FileSnapshot, TableData};
use crate::{Fit, Parameter, Query, Session, Transform};

/// Builds the loader for one of a rank's `DataLoader` workers, which take the rank's batches in turn. Without
/// a `DataLoader`, pass worker 0 of 1.
///
/// Its batches stay in main memory, whatever the transfer is, unless [`use_devices`] is called.
pub fn loader<K: Backend>(
    mut builder: LoaderBuilder,
    (worker, workers): (usize, usize),
    backend: K,
) -> Result<Loader<K::Batch>> {
    builder.settings.ranks.worker = worker;
    builder.settings.ranks.workers = workers;
    let on_cpu = vec![None; builder.query.schema().fields().len()];
    builder.build_with(ToDevices::new(backend, on_cpu, Transfer::Copy))
}

/// Sends each column to its GPU, or to the CPU for `None`, with the loader's transfer. It must come before the
/// first epoch.
pub fn use_devices<K: Backend>(loader: &mut Loader<K::Batch>, backend: K, column_gpus: Vec<Option<usize>>) {
    loader.set_delivery(|transfer| ToDevices::new(backend, column_gpus, transfer));
}

/// The error for a step that a [`Backend`] could not carry out.
pub fn device_error(message: String) -> Error {
    Error::new(ErrorKind::Device, message)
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
pub fn owned_columns<T>(batch: &RecordBatch, wrap: fn(HostTensor) -> T) -> Result<Vec<ColumnData<T>>> {
    let pool = OutputPool::lock_free();
    let owned = |column: &ArrayRef| match HostColumn::of(&rebased(column)?, &pool)? {
        HostColumn::Dense(shared) => Ok(ColumnData::Dense(wrap(shared.copied_into(&pool)?))),
        other => other.try_map(|own| Ok(wrap(own))),
    };
    batch.columns().iter().map(owned).collect()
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
