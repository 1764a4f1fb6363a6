//! Rows that can be fetched in any order, and the choice of where to keep them.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::preload::Preload;
use super::sampling::Weights;
use super::table::Table;
use super::{CacheMode, Delivery, DiskCache, Handover, Shared};
use crate::error::Result;
use crate::exec::Meters;

/// Makes a batch of any rows of a table.
pub(crate) trait Fetch<B>: Send + Sync {
    fn fetch(&self, rows: &[u64], meters: &Arc<Meters>) -> Result<Handover<B>>;
}

struct FromHost<B>(Arc<Table>, Arc<dyn Delivery<B>>);

impl<B> Fetch<B> for FromHost<B> {
    fn fetch(&self, rows: &[u64], meters: &Arc<Meters>) -> Result<Handover<B>> {
        let batch = self.0.gather(rows, self.1.pool(), meters)?;
        meters.transfer.time(|| self.1.stage(batch))
    }
}

pub(super) struct Stored<B> {
    pub rows: u64,
    /// `None` if there are no rows.
    pub schema: Option<SchemaRef>,
    pub weights: Option<Weights>,
    pub source: Box<dyn Fetch<B>>,
}

impl<B: 'static> Shared<B> {
    /// The stored rows, which are parsed on the first call.
    pub(super) fn stored(&self) -> Result<Arc<Stored<B>>> {
        let mut stored = self.stored.lock();
        if let Some(stored) = &*stored {
            return Ok(stored.clone());
        }
        let preload =
            Preload { query: &self.query, form: &self.form, schema: &self.plan.schema, meters: &self.meters };
        let table = Arc::new(match (self.cache, &self.settings.disk_cache) {
            (CacheMode::Memory, _) => preload.into_memory()?,
            (_, Some(cache)) => preload.onto_disk(cache)?,
            (_, None) => preload.onto_disk(&DiskCache::from_env()?)?,
        });
        let (rows, schema) = (table.rows(), table.batches().next().transpose()?.map(|batch| batch.schema()));
        let weights = self.settings.sample.map(|sample| Weights::new(sample, &table)).transpose()?;
        let resident = self.meters.transfer.time(|| self.delivery.clone().reside(&table))?;
        let source = resident.unwrap_or_else(|| Box::new(FromHost(table, self.delivery.clone())));
        Ok(stored.insert(Arc::new(Stored { rows, schema, weights, source })).clone())
    }
}
