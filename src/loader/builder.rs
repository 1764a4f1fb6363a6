//! Collects a loader's settings, checks them against its query, and builds the loader.

use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;

use super::{
    AsArrow, CacheMode, Delivery, Device, DiskCache, Loader, LoaderProgress, LoaderSettings, LoaderShared,
    Sample, Shuffle, Transfer, checked_batch_size,
};
use crate::error::{Error, Result};
use crate::exec::batch_pool;
use crate::query::{OutputForm, Query};

/// Collects a loader's settings. Made by [`Query::loader`].
#[derive(Clone)]
#[must_use]
pub struct LoaderBuilder {
    pub(crate) query: Query,
    pub(crate) settings: LoaderSettings,
}

impl Query {
    /// Starts a loader over this query's rows.
    pub fn loader(&self) -> LoaderBuilder {
        LoaderBuilder { query: self.clone(), settings: LoaderSettings::default() }
    }
}

impl LoaderBuilder {
    /// Rows in every batch but the last. The default is 100.
    pub fn batch_size(mut self, rows: usize) -> Self {
        self.settings.batch_size = rows;
        self
    }

    /// Whether to leave out a last batch that is not full.
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.settings.ranks.drop_last = drop_last;
        self
    }

    /// The order of the rows. The default is the query's own.
    pub fn shuffle(mut self, shuffle: Shuffle) -> Self {
        self.settings.shuffle = shuffle;
        self
    }

    /// With the epoch's number, this decides a shuffled order. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Draws rows with replacement, in place of any shuffle.
    pub fn sample(mut self, sample: Sample) -> Self {
        self.settings.sample = Some(sample);
        self
    }

    /// How many rows an epoch draws, over all ranks. The default is as many as the query has.
    pub fn epoch_rows(mut self, rows: u64) -> Self {
        self.settings.epoch_rows = Some(rows);
        self
    }

    /// Keeps only the rows whose column `split` has this value.
    pub fn split(mut self, name: &str) -> Self {
        self.settings.split = Some(name.to_owned());
        self
    }

    /// Makes this loader one of `world_size` that share each epoch, as the processes of a distributed job do.
    /// Ranks are numbered from 0, and each takes its own part of every step.
    pub fn rank(mut self, rank: usize, world_size: usize) -> Self {
        self.settings.ranks.rank = rank;
        self.settings.ranks.world_size = world_size;
        self
    }

    /// Whether all ranks get the same number of batches, as they do by default. For evaluation,
    /// `false` keeps the rows of a last step that has too few for every rank.
    pub fn even(mut self, even: bool) -> Self {
        self.settings.ranks.even = even;
        self
    }

    /// Where parsed rows are kept between epochs.
    pub fn cache(mut self, mode: CacheMode) -> Self {
        self.settings.cache = mode;
        self
    }

    /// The folder for a cache on disk. The default is [`DiskCache::from_env`].
    pub fn disk_cache(mut self, cache: DiskCache) -> Self {
        self.settings.disk_cache = Some(cache);
        self
    }

    /// How many bytes of rows are parsed ahead of the consumer. The default is 32 MiB.
    pub fn prefetch_bytes(mut self, bytes: usize) -> Self {
        self.settings.prefetch_bytes = bytes;
        self
    }

    /// Where tensors go. The default is the CPU.
    pub fn device(mut self, device: impl Into<Device>) -> Self {
        self.settings.device = device.into();
        self
    }

    /// Sends one column to a device of its own.
    pub fn column_device(mut self, column: &str, device: impl Into<Device>) -> Self {
        self.settings.column_devices.push((column.to_owned(), device.into()));
        self
    }

    /// How batches reach a GPU.
    pub fn transfer(mut self, transfer: Transfer) -> Self {
        self.settings.transfer = transfer;
        self
    }

    /// A loader of Arrow batches, in the types that the tensors would have.
    ///
    /// # Errors
    ///
    /// [`Setting`](crate::ErrorKind::Setting) if a setting is out of range, does not go with another, or
    /// needs a column that the query does not have. Most faults in the data come later, from the epoch that
    /// meets them.
    pub fn build_arrow(self) -> Result<Loader<RecordBatch>> {
        let is_cuda = |device: &Device| matches!(device, Device::Cuda(_));
        if is_cuda(&self.settings.device)
            || self.settings.column_devices.iter().any(|(_, device)| is_cuda(device))
        {
            return Err(Error::setting("Arrow batches are in main memory. Only tensors can go to CUDA"));
        }
        self.build_with(AsArrow(batch_pool()))
    }

    /// The same as [`Self::build_arrow`]. With the `torch` feature it gives tensors, so its type can change
    /// when another crate turns that feature on. Prefer `build_arrow`, which never changes.
    ///
    /// # Errors
    ///
    /// As for [`Self::build_arrow`].
    #[cfg(not(feature = "torch"))]
    pub fn build(self) -> Result<Loader<RecordBatch>> {
        self.build_arrow()
    }

    /// Builds a loader whose batches go through `delivery`. Every other `build` method ends here.
    pub(crate) fn build_with<B>(self, delivery: impl Delivery<B> + 'static) -> Result<Loader<B>> {
        let Self { query, settings } = self;
        let cache = settings.check()?;
        let batch_size = checked_batch_size(settings.batch_size)?;
        let form = OutputForm::Tensors { split: settings.split.clone() };
        let plan = query.plan_in(&form)?;
        let schema = plan.schema.clone();
        if let Some(sample) = settings.sample {
            // Report a missing column now, before any rows are read.
            sample.column(&schema)?;
        }
        if settings.ranks.world_size.max(settings.ranks.workers) > 1 && !query.is_repeatable() {
            query.warn(
                "each process runs this query itself, and gets its own values of random() and the like. \
                 If those choose or order rows, rows will be lost and repeated: use split() or shuffle",
            );
        }
        if cache != CacheMode::Off && query.is_volatile() {
            query.warn(
                "this loader keeps its rows in a cache, so random() and the like are drawn once, and every epoch \
                 gets the same values. For new ones in each epoch, turn the cache off and use a shuffle window",
            );
        }
        let in_blocks = matches!(settings.shuffle, Shuffle::Blocks(_));
        let shared = LoaderShared {
            block_scan: in_blocks.then(|| query.block_scan(settings.split.as_deref())).transpose()?,
            block_index: Mutex::default(),
            query,
            form,
            plan,
            settings,
            cache,
            delivery: Arc::new(delivery),
            metrics: Arc::default(),
            stored: Mutex::default(),
            counted_rows: Default::default(),
            progress: Mutex::new(LoaderProgress::new(batch_size, schema)),
        };
        Ok(Loader { shared: Arc::new(shared) })
    }
}
