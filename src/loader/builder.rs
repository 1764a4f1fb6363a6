//! A loader's settings.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;

use super::{AsArrow, Delivery, Loader, Progress, Shared, Shuffle, Stats, checked_batch_size};
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::query::{Form, PREFETCH_BYTES, Query};

/// Where tensors go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    #[default]
    Cpu,
    /// The GPU with this number, or the current one. It is an error if there is none.
    Cuda(Option<usize>),
    /// The current GPU if one works, and otherwise the CPU. The choice is given as a warning.
    Auto,
}

impl Device {
    /// [`Device::Auto`], under the name that `tch` has for it.
    pub fn cuda_if_available() -> Self {
        Self::Auto
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match (name, name.strip_prefix("cuda:").and_then(|index| index.parse().ok())) {
            ("cpu", _) => Ok(Self::Cpu),
            ("auto", _) => Ok(Self::Auto),
            ("cuda", index) | (_, index @ Some(_)) => Ok(Self::Cuda(index)),
            _ => Err(Error::setting(format!("the device must be cpu, cuda, cuda:N or auto, not {name}"))),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(index)) => write!(f, "cuda:{index}"),
            Self::Auto => f.write_str("auto"),
        }
    }
}

/// How batches reach a GPU. On the CPU, `Copy` and `Mapped` both copy nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transfer {
    /// Batches are put together in pinned memory, and copied on a side stream ahead of their use.
    #[default]
    Copy,
    /// The GPU reads the pinned memory itself. It suits data that a step reads once.
    Mapped,
}

impl FromStr for Transfer {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "copy" => Ok(Self::Copy),
            "mapped" => Ok(Self::Mapped),
            _ => Err(Error::setting(format!("the transfer must be copy or mapped, not {name}"))),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub batch_size: usize,
    pub drop_last: bool,
    pub shuffle: Shuffle,
    pub seed: u64,
    pub prefetch_bytes: usize,
    pub device: Device,
    pub transfer: Transfer,
}

/// Collects a loader's settings. Made by [`Query::loader`].
#[derive(Clone)]
#[must_use]
pub struct LoaderBuilder {
    pub(crate) query: Query,
    pub(crate) settings: Settings,
}

impl Query {
    /// Starts a loader over this query's rows.
    pub fn loader(&self) -> LoaderBuilder {
        let settings = Settings {
            batch_size: 100,
            drop_last: false,
            shuffle: Shuffle::Off,
            seed: 0,
            prefetch_bytes: PREFETCH_BYTES,
            device: Device::default(),
            transfer: Transfer::default(),
        };
        LoaderBuilder { query: self.clone(), settings }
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
        self.settings.drop_last = drop_last;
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

    /// How much is parsed ahead of the consumer. The default is 32 MiB.
    pub fn prefetch_bytes(mut self, bytes: usize) -> Self {
        self.settings.prefetch_bytes = bytes;
        self
    }

    /// Where tensors go. The default is the CPU.
    pub fn device(mut self, device: impl Into<Device>) -> Self {
        self.settings.device = device.into();
        self
    }

    /// How batches reach a GPU.
    pub fn transfer(mut self, transfer: Transfer) -> Self {
        self.settings.transfer = transfer;
        self
    }

    /// A loader of Arrow batches, in the types that the tensors would have.
    pub fn build_arrow(self) -> Result<Loader<RecordBatch>> {
        if let Device::Cuda(_) = self.settings.device {
            return Err(Error::setting("Arrow batches are in main memory. Only tensors can go to CUDA"));
        }
        self.build_with(AsArrow(Pool::default()))
    }

    /// Without the `torch` feature, the same as [`Self::build_arrow`].
    #[cfg(not(feature = "torch"))]
    pub fn build(self) -> Result<Loader<RecordBatch>> {
        self.build_arrow()
    }

    pub(crate) fn build_with<B>(self, delivery: impl Delivery<B> + 'static) -> Result<Loader<B>> {
        let Self { query, settings } = self;
        if settings.shuffle == Shuffle::Window(0) {
            return Err(Error::setting("the shuffle window must be at least 1 row"));
        }
        let form = Form::Tensors;
        let progress = Progress {
            next_epoch: 0,
            passes: 0,
            batch_size: checked_batch_size(settings.batch_size)?,
            schema: query.schema_in(&form)?,
            schema_is_fixed: false,
            stats: Stats::default(),
        };
        let (delivery, meters, progress) = (Box::new(delivery), Arc::default(), Mutex::new(progress));
        Ok(Loader { shared: Arc::new(Shared { query, form, settings, delivery, meters, progress }) })
    }
}
