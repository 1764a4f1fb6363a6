//! Rows that can be fetched in any order, and the choice of where to keep them.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::preload::Preload;
use super::sampling::Weights;
use super::table::CachedTable;
use super::{CacheMode, Delivery, DiskCache, Handover, LoaderShared};
use crate::error::Result;
use crate::exec::Metrics;

/// Makes a batch of any rows of a table.
pub(crate) trait BatchGatherer<B>: Send + Sync {
    fn fetch(&self, rows: &[u64], metrics: &Arc<Metrics>) -> Result<Handover<B>>;
}

struct FromHost<B>(Arc<CachedTable>, Arc<dyn Delivery<B>>);

impl<B> BatchGatherer<B> for FromHost<B> {
    fn fetch(&self, rows: &[u64], metrics: &Arc<Metrics>) -> Result<Handover<B>> {
        let batch = self.0.gather(rows, self.1.pool(), metrics)?;
        metrics.transfer.time(|| self.1.stage(batch))
    }
}

pub(super) struct StoredRows<B> {
    pub rows: u64,
    /// `None` if there are no rows.
    pub schema: Option<SchemaRef>,
    pub weights: Option<Weights>,
    pub source: Box<dyn BatchGatherer<B>>,
}

impl<B: 'static> LoaderShared<B> {
    /// The stored rows, which are parsed on the first call.
    pub(super) fn stored(&self) -> Result<Arc<StoredRows<B>>> {
        let mut stored = self.stored.lock();
        if let Some(stored) = &*stored {
            return Ok(stored.clone());
        }
        let preload = Preload {
            query: &self.query,
            form: &self.form,
            schema: &self.plan.schema,
            metrics: &self.metrics,
        };
        let table = Arc::new(match (self.cache, &self.settings.disk_cache) {
            (CacheMode::Memory, _) => preload.into_memory()?,
            (_, Some(cache)) => preload.onto_disk(cache)?,
            (_, None) => preload.onto_disk(&DiskCache::from_env()?)?,
        });
        let (rows, schema) = (table.rows(), table.batches().next().transpose()?.map(|batch| batch.schema()));
        let weights = self.settings.sample.map(|sample| Weights::new(sample, &table)).transpose()?;
        let resident = self.metrics.transfer.time(|| self.delivery.clone().reside(&table))?;
        let source = resident.unwrap_or_else(|| Box::new(FromHost(table, self.delivery.clone())));
        Ok(stored.insert(Arc::new(StoredRows { rows, schema, weights, source })).clone())
    }
}
