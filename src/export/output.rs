//! Stages an export's files, and commits them.
//!
//! Any number of processes write files where nothing reads them: in a hidden folder beside a local target, or
//! as unfinished multipart uploads in a bucket. One process then makes those files the output.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use regex::Regex;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{bucket, local};
use crate::error::{Error, Result};
use crate::store::{Bucket, Upload, Uploaded, is_url, part_bytes_for};

/// Where an export is to go.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ExportTarget {
    pub path: PathBuf,
    pub is_folder: bool,
    pub overwrite: bool,
}

impl ExportTarget {
    /// An error whose message is the target's path, followed by `why`.
    pub fn refusal(&self, why: &str) -> Error {
        Error::setting(format!("{} {why}", self.path.display()))
    }

    pub fn not_a_file(&self) -> Error {
        self.refusal("is a folder. Give the path of a file")
    }

    pub fn not_a_folder(&self) -> Error {
        self.refusal("is a file, and this export is a folder")
    }

    /// Fails if the target exists and may not be replaced.
    pub fn check_file(&self, exists: bool) -> Result<()> {
        match exists && !self.overwrite {
            true => {
                let in_python = self.refusal("exists. To replace it, use overwrite=True");
                Err(self.refusal("exists. To replace it, use --overwrite").in_python(in_python))
            }
            false => Ok(()),
        }
    }

    /// Fails if the folder holds a file that no export wrote, or an export that may not be replaced. `files`
    /// are the files that it holds, as paths relative to it.
    pub fn check_folder<'a>(&self, files: impl IntoIterator<Item = &'a str>) -> Result<()> {
        static EXPORT_FILE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^([\w%()-]+/)?(part-\d{5,}(-[0-9a-f]{8})?|UNFINISHED)\.parquet$")
                .expect("a valid pattern")
        });
        let (ours, others): (Vec<&str>, Vec<&str>) =
            files.into_iter().partition(|file| EXPORT_FILE.is_match(file));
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
    /// The hidden folder beside a local target, in which files are staged. It is `None` for a bucket.
    folder: Option<PathBuf>,
    /// A random number in the names of a bucket's new files, which keeps them apart from those that they
    /// replace.
    id: u32,
    /// The size of the parts in which a file is sent to a bucket.
    part_bytes: usize,
    /// The connection to the bucket, and the target's key in it. Each process connects on first use.
    #[serde(skip)]
    bucket: OnceLock<Result<(Arc<Bucket>, String)>>,
}

/// A finished file that is not part of the output yet.
#[derive(Serialize, Deserialize)]
pub(crate) struct StagedFile {
    /// The path that the file will have, relative to the output's folder.
    pub(super) name: String,
    pub rows: u64,
    pub(super) held: StagedData,
}

/// Where the bytes of a staged file are.
#[derive(Serialize, Deserialize)]
pub(super) enum StagedData {
    /// A file in the staging folder.
    File(PathBuf),
    /// A multipart upload that has all its parts, and has not been completed.
    Parts(Uploaded),
}

/// A staged file that is being written.
pub(super) struct Sink {
    /// The file's final path or URL, for messages.
    pub shown: String,
    /// See [`StagedFile::name`].
    name: String,
    target: SinkTarget,
}

/// Where a [`Sink`] sends its bytes.
enum SinkTarget {
    File(File, PathBuf),
    Upload(Upload),
}

impl Staging {
    fn bucket(&self) -> Result<(Arc<Bucket>, String)> {
        self.bucket.get_or_init(|| Bucket::connect(&self.target.path.to_string_lossy())).clone()
    }

    /// Starts the file for shard `number` in the subfolder `folder`, which is empty for the export's root.
    /// Two calls for the same file, as when a cluster runs a task again, do not disturb each other.
    pub(super) fn create(&self, folder: &str, number: usize) -> Result<Sink> {
        let id = if self.folder.is_some() { String::new() } else { format!("-{:08x}", self.id) };
        let name = bucket::join(folder, &format!("part-{number:05}{id}.parquet"));
        let within =
            |root: &str| if self.target.is_folder { bucket::join(root, &name) } else { root.to_owned() };
        let shown = within(&self.target.path.to_string_lossy());
        let target = match &self.folder {
            Some(staging) => {
                let path = staging.join(format!("{:032x}.partial", fastrand::u128(..)));
                SinkTarget::File(
                    File::create_new(&path).map_err(|cause| Error::io(staging.display(), cause))?,
                    path,
                )
            }
            None => {
                let (bucket, key) = self.bucket()?;
                SinkTarget::Upload(bucket.upload(&within(&key), self.part_bytes)?)
            }
        };
        Ok(Sink { shown, name, target })
    }
}

impl Sink {
    pub fn finish(self, rows: u64) -> Result<StagedFile> {
        let held = match self.target {
            SinkTarget::File(file, path) => {
                file.sync_all().map_err(|cause| Error::io(self.shown, cause))?;
                StagedData::File(path)
            }
            SinkTarget::Upload(upload) => StagedData::Parts(upload.finish()?),
        };
        Ok(StagedFile { name: self.name, rows, held })
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.target {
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
    /// Removes the staging folder when it is dropped. It is `None` for a bucket.
    staging_folder: Option<TempDir>,
}

impl PendingExport {
    /// Checks that the target may be written, and prepares a place to stage files. `max_file_bytes` is a
    /// generous guess at the size of one file.
    pub(super) fn begin(path: &Path, is_folder: bool, overwrite: bool, max_file_bytes: u64) -> Result<Self> {
        let target = ExportTarget { path: path.to_owned(), is_folder, overwrite };
        if !is_folder && path.to_string_lossy().ends_with('/') {
            return Err(target.not_a_file());
        }
        let staging_folder =
            if is_url(&path.to_string_lossy()) { None } else { Some(local::begin(&target)?) };
        let folder = staging_folder.as_ref().map(|staging_folder| staging_folder.path().to_owned());
        let staging = Staging {
            target,
            folder,
            id: fastrand::u32(..),
            part_bytes: part_bytes_for(max_file_bytes),
            bucket: OnceLock::new(),
        };
        if staging_folder.is_none() {
            let (bucket, key) = staging.bucket()?;
            bucket::check(&staging.target, &bucket, &key)?;
        }
        Ok(Self { staging, written: Vec::new(), staging_folder })
    }

    /// Makes the staged files the output, and returns their number of rows.
    pub(super) fn commit(mut self) -> Result<u64> {
        match &self.staging_folder {
            Some(staging_folder) => {
                local::commit(&self.staging.target, staging_folder.path(), &self.written)?
            }
            None => {
                let (bucket, key) = self.staging.bucket()?;
                bucket::commit(&self.staging.target, &bucket, &key, &self.written)?;
            }
        }
        // Draining the files keeps `drop` from discarding them.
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
