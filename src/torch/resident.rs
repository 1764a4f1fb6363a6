//! The `resident` transfer: the whole table is on the device, and batches are gathered there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::ArrayRef;
use parking_lot::Mutex;
use tch::{TchError, Tensor};

use super::batch::Batch;
use super::{AsTensors, shim};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::RunContext;
use crate::loader::{BatchGatherer, CachedTable, Handover, HostTensor, ResidentTable};

/// A whole table, with each of its sources as one tensor on the device of the columns that use it.
pub(super) struct Resident {
    delivery: Arc<AsTensors>,
    table: ResidentTable,
    /// For each column, its source if it has one. The mutex is there because a `Tensor` is not `Sync`.
    sources: Arc<Mutex<Vec<Option<Tensor>>>>,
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
    pub fn upload(delivery: Arc<AsTensors>, table: &Arc<CachedTable>) -> Result<Option<Self>> {
        let Some(table) = ResidentTable::new(table)? else {
            return Ok(None);
        };
        let (mut uploaded, mut sources) = (HashMap::new(), Vec::new());
        for (source, route) in table.sources_by_column().zip(&delivery.routes) {
            let whole = match source.map(|source| (source, uploaded.entry((source, route.device())))) {
                None => None,
                Some((_, Entry::Occupied(known))) => Some(known.into_mut()),
                Some((source, Entry::Vacant(new))) => {
                    Some(new.insert(whole_tensor(&delivery, table.parts(source)?, route.device())?))
                }
            };
            sources.push(whole.map(|whole| whole.shallow_clone()));
        }
        Ok(Some(Self { delivery, table, sources: Arc::new(sources.into()) }))
    }
}

/// Copies the `parts` of one source, of which there is at least one, into a single tensor on `device`.
fn whole_tensor(delivery: &AsTensors, parts: &[ArrayRef], device: tch::Device) -> Result<Tensor> {
    let rows: usize = parts.iter().map(|part| part.len()).sum();
    let mut whole: Option<Tensor> = None;
    let mut rows_filled: i64 = 0;
    for part in parts {
        let HostTensor { bytes, dtype, sizes } =
            HostTensor::of(part, &delivery.pool)?.expect("a source is numeric");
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
    Ok(whole.expect("there is a part"))
}

impl BatchGatherer<Batch> for Resident {
    fn fetch(&self, rows: &[u64], run: &RunContext) -> Result<Handover<Batch>> {
        let (batch, columns) = self.table.batch(rows, run)?;
        let (sources, metrics) = (self.sources.clone(), run.metrics.clone());
        // The rows are selected in the handover, on the consumer's thread, so that the kernels are queued on
        // the consumer's CUDA stream.
        let select = move |column: usize, rows: Tensor| {
            let sources = sources.lock();
            let source = sources[column].as_ref().expect("it was uploaded");
            let shape = [&rows.size(), &source.size()[1..]].concat();
            metrics
                .gather
                .time(|| source.f_index_select(0, &rows.f_view([-1])?)?.f_view(&*shape))
                .map_err(failed)
        };
        run.metrics.transfer.time(|| self.delivery.stage_columns(&batch, columns, select))
    }
}
