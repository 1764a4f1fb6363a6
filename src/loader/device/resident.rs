//! The `resident` transfer: the whole table is on its devices, and batches are gathered there.

use std::sync::{Arc, Mutex};

use super::{Backend, ToDevices};
use crate::error::Result;
use crate::exec::RunContext;
use crate::loader::{BatchGatherer, CachedTable, Handover, HostTensor, ResidentTable};

/// Each source of a [`ResidentTable`], as one tensor on each device whose columns use it.
pub(super) struct Sources<K: Backend> {
    /// The mutex is there because a tensor need not be `Sync`.
    tensors: Mutex<Vec<K::Tensor>>,
    /// For each column, the position of its source in `tensors`. `None` if it is made in main memory.
    of_column: Vec<Option<usize>>,
}

impl<K: Backend> Sources<K> {
    /// For a resident column, `delivered` has row numbers, and this selects those rows. Any other column is
    /// complete, and is returned as it is.
    pub fn select(&self, backend: &K, column: usize, delivered: K::Tensor) -> Result<K::Tensor> {
        match self.of_column[column] {
            Some(at) => backend.select(&self.tensors.lock().expect("nothing panics with it")[at], delivered),
            None => Ok(delivered),
        }
    }
}

pub(super) struct Resident<K: Backend> {
    delivery: Arc<ToDevices<K>>,
    table: ResidentTable,
    sources: Arc<Sources<K>>,
}

impl<K: Backend> Resident<K> {
    /// Copies `table` to its devices. Returns `None` if it has no rows.
    pub fn upload(delivery: Arc<ToDevices<K>>, table: &Arc<CachedTable>) -> Result<Option<Self>> {
        let Some(table) = ResidentTable::new(table)? else {
            return Ok(None);
        };
        let mut places = indexmap::IndexSet::new();
        let of_column = table.sources_by_column().zip(&delivery.column_gpus);
        let of_column = of_column.map(|(source, gpu)| Some(places.insert_full((source?, *gpu)).0)).collect();
        let upload = |(source, gpu): (usize, Option<usize>)| {
            let on_host =
                |part| Ok(HostTensor::of(part, &delivery.ordinary_pool)?.expect("a source is numeric"));
            delivery
                .backend
                .concatenate(gpu, table.parts(source)?.iter().map(on_host).collect::<Result<_>>()?)
        };
        let tensors = Mutex::new(places.into_iter().map(upload).collect::<Result<_>>()?);
        Ok(Some(Self { delivery, table, sources: Arc::new(Sources { tensors, of_column }) }))
    }
}

impl<K: Backend> BatchGatherer<K::Batch> for Resident<K> {
    fn fetch(&self, rows: &[u64], run: &RunContext) -> Result<Handover<K::Batch>> {
        let (batch, columns) = self.table.batch(rows, run)?;
        run.metrics
            .transfer
            .time(|| self.delivery.clone().stage_columns(batch, columns, Some(self.sources.clone())))
    }
}
