//! Writes a query's result to Parquet.

mod bucket;
mod file;
mod layout;
mod local;
mod output;
mod rows;
mod shards;

use std::path::PathBuf;

pub use layout::Compression;
pub(crate) use layout::Settings;
pub(crate) use output::Output;
#[cfg(feature = "cluster")]
pub(crate) use output::{Staging, Written};
#[cfg(feature = "cluster")]
pub(crate) use shards::Shards;

use crate::error::{Error, Result};
use crate::query::{Query, restarting};
use crate::scan::is_named_like_another_format;

/// A name has five digits for its shard.
const MOST_SHARDS: usize = 100_000;

/// Collects the settings of an export. Made by [`Query::export`].
#[must_use]
pub struct Export {
    query: Query,
    path: PathBuf,
    overwrite: bool,
    settings: Settings,
    shuffle: bool,
    seed: u64,
    cluster: Option<String>,
}

impl Query {
    /// Starts an export to a path, or to an `s3://`, `gs://` or `az://` URL. That is one Parquet
    /// file, or a folder of them with [`Export::shards`], [`Export::by_split`] or [`Export::cluster`].
    pub fn export(&self, path: impl Into<PathBuf>) -> Export {
        let path: PathBuf = path.into();
        let local = path.to_str().and_then(|path| path.strip_prefix("file://")).map(PathBuf::from);
        let (query, path, settings) = (self.clone(), local.unwrap_or(path), Settings::default());
        Export { query, path, overwrite: false, settings, shuffle: false, seed: 0, cluster: None }
    }
}

impl Export {
    /// Whether an earlier export may be replaced. One of the query's inputs never is.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Whether each element of a tensor becomes an ordinary column, named after its source.
    pub fn flat(mut self, flat: bool) -> Self {
        self.settings.flat = flat;
        self
    }

    /// The default is zstd.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.settings.compression = compression;
        self
    }

    /// Writes this many files, whose row counts differ by at most one.
    pub fn shards(mut self, shards: usize) -> Self {
        self.settings.shards = Some(shards);
        self
    }

    /// Whether each value of the column `split` gets a folder, with shards of its own.
    pub fn by_split(mut self, by_split: bool) -> Self {
        self.settings.by_split = by_split;
        self
    }

    /// Whether rows come in the order of a loader's first epoch under [`crate::Shuffle::Global`].
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.shuffle = shuffle;
        self
    }

    /// Decides the shuffled order. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Has the executors of the scheduler at `url` do the work. It needs the `cluster` feature.
    pub fn cluster(mut self, url: &str) -> Self {
        self.cluster = Some(url.to_owned());
        self
    }

    /// Writes the output, and returns its number of rows. It appears only when it is whole.
    pub fn write(self) -> Result<u64> {
        let Self { query, path, settings, .. } = &self;
        if query.reads(path) {
            let path = path.display();
            return Err(Error::setting(format!(
                "the export would replace its own input, {path}. Choose another path"
            )));
        }
        if let Some(shards) = settings.shards.filter(|shards| !(1..=MOST_SHARDS).contains(shards)) {
            return Err(Error::setting(format!("the shards must be from 1 to {MOST_SHARDS}, not {shards}")));
        }
        if self.shuffle && self.cluster.is_some() {
            return Err(Error::setting(
                "a shuffle needs all rows in one place. Export with the cluster, then shuffle that",
            ));
        }
        settings.split_column(&query.schema())?;
        let is_folder = settings.shards.is_some() || settings.by_split || self.cluster.is_some();
        if !is_folder && is_named_like_another_format(path) {
            query.warn(&format!("{} will be Parquet, whatever its name says", path.display()));
        }
        restarting(|| {
            let mut output = Output::begin(path, is_folder, self.overwrite)?;
            self.fill(&mut output)?;
            output.commit()
        })
    }

    fn fill(&self, output: &mut Output) -> Result<()> {
        match &self.cluster {
            None => rows::write(&self.query, &self.settings, self.shuffle.then_some(self.seed), output),
            #[cfg(feature = "cluster")]
            Some(url) => crate::cluster::export(&self.query, &self.settings, url, output),
            #[cfg(not(feature = "cluster"))]
            Some(_) => {
                Err(Error::setting("this build of colfeed has no cluster. Build it with --features cluster"))
            }
        }
    }
}
