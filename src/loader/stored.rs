//! Rows that can be fetched in any order, and the choice of where to keep them.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::preload::Preload;
use super::sampling::Weights;
use super::table::CachedTable;
use super::{CacheMode, Delivery, DiskCache, Handover, LoaderShared};
use crate::error::Result;
use crate::exec::RunContext;
use crate::exec::random::EpochKey;
use crate::late::Keeping;

/// Makes batches from any rows of a stored table, in main memory or on a device.
pub(crate) trait BatchGatherer<B>: Send + Sync {
    /// Starts a batch of `rows`, in that order. There is at least one row, and a row may be repeated. This
    /// may be called on several threads at once, and the batch must share no writable memory with the table.
    /// `run` is the epoch's, and has the delivery's pool.
    fn fetch(&self, rows: &[u64], run: &RunContext) -> Result<Handover<B>>;
}

/// Gathers each batch in main memory, and then passes it to the delivery.
struct FromHost<B> {
    table: Arc<CachedTable>,
    delivery: Arc<dyn Delivery<B>>,
}

impl<B> BatchGatherer<B> for FromHost<B> {
    fn fetch(&self, rows: &[u64], run: &RunContext) -> Result<Handover<B>> {
        let stored = self.table.gather(rows, &run.pool, &run.metrics)?;
        let batch = run.metrics.gather.time(|| self.table.late.batch(stored, run))?;
        run.metrics.transfer.time(|| self.delivery.clone().stage(batch))
    }
}

/// All of a loader's rows, ready for any epoch to take batches from.
pub(super) struct StoredRows<B> {
    pub rows: u64,
    old_order: bool,
    /// The one epoch that the rows are for, if they have values that are drawn anew each epoch.
    drawn_for: Option<EpochKey>,
    /// The schema of the batches, or `None` if there are no rows.
    pub schema: Option<SchemaRef>,
    /// Set if the loader draws its rows by sampling.
    pub weights: Option<Weights>,
    pub gatherer: Box<dyn BatchGatherer<B>>,
}

impl<B: 'static> LoaderShared<B> {
    /// Returns the stored rows. The first call runs the query to its end, or opens its entry in the disk
    /// cache. So does the first call after `old_order` has changed, and the first of each epoch if the rows
    /// are drawn anew.
    pub(super) fn stored(&self, old_order: bool, epoch_key: EpochKey) -> Result<Arc<StoredRows<B>>> {
        let mut stored = self.stored.lock();
        let old_order = old_order && self.query.has_fragile_order();
        stored.take_if(|stored| {
            stored.old_order != old_order || stored.drawn_for.is_some_and(|own| own != epoch_key)
        });
        if let Some(stored) = &*stored {
            return Ok(stored.clone());
        }
        let disk_cache = match (self.cache, &self.settings.disk_cache) {
            (CacheMode::Memory, _) => None,
            (_, Some(cache)) => Some(cache.clone()),
            (_, None) => Some(DiskCache::from_env()?),
        };
        let keeping =
            disk_cache.as_ref().map_or(Keeping::InMemory, |cache| Keeping::OnDisk(cache.folder().to_owned()));
        let preload = Preload {
            query: &self.query,
            form: &self.form,
            schema: &self.plan.schema,
            metrics: &self.metrics,
            old_order,
            epoch_key,
            deferral: self.deferral(keeping),
        };
        let table = Arc::new(match &disk_cache {
            None => preload.into_memory()?,
            Some(cache) => preload.onto_disk(cache)?,
        });
        let drawn_for = table.late.has_early_draws.then_some(epoch_key);
        let rows = table.rows();
        let schema = table.batches().next().transpose()?.map(|batch| table.late.schema(batch.schema_ref()));
        let weights = self.settings.sample.map(|sample| Weights::new(sample, &table)).transpose()?;
        let resident = self.metrics.transfer.time(|| self.delivery.clone().reside(&table))?;
        let gatherer =
            resident.unwrap_or_else(|| Box::new(FromHost { table, delivery: self.delivery.clone() }));
        Ok(stored
            .insert(Arc::new(StoredRows { rows, old_order, drawn_for, schema, weights, gatherer }))
            .clone())
    }
}
