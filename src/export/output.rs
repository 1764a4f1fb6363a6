//! Files are written where nothing reads them, by any number of processes. One process then makes
//! them the output.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use regex::Regex;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{bucket, local};
use crate::error::{Error, Result};
use crate::store::{Bucket, Upload, Uploaded, is_url};

/// Where an export is to go.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ExportTarget {
    pub path: PathBuf,
    pub is_folder: bool,
    pub overwrite: bool,
}

impl ExportTarget {
    pub fn refusal(&self, why: &str) -> Error {
        Error::setting(format!("{} {why}", self.path.display()))
    }

    pub fn not_a_file(&self) -> Error {
        self.refusal("is a folder. Give the path of a file")
    }

    pub fn not_a_folder(&self) -> Error {
        self.refusal("is a file, and this export is a folder")
    }

    pub fn check_file(&self, exists: bool) -> Result<()> {
        match exists && !self.overwrite {
            true => {
                let in_python = self.refusal("exists. To replace it, use overwrite=True");
                Err(self.refusal("exists. To replace it, use --overwrite").in_python(in_python))
            }
            false => Ok(()),
        }
    }

    /// `files` are those in the folder now, by their paths from it.
    pub fn check_folder<'a>(&self, files: impl IntoIterator<Item = &'a str>) -> Result<()> {
        static OURS: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^([\w%()-]+/)?(part-\d{5,}(-[0-9a-f]{8})?|UNFINISHED)\.parquet$")
                .expect("a valid pattern")
        });
        let (ours, others): (Vec<&str>, Vec<&str>) = files.into_iter().partition(|file| OURS.is_match(file));
        match others.first() {
            Some(other) => {
                Err(self
                    .refusal(&format!("holds {other}, which is no part of an export. Choose another folder")))
            }
            None => self.check_file(!ours.is_empty()),
        }
    }
}

/// All that another process needs to write files for an export.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Staging {
    target: ExportTarget,
    /// A hidden folder beside a local target.
    folder: Option<PathBuf>,
    /// Keeps a bucket's new files apart from those that they replace.
    id: u32,
    #[serde(skip)]
    bucket: OnceLock<Result<(Arc<Bucket>, String)>>,
}

/// A finished file that is not part of the output yet.
#[derive(Serialize, Deserialize)]
pub(crate) struct StagedFile {
    /// Its path from the output's folder.
    pub(super) name: String,
    pub rows: u64,
    pub(super) held: StagedData,
}

#[derive(Serialize, Deserialize)]
pub(super) enum StagedData {
    File(PathBuf),
    Parts(Uploaded),
}

pub(super) struct Sink {
    /// Where the file will be, for messages.
    pub shown: String,
    name: String,
    stream: SinkTarget,
}

enum SinkTarget {
    File(File, PathBuf),
    Upload(Upload),
}

impl Staging {
    fn bucket(&self) -> Result<(Arc<Bucket>, String)> {
        self.bucket.get_or_init(|| Bucket::connect(&self.target.path.to_string_lossy())).clone()
    }

    /// Two calls for one file, as when a task is run again, do not disturb each other.
    pub(super) fn create(&self, folder: &str, number: usize) -> Result<Sink> {
        let id = if self.folder.is_some() { String::new() } else { format!("-{:08x}", self.id) };
        let name = bucket::join(folder, &format!("part-{number:05}{id}.parquet"));
        let within =
            |root: &str| if self.target.is_folder { bucket::join(root, &name) } else { root.to_owned() };
        let shown = within(&self.target.path.to_string_lossy());
        let stream = match &self.folder {
            Some(staging) => {
                let path = staging.join(format!("{:032x}.partial", fastrand::u128(..)));
                SinkTarget::File(
                    File::create_new(&path).map_err(|cause| Error::io(staging.display(), cause))?,
                    path,
                )
            }
            None => self
                .bucket()
                .and_then(|(bucket, key)| bucket.upload(&within(&key)))
                .map(SinkTarget::Upload)?,
        };
        Ok(Sink { shown, name, stream })
    }
}

impl Sink {
    pub fn finish(self, rows: u64) -> Result<StagedFile> {
        let held = match self.stream {
            SinkTarget::File(file, path) => file
                .sync_all()
                .map(|()| StagedData::File(path))
                .map_err(|cause| Error::io(self.shown, cause))?,
            SinkTarget::Upload(upload) => StagedData::Parts(upload.finish()?),
        };
        Ok(StagedFile { name: self.name, rows, held })
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.stream {
            SinkTarget::File(file, _) => file.write(bytes),
            SinkTarget::Upload(upload) => upload.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An export under way. Dropping it discards what has been written.
pub(crate) struct PendingExport {
    pub staging: Staging,
    pub written: Vec<StagedFile>,
    hidden: Option<TempDir>,
}

impl PendingExport {
    pub(super) fn begin(path: &Path, is_folder: bool, overwrite: bool) -> Result<Self> {
        let target = ExportTarget { path: path.to_owned(), is_folder, overwrite };
        if !is_folder && path.to_string_lossy().ends_with('/') {
            return Err(target.not_a_file());
        }
        let hidden = (!is_url(&path.to_string_lossy())).then(|| local::begin(&target)).transpose()?;
        let folder = hidden.as_ref().map(|hidden| hidden.path().to_owned());
        let staging = Staging { target, folder, id: fastrand::u32(..), bucket: OnceLock::new() };
        if hidden.is_none() {
            let (bucket, key) = staging.bucket()?;
            bucket::check(&staging.target, &bucket, &key)?;
        }
        Ok(Self { staging, written: Vec::new(), hidden })
    }

    /// Returns the number of rows.
    pub(super) fn commit(mut self) -> Result<u64> {
        match &self.hidden {
            Some(hidden) => local::commit(&self.staging.target, hidden.path(), &self.written)?,
            None => {
                let (bucket, key) = self.staging.bucket()?;
                bucket::commit(&self.staging.target, &bucket, &key, &self.written)?;
            }
        }
        Ok(self.written.drain(..).map(|file| file.rows).sum())
    }
}

impl Drop for PendingExport {
    fn drop(&mut self) {
        for file in &self.written {
            if let (StagedData::Parts(parts), Some(Ok((bucket, _)))) = (&file.held, self.staging.bucket.get())
            {
                bucket.discard(parts);
            }
        }
    }
}
