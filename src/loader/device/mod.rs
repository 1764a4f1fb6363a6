//! How a batch's columns reach their devices. Rust and Python share all of it, and differ only in the
//! [`Backend`] that carries out each step.
//!
//! - **Memory.** If any column goes to a GPU, batches are put together in pinned (page-locked) memory, which a
//!   GPU can read in the background. `in_flight.rs` says when that memory may be reused.
//! - **Routes.** A column for a GPU is copied there, or with the `mapped` transfer is read where it is. A
//!   column for the CPU is never left in pinned memory: the user's own non-blocking copy would read it later,
//!   without our knowing, and could find another batch there.
//! - **Copying ahead.** When the consumer takes a batch, its thread also queues the copies of the next
//!   [`BATCHES_SENT_AHEAD`], so that they overlap with the training step.
//! - **Residence.** With the `resident` transfer the table is uploaded once (`resident.rs`). Only row numbers
//!   then take the routes above.

mod backend;
mod in_flight;
mod resident;

use std::sync::Arc;

use arrow::array::RecordBatch;
use colfeed_tensor::OutputPool;

pub use backend::Backend;
use in_flight::InFlight;
use resident::{Resident, Sources};

use super::{BatchGatherer, CachedTable, ColumnData, Delivery, Handover, HostColumn, HostTensor};
use super::{StagedBatch, Transfer};
use crate::error::Result;
use crate::exec::batch_pool;

/// One batch ahead hides a copy behind a step. The second covers a step that is unusually short.
pub(super) const BATCHES_SENT_AHEAD: usize = 2;

/// The delivery that yields a backend's tensors.
pub(crate) struct ToDevices<K: Backend> {
    backend: Arc<K>,
    /// For each column, its GPU, or `None` for the CPU.
    column_gpus: Vec<Option<usize>>,
    /// The GPUs among those, each once.
    gpus: Vec<usize>,
    transfer: Transfer,
    ordinary_pool: OutputPool,
    /// `None` if no column goes to a GPU.
    pinned_pool: Option<OutputPool>,
    in_flight: Arc<InFlight<K>>,
}

impl<K: Backend> ToDevices<K> {
    /// `column_gpus` has an entry for each column: its GPU, or `None` for the CPU.
    pub fn new(backend: K, column_gpus: Vec<Option<usize>>, transfer: Transfer) -> Self {
        let backend = Arc::new(backend);
        let mut gpus: Vec<usize> = column_gpus.iter().flatten().copied().collect();
        gpus.sort_unstable();
        gpus.dedup();
        // The allocator must not refer to `in_flight`, whose buffers keep their pool and so the allocator.
        let pinned_pool = gpus.first().map(|&gpu| {
            let backend = backend.clone();
            OutputPool::reusing(Arc::new(move |bytes| {
                backend.pin(gpu, bytes).map_err(|error| error.to_string())
            }))
        });
        let in_flight = Arc::new(InFlight::new(backend.clone()));
        Self { backend, column_gpus, gpus, transfer, ordinary_pool: batch_pool(), pinned_pool, in_flight }
    }

    /// The GPU to which a tensor of `column` is copied, or `None` if it stays where it is.
    fn copied_to(&self, column: usize, tensor: &HostTensor) -> Option<usize> {
        // The values of a ragged column can be empty, and then there is no memory to map.
        self.column_gpus[column].filter(|_| self.transfer != Transfer::Mapped || tensor.bytes.is_empty())
    }

    /// Puts each column in the kind of memory that its route needs.
    fn stage_columns(
        self: Arc<Self>,
        arrow: RecordBatch,
        mut columns: Vec<HostColumn>,
        sources: Option<Arc<Sources<K>>>,
    ) -> Result<Handover<K::Batch>> {
        if let Some(pinned_pool) = &self.pinned_pool {
            let place = |(column, gpu): (HostColumn, &Option<usize>)| {
                let pool = if gpu.is_some() { pinned_pool } else { &self.ordinary_pool };
                column.try_map(
                    |tensor| if pool.owns(&tensor.bytes) { Ok(tensor) } else { tensor.copied_into(pool) },
                )
            };
            columns = columns.into_iter().zip(&self.column_gpus).map(place).collect::<Result<_>>()?;
        }
        Ok(Box::new(Staged { delivery: self, arrow, columns, sources, copies: None }))
    }
}

