//! Writes a query's result to Parquet or CSV.
//!
//! An export is one file, or a folder of files that are called *shards*. The rows pass through these modules:
//!
//! 1. `rows` runs the query, and shuffles or counts its rows if that is needed.
//! 2. `shards` chooses the file for each row.
//! 3. `file` encodes one file, with the schema and encodings that `layout` has chosen.
//!    For CSV, `csv` takes the place of this step and the one before.
//! 4. `output` *stages* the files, which means that it keeps them where no reader looks.
//! 5. `local` or `bucket` *commits* the staged files, which makes them the output.

mod bucket;
mod csv;
mod file;
mod layout;
mod local;
mod output;
mod rows;
mod shards;

use std::path::PathBuf;

pub(crate) use csv::{as_csv, lists_as_text};
pub use layout::Compression;
pub(crate) use layout::ExportSettings;
pub(crate) use output::PendingExport;
#[cfg(feature = "cluster")]
pub(crate) use output::{StagedFile, Staging};
#[cfg(feature = "cluster")]
pub(crate) use shards::Shards;

use crate::error::{Error, Result};
use crate::query::{Query, restarting};
use crate::source::is_named_like_another_format;

/// A file's name has five digits for the number of its shard.
const MAX_SHARDS: usize = 100_000;
/// How many times the size of its input an export is prepared to be. A bucket needs the size of the parts at
/// the start, and that sets the largest file.
const MAX_GROWTH: u64 = 4;

/// A function that has other machines write a query's rows, and adds their files to the pending export. The
/// `cluster` module supplies it, so that this module need not depend on that one.
type RemoteWriter = dyn Fn(&Query, &ExportSettings, &mut PendingExport) -> Result<()> + Send + Sync;

/// Collects the settings of an export. Made by [`Query::export`].
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("squares");
/// let query = colfeed::Session::new().sql("SELECT value * value AS square FROM generate_series(1, 100)")?;
/// let rows = query.export(&path).shards(4).write()?;
/// assert_eq!((rows, std::fs::read_dir(&path)?.count()), (100, 4));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Export {
    query: Query,
    path: PathBuf,
    overwrite: bool,
    settings: ExportSettings,
    shuffle: bool,
    seed: u64,
    /// Set if other machines write the files.
    remote_writer: Option<Box<RemoteWriter>>,
}

impl Query {
    /// Starts an export to a path, or to an `s3://`, `gs://` or `az://` URL. That is one Parquet
    /// file, or a folder of them with [`Export::shards`], [`Export::by_split`] or [`Export::cluster`]. One file
    /// whose name ends in `.csv` is CSV.
    pub fn export(&self, path: impl Into<PathBuf>) -> Export {
        let path: PathBuf = path.into();
        let local = path.to_str().and_then(|path| path.strip_prefix("file://")).map(PathBuf::from);
        Export {
            query: self.clone(),
            path: local.unwrap_or(path),
            overwrite: false,
            settings: ExportSettings::default(),
            shuffle: false,
            seed: 0,
            remote_writer: None,
        }
    }
}

impl Export {
    /// Whether an earlier export may be replaced. A file that the query reads is never replaced.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.overwrite = overwrite;
        self
    }

    /// Whether each element of a tensor becomes an ordinary column, named after its source.
    pub fn flat(mut self, flat: bool) -> Self {
        self.settings.flat = flat;
        self
    }

    /// How the pages are compressed. The default is zstd.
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

    /// Has `writer` write the files, in place of this process. See [`RemoteWriter`].
    pub(crate) fn written_elsewhere(
        mut self,
        writer: impl Fn(&Query, &ExportSettings, &mut PendingExport) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.remote_writer = Some(Box::new(writer));
        self
    }

    /// Writes the output, and returns its number of rows. The output appears only when it is whole.
    ///
    /// # Errors
    ///
    /// As for [`Query::collect`], and:
    ///
    /// - [`Setting`](crate::ErrorKind::Setting) if the path is an input, or exists and may not be replaced,
    ///   or two settings conflict.
    /// - [`Io`](crate::ErrorKind::Io) if the output cannot be written.
    pub fn write(self) -> Result<u64> {
        let Self { query, path, settings, .. } = &self;
        if query.reads(path) {
            let path = path.display();
            return Err(Error::setting(format!(
                "the export would replace its own input, {path}. Choose another path"
            )));
        }
        if let Some(shards) = settings.shards.filter(|shards| !(1..=MAX_SHARDS).contains(shards)) {
            return Err(Error::setting(format!("the shards must be from 1 to {MAX_SHARDS}, not {shards}")));
        }
        if self.shuffle && self.remote_writer.is_some() {
            return Err(Error::setting(
                "a shuffle needs all rows in one place. Export with the cluster, then shuffle that",
            ));
        }
        settings.split_column(&query.schema())?;
        let is_folder = settings.shards.is_some() || settings.by_split || self.remote_writer.is_some();
        let is_csv = !is_folder && path.extension().is_some_and(|own| own.eq_ignore_ascii_case("csv"));
        if !is_csv && is_named_like_another_format(path) {
            query.warn(&format!("{} will be Parquet, whatever its name says", path.display()));
        }
        let max_file_bytes =
            query.input_bytes().saturating_mul(MAX_GROWTH) / settings.shards.unwrap_or(1) as u64;
        restarting(|| {
            let mut output = PendingExport::begin(path, is_folder, self.overwrite, max_file_bytes)?;
            let seed = self.shuffle.then_some(self.seed);
            match &self.remote_writer {
                Some(write_remotely) => write_remotely(query, settings, &mut output)?,
                None if is_csv => rows::write_csv(query, settings, seed, &mut output)?,
                None => rows::write(query, settings, seed, &mut output)?,
            }
            output.commit()
        })
    }
}
