//! The `resident` transfer: the whole table is on the device, and batches are gathered there.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::compute::{concat, take};
use arrow::datatypes::SchemaRef;
use tch::{TchError, Tensor};

use super::batch::{Batch, BatchColumn};
use super::{AsTensors, Route, shim};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::Metrics;
use crate::loader::{BatchGatherer, CachedTable, Handover, HostTensor};

/// A whole table, with each numeric column as one tensor on that column's device. Other columns stay in main
/// memory as Arrow arrays.
pub(super) struct Resident {
    delivery: Arc<AsTensors>,
    schema: SchemaRef,
    /// The mutex is there because a `Tensor` is not `Sync`.
    columns: Arc<parking_lot::Mutex<Vec<BatchColumn>>>,
}

fn failed(cause: TchError) -> Error {
    let cause = cause.to_string();
    let message = format!(
        "the resident transfer failed: {}. If the table does not fit, use copy",
        cause.lines().next().unwrap_or_default()
    );
    Error::new(ErrorKind::Device, message)
}

impl Resident {
    /// Copies `table` to its devices. Returns `None` if it has no rows.
    pub fn upload(delivery: Arc<AsTensors>, table: &CachedTable) -> Result<Option<Self>> {
        let blocks: Vec<&RecordBatch> = table.batches().collect::<Result<_>>()?;
        let Some(schema) = blocks.first().map(|block| block.schema()) else {
            return Ok(None);
        };
        let column = |index: usize| {
            let parts: Vec<&ArrayRef> = blocks.iter().map(|block| block.column(index)).collect();
            match whole_tensor(&delivery, &parts, table.rows(), delivery.routes[index].device())? {
                Some(tensor) => Ok(BatchColumn::Tensor(tensor)),
                None => {
                    // Given one array, `concat` returns it with no copy, and it may point into the mapped
                    // cache file. An extra empty array forces a copy.
                    let empty = parts[0].slice(0, 0);
                    let arrays: Vec<_> = parts.iter().map(|part| part.as_ref()).chain([&*empty]).collect();
                    Ok(BatchColumn::Array(concat(&arrays)?))
                }
            }
        };
        let columns = (0..schema.fields().len()).map(column).collect::<Result<Vec<_>>>()?;
        Ok(Some(Self { delivery, schema, columns: Arc::new(columns.into()) }))
    }
}

/// Copies the `parts` of one column into a single tensor of `rows` rows on `device`. Returns `None` if the
/// column cannot be a tensor.
fn whole_tensor(
    delivery: &AsTensors,
    parts: &[&ArrayRef],
    rows: u64,
    device: tch::Device,
) -> Result<Option<Tensor>> {
    let mut whole: Option<Tensor> = None;
    let mut rows_filled: i64 = 0;
    for part in parts {
        let Some(HostTensor { bytes, dtype, sizes }) = HostTensor::of(part, &delivery.pool)? else {
            return Ok(None);
        };
        // SAFETY: the tensor is only read, and is dropped before the table is used again.
        let part = unsafe { shim::adopt(bytes, dtype, &sizes, None) }?;
        let whole = match &mut whole {
            Some(whole) => whole,
            None => whole.insert(
                Tensor::f_empty([&[rows as i64], &sizes[1..]].concat(), (part.kind(), device))
                    .map_err(failed)?,
            ),
        };
        whole.f_narrow(0, rows_filled, sizes[0]).and_then(|mut rows| rows.f_copy_(&part)).map_err(failed)?;
        rows_filled += sizes[0];
    }
    Ok(whole)
}

impl BatchGatherer<Batch> for Resident {
    fn fetch(&self, rows: &[u64], metrics: &Arc<Metrics>) -> Result<Handover<Batch>> {
        let send = |route: &Route| self.delivery.send(route, HostTensor::indices(rows, &self.delivery.pool)?);
        let indices: Vec<_> =
            metrics.transfer.time(|| self.delivery.routes.iter().map(send).collect::<Result<_>>())?;
        let columns = self.columns.clone();
        let schema = self.schema.clone();
        let metrics = metrics.clone();
        let host_indices = UInt64Array::from(rows.to_vec());
        // The rows are selected in the handover, on the consumer's thread, so that the kernels are queued on
        // the consumer's CUDA stream.
        Ok(Box::new(move || {
            let select = |(column, indices): (&BatchColumn, Handover<Tensor>)| match column {
                BatchColumn::Tensor(tensor) => {
                    tensor.f_index_select(0, &indices()?).map(BatchColumn::Tensor).map_err(failed)
                }
                BatchColumn::Array(array) => Ok(BatchColumn::Array(take(array, &host_indices, None)?)),
            };
            let values = metrics
                .gather
                .time(|| columns.lock().iter().zip(indices).map(select).collect::<Result<_>>())?;
            Ok(Batch { schema, rows: host_indices.len(), values })
        }))
    }
}
