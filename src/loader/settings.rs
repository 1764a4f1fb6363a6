//! A loader's settings, and which of them go together.

use std::fmt;
use std::str::FromStr;

use super::ranks::Ranks;
use super::{DiskCache, Sample, Shuffle};
use crate::error::{Error, Result};
use crate::query::PREFETCH_BYTES;

/// Where tensors go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Main memory.
    #[default]
    Cpu,
    /// The GPU with this number, or the current one. It is an error if there is none.
    Cuda(Option<usize>),
    /// The current GPU if one works, and otherwise the CPU. A warning says which was chosen.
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
    /// The whole table is put on the device once, and batches are gathered there.
    Resident,
}

impl FromStr for Transfer {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "copy" => Ok(Self::Copy),
            "mapped" => Ok(Self::Mapped),
            "resident" => Ok(Self::Resident),
            _ => Err(Error::setting(format!("the transfer must be copy, mapped or resident, not {name}"))),
        }
    }
}

/// Where parsed rows are kept between epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheMode {
    /// On disk if there is a global shuffle, sampling or more than one rank. Otherwise in memory for the
    /// resident transfer, and nowhere for any other. A block shuffle never has a cache.
    #[default]
    Auto,
    /// In a [`DiskCache`], which other processes share.
    Disk,
    /// In this loader's memory.
    Memory,
    /// Nowhere: each epoch parses the input again.
    Off,
}

impl FromStr for CacheMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "disk" => Ok(Self::Disk),
            "memory" => Ok(Self::Memory),
            "off" => Ok(Self::Off),
            _ => Err(Error::setting(format!("the cache must be auto, disk, memory or off, not {name}"))),
        }
    }
}

/// What a [`super::LoaderBuilder`] has collected. The builder's methods describe the fields.
#[derive(Clone, Debug)]
pub(crate) struct LoaderSettings {
    pub batch_size: usize,
    pub shuffle: Shuffle,
    pub seed: u64,
    pub sample: Option<Sample>,
    pub epoch_rows: Option<u64>,
    pub split: Option<String>,
    pub ranks: Ranks,
    pub cache: CacheMode,
    pub disk_cache: Option<DiskCache>,
    pub prefetch_bytes: usize,
    pub device: Device,
    pub column_devices: Vec<(String, Device)>,
    pub transfer: Transfer,
}

impl Default for LoaderSettings {
    fn default() -> Self {
        Self {
            batch_size: 100,
            shuffle: Shuffle::Off,
            seed: 0,
            sample: None,
            epoch_rows: None,
            split: None,
            ranks: Ranks { rank: 0, world_size: 1, even: true, drop_last: false, worker: 0, workers: 1 },
            cache: CacheMode::Auto,
            disk_cache: None,
            prefetch_bytes: PREFETCH_BYTES,
            device: Device::Cpu,
            column_devices: Vec::new(),
            transfer: Transfer::Copy,
        }
    }
}

impl LoaderSettings {
    /// Checks that the settings go together, and returns the cache mode to use, which is never `Auto`.
    pub(super) fn check(&self) -> Result<CacheMode> {
        let Ranks { rank, world_size, .. } = self.ranks;
        if rank >= world_size {
            return Err(Error::setting(format!(
                "the rank must be below the world size, and {rank} is not below {world_size}"
            )));
        }
        if self.shuffle == Shuffle::Window(0) {
            return Err(Error::setting("the shuffle window must be at least 1 row"));
        }
        if self.epoch_rows.is_some() && self.sample.is_none() {
            return Err(Error::setting("epoch_rows goes with sampling. To take the first rows, use LIMIT"));
        }
        if let Shuffle::Blocks(rows) = self.shuffle {
            return self.check_block_shuffle(rows).map(|()| CacheMode::Off);
        }
        let needs_random_access = self.shuffle == Shuffle::Global || self.sample.is_some();
        Ok(match self.cache {
            CacheMode::Off if needs_random_access => {
                return Err(Error::setting(
                    "a global shuffle and sampling need a cache. With the cache off, use a block shuffle or a shuffle window",
                ));
            }
            CacheMode::Auto if needs_random_access || world_size > 1 => CacheMode::Disk,
            CacheMode::Auto | CacheMode::Off if self.transfer == Transfer::Resident => CacheMode::Memory,
            CacheMode::Auto => CacheMode::Off,
            chosen => chosen,
        })
    }

    fn check_block_shuffle(&self, buffer_rows: usize) -> Result<()> {
        let other = match (self.cache, self.transfer) {
            _ if buffer_rows == 0 => return Err(Error::setting("the block shuffle must mix at least 1 row")),
            _ if self.sample.is_some() => "sampling",
            (CacheMode::Disk | CacheMode::Memory, _) => "a cache",
            (_, Transfer::Resident) => "the resident transfer",
            _ => return Ok(()),
        };
        Err(Error::setting(format!(
            "the block shuffle reads the input in each epoch, so it does not go with {other}, which keeps all the \
             rows. Drop one of the two: rows that are kept can have the global shuffle"
        )))
    }
}
