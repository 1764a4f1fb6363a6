//! Turns a query's rows into batches for a training loop. Arrow goes in, and Arrow comes out to a
//! [`Delivery`], which may make tensors of it.

mod builder;
mod cache;
mod chunks;
mod epoch;
mod numbers;
mod order;
mod preload;
mod progress;
mod ranks;
mod sampling;
mod schema;
mod settings;
mod state;
mod stats;
mod stored;
mod streamed;
mod table;

use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use colfeed_tensor::OutputPool;
use parking_lot::{Mutex, MutexGuard};

pub use builder::LoaderBuilder;
pub use cache::{CacheEntry, DiskCache};

pub use epoch::Epoch;
pub use numbers::HostTensor;
pub(crate) use order::RowOrder;
pub use order::Shuffle;
pub use progress::EpochPosition;
pub use sampling::Sample;
pub use schema::{Column, Vocabulary};
pub use settings::{CacheMode, Device, Transfer};
pub use stats::Stats;
pub(crate) use stored::BatchGatherer;
pub(crate) use table::CachedTable;

use crate::error::{Error, Result};
use crate::exec::Metrics;
use crate::features::fit::Fit;
use crate::query::{OutputForm, Query};
use crate::sql::Plan;
use progress::LoaderProgress;
use settings::LoaderSettings;
use stored::StoredRows;

/// The last step of a delivery, which runs on the consumer's thread.
pub(crate) type Handover<B> = Box<dyn FnOnce() -> Result<B> + Send>;

/// Turns an Arrow batch into what the loader yields.
pub(crate) trait Delivery<B>: Send + Sync {
    /// Where batches should be put together.
    fn pool(&self) -> &OutputPool;
    /// Whether `stage` does work that should start before the batch is asked for.
    fn stages_ahead(&self) -> bool;
    /// Each numeric column of `batch` is in `pool`'s memory, and nothing else refers to it.
    fn stage(&self, batch: RecordBatch) -> Result<Handover<B>>;

    /// Takes over the whole table, if this delivery gathers its batches itself.
    fn reside(self: Arc<Self>, _: &Arc<CachedTable>) -> Result<Option<Box<dyn BatchGatherer<B>>>> {
        Ok(None)
    }
}

struct AsArrow(OutputPool);

impl Delivery<RecordBatch> for AsArrow {
    fn pool(&self) -> &OutputPool {
        &self.0
    }

    fn stages_ahead(&self) -> bool {
        false
    }

    fn stage(&self, batch: RecordBatch) -> Result<Handover<RecordBatch>> {
        Ok(Box::new(|| Ok(batch)))
    }
}

/// Yields a query's rows as batches of type `B`, one epoch at a time.
///
/// A job that was stopped goes on from a saved [`Self::state`]:
///
/// ```
/// let query = colfeed::Session::new().sql("SELECT value AS label FROM generate_series(1, 10)")?;
/// let builder = query.loader().batch_size(4).shuffle(colfeed::Shuffle::Window(10)).seed(7);
///
/// let mut stopped = builder.clone().build_arrow()?;
/// let first_batch = stopped.epoch().next().expect("there are rows")?;
/// let state = stopped.state()?;
///
/// let mut resumed = builder.build_arrow()?;
/// resumed.restore(&state)?;
/// let rest: Vec<_> = resumed.epoch().collect::<Result<_, _>>()?;
/// assert_eq!([first_batch.num_rows(), rest[0].num_rows(), rest[1].num_rows()], [4, 4, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Loader<B> {
    shared: Arc<LoaderShared<B>>,
}

struct LoaderShared<B> {
    query: Query,
    form: OutputForm,
    /// As it was when the loader was built.
    plan: Arc<Plan>,
    settings: LoaderSettings,
    /// `settings.cache`, with `Auto` decided.
    cache: CacheMode,
    delivery: Arc<dyn Delivery<B>>,
    metrics: Arc<Metrics>,
    stored: Mutex<Option<Arc<StoredRows<B>>>>,
    counted_rows: OnceLock<u64>,
    progress: Mutex<LoaderProgress>,
}

impl<B: 'static> Loader<B> {
    /// Starts the next epoch, even if the last one was not finished. The first pass after
    /// [`Self::restore`] finishes the restored epoch instead.
    pub fn epoch(&mut self) -> Epoch<B> {
        Epoch::begin(self.shared.clone())
    }

    /// Makes `epoch` the number of the next pass, which decides its order. The first is 0. A
    /// restored position in that very epoch is kept.
    pub fn set_epoch(&mut self, epoch: u64) {
        let mut progress = self.shared.progress.lock();
        if progress.place.begun || progress.place.epoch != epoch {
            progress.move_to(EpochPosition::before(epoch, 0));
        }
    }

    pub(crate) fn progress(&self) -> MutexGuard<'_, LoaderProgress> {
        self.shared.progress.lock()
    }

    /// The rows in a whole epoch, over all ranks. It may scan the input once, and builds no cache.
    ///
    /// # Errors
    ///
    /// As for [`Query::collect`], if it has to scan the input.
    pub fn rows(&self) -> Result<u64> {
        let LoaderShared { query, settings, stored, counted_rows, .. } = &*self.shared;
        let stored = stored.lock().as_ref().map(|stored| stored.rows);
        match settings.epoch_rows.or(stored).or(counted_rows.get().copied()) {
            Some(rows) => Ok(rows),
            None => query.count(settings.split.as_deref()).map(|rows| *counted_rows.get_or_init(|| rows)),
        }
    }

    /// This rank's batches in a whole epoch, at the current batch size. See [`Self::rows`].
    ///
    /// # Errors
    ///
    /// As for [`Self::rows`].
    pub fn batches(&self) -> Result<u64> {
        let rows = self.rows()?;
        Ok(self.shared.settings.ranks.batches(rows, self.shared.progress.lock().batch_size))
    }

    /// Changes the size from the next batch on, also in the middle of an epoch.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if `rows` is 0.
    pub fn set_batch_size(&mut self, rows: usize) -> Result<()> {
        self.shared.progress.lock().batch_size = checked_batch_size(rows)?;
        Ok(())
    }

    /// The columns of each batch. It is known before the first one.
    pub fn schema(&self) -> Vec<Column> {
        let schema = self.shared.progress.lock().schema.clone();
        schema
            .fields()
            .iter()
            .enumerate()
            .map(|(at, field)| Column::of(field, self.shared.plan.elements(at)))
            .collect()
    }

    /// The fit of its query, for another session to use.
    pub fn fit(&self) -> Fit {
        self.shared.query.fit()
    }

    /// Counts and times of the current epoch, or the last.
    pub fn stats(&self) -> Stats {
        self.shared.progress.lock().stats.clone()
    }
}

fn checked_batch_size(rows: usize) -> Result<usize> {
    if rows == 0 { Err(Error::setting("the batch size must be at least 1")) } else { Ok(rows) }
}
