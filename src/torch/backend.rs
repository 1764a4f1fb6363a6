//! libtorch as the loader's [`Backend`].

use std::collections::HashMap;
use std::sync::Mutex;

use arrow::array::{ArrayRef, RecordBatch};
use colfeed_tensor::Region;
use tch::{TchError, Tensor};

use super::batch::{Batch, BatchColumn, Ragged};
use super::shim::{self, CudaEvent, CudaStream};
use crate::error::{Error, ErrorKind, Result};
use crate::loader::{Backend, ColumnData, HostTensor};

#[derive(Default)]
pub(super) struct Libtorch {
    /// For each GPU, the stream on which copies overlap with the consumer's kernels.
    side_streams: Mutex<HashMap<usize, CudaStream>>,
}

fn resident_failure(cause: TchError) -> Error {
    let cause = cause.to_string();
    let message = format!(
        "the resident transfer failed: {}. If the table does not fit, use copy",
        cause.lines().next().unwrap_or_default()
    );
    Error::new(ErrorKind::Device, message)
}

impl Backend for Libtorch {
    type Tensor = Tensor;
    type Stream = CudaStream;
    type Event = CudaEvent;
    type Batch = Batch;

    fn pin(&self, gpu: usize, bytes: usize) -> Result<Region> {
        shim::pin(bytes, gpu)
    }

    fn wrap(&self, host: HostTensor) -> Result<Tensor> {
        // SAFETY: the loader hands each row of a buffer to one batch, and never reads it again.
        unsafe { shim::adopt(host, None) }
    }

    fn map(&self, gpu: usize, host: HostTensor) -> Result<Tensor> {
        // SAFETY: as for `wrap`.
        unsafe { shim::adopt(host, Some(gpu)) }
    }

    fn start_copies(&self, gpu: usize, hosts: Vec<HostTensor>) -> Result<(Vec<Tensor>, CudaEvent)> {
        let mut streams = self.side_streams.lock().expect("nothing panics with it");
        if !streams.contains_key(&gpu) {
            streams.extend([(gpu, CudaStream::new(gpu)?)]);
        }
        let copy = |host| streams[&gpu].upload(&self.wrap(host)?);
        Ok((hosts.into_iter().map(copy).collect::<Result<_>>()?, streams[&gpu].record()?))
    }

    fn receive(&self, _: usize, tensors: &[Tensor], copied: &CudaEvent) -> Result<()> {
        tensors.iter().try_for_each(|tensor| copied.receive(tensor))
    }

    fn current_stream(&self, gpu: usize) -> Result<CudaStream> {
        CudaStream::current(gpu)
    }

    fn record(&self, stream: &CudaStream) -> Result<CudaEvent> {
        stream.record()
    }

    fn has_reached(&self, event: &CudaEvent, wait: bool) -> Result<bool> {
        event.is_reached(wait)
    }

    fn concatenate(&self, gpu: Option<usize>, parts: Vec<HostTensor>) -> Result<Tensor> {
        let sizes = [&[parts.iter().map(|part| part.sizes[0]).sum()], &parts[0].sizes[1..]].concat();
        // SAFETY: these tensors are only read.
        let parts = parts.into_iter().map(|part| unsafe { shim::adopt(part, None) });
        let parts: Vec<Tensor> = parts.collect::<Result<_>>()?;
        let device = gpu.map_or(tch::Device::Cpu, tch::Device::Cuda);
        let whole = Tensor::f_empty(sizes, (parts[0].kind(), device)).map_err(resident_failure)?;
        let mut rows_filled = 0;
        for part in parts {
            let rows = part.size()[0];
            whole
                .f_narrow(0, rows_filled, rows)
                .and_then(|mut own| own.f_copy_(&part))
                .map_err(resident_failure)?;
            rows_filled += rows;
        }
        Ok(whole)
    }

    fn select(&self, source: &Tensor, rows: Tensor) -> Result<Tensor> {
        let shape = [&rows.size(), &source.size()[1..]].concat();
        let selected = rows.f_view([-1]).and_then(|rows| source.f_index_select(0, &rows)?.f_view(&*shape));
        selected.map_err(resident_failure)
    }

    fn batch(&self, arrow: RecordBatch, columns: Vec<ColumnData<Tensor>>) -> Batch {
        let value = |(column, array): (ColumnData<Tensor>, &ArrayRef)| match column {
            ColumnData::Dense(tensor) => BatchColumn::Tensor(tensor),
            ColumnData::Ragged { values, offsets } => BatchColumn::Ragged(Ragged { values, offsets }),
            ColumnData::Other => BatchColumn::Array(array.clone()),
        };
        let values = columns.into_iter().zip(arrow.columns()).map(value).collect();
        Batch { schema: arrow.schema(), rows: arrow.num_rows(), values }
    }
}