impl<K: Backend> Delivery<K::Batch> for ToDevices<K> {
    fn pool(&self) -> &OutputPool {
        self.pinned_pool.as_ref().unwrap_or(&self.ordinary_pool)
    }

    fn ordinary_pool(&self) -> &OutputPool {
        &self.ordinary_pool
    }

    fn sends_ahead(&self) -> bool {
        !self.gpus.is_empty()
    }

    fn stage(self: Arc<Self>, batch: RecordBatch) -> Result<Handover<K::Batch>> {
        let columns = batch.columns().iter().map(|column| HostColumn::of(column, self.pool()));
        let columns = columns.collect::<Result<_>>()?;
        self.stage_columns(batch, columns, None)
    }

    fn reside(self: Arc<Self>, table: &Arc<CachedTable>) -> Result<Option<Box<dyn BatchGatherer<K::Batch>>>> {
        if self.transfer != Transfer::Resident {
            return Ok(None);
        }
        Ok(Resident::upload(self, table)?.map(|resident| Box::new(resident) as _))
    }
}

/// The tensors of one batch that are on their way to one GPU, in the order of their columns.
struct Copies<K: Backend> {
    gpu: usize,
    tensors: std::vec::IntoIter<K::Tensor>,
    done: Arc<K::Event>,
}

/// A batch that is whole in main memory.
struct Staged<K: Backend> {
    delivery: Arc<ToDevices<K>>,
    arrow: RecordBatch,
    /// A resident column has the numbers of its rows here.
    columns: Vec<HostColumn>,
    sources: Option<Arc<Sources<K>>>,
    /// `None` until they are queued.
    copies: Option<Vec<Copies<K>>>,
}

impl<K: Backend> Staged<K> {
    fn start_copies(&self) -> Result<Vec<Copies<K>>> {
        let ToDevices { backend, gpus, in_flight, .. } = &*self.delivery;
        let mut copies = Vec::new();
        for &gpu in gpus {
            let mut hosts = Vec::new();
            for (at, column) in self.columns.iter().enumerate() {
                let goes_there = |tensor: &&HostTensor| self.delivery.copied_to(at, tensor) == Some(gpu);
                hosts.extend(column.tensors().filter(goes_there).cloned());
            }
            if hosts.is_empty() {
                continue;
            }
            let buffers = hosts.iter().map(|host| host.bytes.clone()).collect();
            let (tensors, done) = backend.start_copies(gpu, hosts)?;
            let done = Arc::new(done);
            in_flight.hold(buffers, done.clone());
            copies.push(Copies { gpu, tensors: tensors.into_iter(), done });
        }
        Ok(copies)
    }
}

impl<K: Backend> StagedBatch<K::Batch> for Staged<K> {
    fn send(&mut self) -> Result<()> {
        if self.copies.is_none() {
            self.copies = Some(self.start_copies()?);
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<K::Batch> {
        self.send()?;
        let Self { delivery, arrow, columns, sources, copies } = *self;
        let ToDevices { backend, column_gpus, in_flight, .. } = &*delivery;
        if delivery.sends_ahead() {
            in_flight.release_for_next_batch()?;
        }
        let mut copies = copies.expect("they have been sent");
        for Copies { gpu, tensors, done } in &copies {
            backend.receive(*gpu, tensors.as_slice(), done)?;
        }
        let mut on_device =
            |at: usize, host: HostTensor| match (delivery.copied_to(at, &host), column_gpus[at]) {
                (Some(gpu), _) => {
                    let own = copies.iter_mut().find(|copies| copies.gpu == gpu);
                    Ok(own.and_then(|copies| copies.tensors.next()).expect("its copy was started"))
                }
                (None, Some(gpu)) => {
                    let bytes = in_flight.held_after_drop(host.bytes, backend.current_stream(gpu)?);
                    backend.map(gpu, HostTensor { bytes, ..host })
                }
                (None, None) => backend.wrap(host),
            };
        let deliver =
            |(at, column): (usize, HostColumn)| match (column.try_map(|host| on_device(at, host))?, &sources)
            {
                (ColumnData::Dense(rows), Some(sources)) => {
                    sources.select(backend, at, rows).map(ColumnData::Dense)
                }
                (column, _) => Ok(column),
            };
        let columns = columns.into_iter().enumerate().map(deliver).collect::<Result<_>>()?;
        Ok(backend.batch(arrow, columns))
    }
}
