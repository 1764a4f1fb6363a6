//! Turns a query's rows into batches for a training loop.
//!
//! The loader works on Arrow throughout. It passes each batch to a [`Delivery`], which may make tensors of
//! it. The *consumer* is the code that takes the batches. To see how they are made, start with `epoch/mod.rs`.

mod blocks;
mod builder;
mod cache;
mod chunks;
mod device;
mod epoch;
mod numbers;
mod order;
mod preload;
mod progress;
mod ranks;
mod resident;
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

pub use device::Backend;
pub(crate) use device::ToDevices;
pub use epoch::Epoch;
pub(crate) use numbers::HostColumn;
pub use numbers::{ColumnData, HostTensor};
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
use crate::late::Keeping;
use crate::query::{BlockScan, Deferral, OutputForm, Query};
use crate::sql::Plan;
use blocks::BlockIndex;
use progress::LoaderProgress;
use resident::ResidentTable;
use settings::LoaderSettings;
use stored::StoredRows;

/// A batch that is whole in main memory. Both methods run on the consumer's thread, because work for a GPU has
/// to be ordered with that thread's CUDA stream. A batch that is never taken is dropped, sent or not.
pub(crate) trait StagedBatch<B>: Send {
    /// Queues the batch's copies to its GPUs, unless that has been done.
    fn send(&mut self) -> Result<()>;

    /// Gives the batch to the consumer.
    fn finish(self: Box<Self>) -> Result<B>;
}

pub(crate) type Handover<B> = Box<dyn StagedBatch<B>>;

/// Turns an Arrow batch into the `B` that the loader yields.
pub(crate) trait Delivery<B>: Send + Sync {
    /// The pool in whose memory the loader must put the numeric columns of each batch.
    fn pool(&self) -> &OutputPool;

    /// A pool for rows that are yet to be copied into batches. Unlike `pool`, it is never pinned.
    fn ordinary_pool(&self) -> &OutputPool;

    /// Whether batches should be staged and [sent](StagedBatch::send) before they are asked for.
    fn sends_ahead(&self) -> bool;

    /// Does the part of the delivery that needs no device. It may run on any thread, for several batches at once
    /// and in any order. Each numeric column of `batch` is in `pool`'s memory and nothing else refers to it, so
    /// the consumer may be allowed to write to it.
    fn stage(self: Arc<Self>, batch: RecordBatch) -> Result<Handover<B>>;

    /// Offers the whole stored table to the delivery, for the `resident` transfer. A delivery that returns a
    /// gatherer makes all batches through it. With `None`, the loader gathers them in main memory and calls
    /// `stage`.
    fn reside(self: Arc<Self>, _: &Arc<CachedTable>) -> Result<Option<Box<dyn BatchGatherer<B>>>> {
        Ok(None)
    }
}

/// The delivery that yields Arrow batches as they are.
struct AsArrow(OutputPool);

impl Delivery<RecordBatch> for AsArrow {
    fn pool(&self) -> &OutputPool {
        &self.0
    }

    fn ordinary_pool(&self) -> &OutputPool {
        &self.0
    }

    fn sends_ahead(&self) -> bool {
        false
    }

    fn stage(self: Arc<Self>, batch: RecordBatch) -> Result<Handover<RecordBatch>> {
        Ok(Box::new(batch))
    }
}

impl StagedBatch<Self> for RecordBatch {
    fn send(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<Self> {
        Ok(*self)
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

/// The state that a loader shares with its epochs, which may outlive it.
struct LoaderShared<B> {
    query: Query,
    form: OutputForm,
    /// The query's plan as it was when the loader was built. A run that widens a type plans again.
    plan: Arc<Plan>,
    settings: LoaderSettings,
    /// The mode that `settings.cache` resolves to. It is never `Auto`.
    cache: CacheMode,
    delivery: Arc<dyn Delivery<B>>,
    metrics: Arc<Metrics>,
    /// With a cache, all the rows. They are loaded when the first batch is asked for.
    stored: Mutex<Option<Arc<StoredRows<B>>>>,
    /// With a block shuffle, the scan whose blocks it shuffles.
    block_scan: Option<BlockScan>,
    /// The index of those blocks. It is made when it is first needed.
    block_index: Mutex<Option<Arc<BlockIndex>>>,
    /// The query's number of rows, if [`Loader::rows`] has had to count them.
    counted_rows: OnceLock<u64>,
    progress: Mutex<LoaderProgress>,
}

impl<B> LoaderShared<B> {
    /// What a run needs in order to leave out the late columns. `None` if the query can have none.
    fn deferral(&self, keeping: Keeping) -> Option<Deferral> {
        let sampled_by = self.settings.sample.and_then(|sample| sample.column(&self.plan.schema).ok());
        self.plan.may_have_late_columns().then(|| Deferral::new(keeping, sampled_by))
    }

    /// `None` unless the loader has a block shuffle.
    fn block_index(&self) -> Result<Option<Arc<BlockIndex>>> {
        let LoaderSettings { shuffle, split, disk_cache, .. } = &self.settings;
        let mut index = self.block_index.lock();
        if let (None, Some(scan), Shuffle::Blocks(rows)) = (&*index, &self.block_scan, shuffle) {
            *index = Some(Arc::new(BlockIndex::new(
                &self.query,
                scan,
                split.as_deref(),
                *rows,
                disk_cache.as_ref(),
            )?));
        }
        Ok(index.clone())
    }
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
        if progress.current.begun || progress.current.epoch != epoch {
            progress.move_to(EpochPosition::before(epoch, 0));
        }
    }

    /// Replaces the delivery by one that `make` gives for the loader's transfer. No epoch may have begun.
    pub(crate) fn set_delivery<D: Delivery<B> + 'static>(&mut self, make: impl FnOnce(Transfer) -> D) {
        let shared = Arc::get_mut(&mut self.shared).expect("no epoch has begun");
        shared.delivery = Arc::new(make(shared.settings.transfer));
    }

    pub(crate) fn query(&self) -> &Query {
        &self.shared.query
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
        if let Some(index) = self.shared.block_index()? {
            return Ok(index.rows);
        }
        let LoaderShared { query, settings, stored, counted_rows, .. } = &*self.shared;
        let stored_rows = stored.lock().as_ref().map(|stored| stored.rows);
        if let Some(rows) = settings.epoch_rows.or(stored_rows).or(counted_rows.get().copied()) {
            return Ok(rows);
        }
        let rows = query.count(settings.split.as_deref())?;
        Ok(*counted_rows.get_or_init(|| rows))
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

    /// Changes the batch size from the next batch on, also in the middle of an epoch.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if `rows` is 0.
    pub fn set_batch_size(&mut self, rows: usize) -> Result<()> {
        self.shared.progress.lock().batch_size = checked_batch_size(rows)?;
        Ok(())
    }

    /// The columns of each batch. They are known before the first batch is made.
    pub fn schema(&self) -> Vec<Column> {
        let schema = self.shared.progress.lock().schema.clone();
        schema
            .fields()
            .iter()
            .enumerate()
            .map(|(index, field)| Column::of(field, self.shared.plan.elements(index)))
            .collect()
    }

    /// What the query's fitted functions have learned, for another session to use.
    pub fn fit(&self) -> Fit {
        self.shared.query.fit()
    }

    /// Counts and times of the current epoch or, between epochs, of the last one.
    pub fn stats(&self) -> Stats {
        self.shared.progress.lock().stats.clone()
    }
}

fn checked_batch_size(rows: usize) -> Result<usize> {
    if rows == 0 { Err(Error::setting("the batch size must be at least 1")) } else { Ok(rows) }
}
