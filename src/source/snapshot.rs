//! The files and column types that a query was planned on, so that another process sees the same.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use colfeed_csv::ColumnType;
use serde::{Deserialize, Serialize};

use super::archive::{ZipMember, split_at_archive};
use super::files::{FileContent, FileFormat, FileStamp, InputFile, LocalFile};
use super::{OpenTables, TableReader};
use crate::error::{Error, Result};
use crate::store::{Bucket, Object, ObjectVersion};

/// The files that stood behind each path when a query was planned. A process that plans from a snapshot
/// reads those files and no others, and fails if one of them has changed.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileSnapshot {
    /// Each path as it was written, and its files.
    listed: Vec<(PathBuf, Vec<ListedFile>)>,
    /// The guessed column types of each table, which the other process must use as they are. It is empty in
    /// a snapshot for the same machine.
    types: Vec<((PathBuf, TableReader), Vec<ColumnType>)>,
    /// The version of each Delta table that was read with none named.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    delta_versions: Vec<(PathBuf, u64)>,
    /// See [`OpenTables::working_folder`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    working_folder: Option<PathBuf>,
}

/// An [`InputFile`] in a form that can be serialised.
#[derive(Clone, Serialize, Deserialize)]
enum ListedFile {
    Local { name: String, path: PathBuf, stamp: FileStamp },
    Remote { key: String, version: ObjectVersion },
    InZip { name: String, archive: Box<ListedFile>, member: ZipMember },
}

impl OpenTables {
    /// Describes the listed files for another process. `nearby` says where that process runs:
    ///
    /// - `true`: on this machine, as a worker of a Python data loader does. It can read our temporary
    ///   copies of pipes and downloads, for as long as we keep them. It gets no column types, and guesses
    ///   and widens its own.
    /// - `false`: on an executor of a cluster. It cannot read a temporary copy, so such an input is an
    ///   error. It gets our current column types and may not widen them, because all executors must produce
    ///   one schema.
    pub fn snapshot(&self, nearby: bool) -> Result<FileSnapshot> {
        let describe_content = |file: &InputFile| match &file.content {
            FileContent::Local(LocalFile { path, stamp, spool }) if nearby || spool.is_none() => {
                Ok(ListedFile::Local { name: file.name.clone(), path: path.clone(), stamp: *stamp })
            }
            FileContent::Remote(object) => {
                Ok(ListedFile::Remote { key: object.key.clone(), version: object.version.clone() })
            }
            FileContent::Local(_) => {
                Err(Error::setting(format!("executors cannot read {}. Save it as a file first", file.name)))
            }
        };
        let describe = |file: &InputFile| {
            let archive = Box::new(describe_content(file)?);
            Ok(match file.member.clone() {
                Some(member) => ListedFile::InZip { name: file.name.clone(), archive, member },
                None => *archive,
            })
        };
        // Each executor would guess the types of these tables anew, and could come to others.
        let has_own_guesses = |(path, reader): &(PathBuf, TableReader)| match reader {
            TableReader::Json(_) | TableReader::Libsvm(_) => true,
            TableReader::ByExtension => {
                self.listed.get(path).is_some_and(|files| files[0].format() == FileFormat::JsonLines)
            }
            _ => false,
        };
        if let Some((_, table)) = self.opened.iter().find(|(key, _)| !nearby && has_own_guesses(key)) {
            let (name, format) = (table.origin().name(0), table.format());
            return Err(Error::setting(format!(
                "executors cannot read {name}, which is {format}. Export it to Parquet first"
            )));
        }
        let listed = self
            .listed
            .iter()
            .map(|(path, files)| Ok((path.clone(), files.iter().map(describe).collect::<Result<_>>()?)));
        let listed = listed.collect::<Result<_>>()?;
        let types = if nearby {
            Vec::new()
        } else {
            self.opened
                .iter()
                .filter_map(|(key, table)| Some((key.clone(), table.widened()?.guessed_types()?.to_vec())))
                .collect()
        };
        let delta_versions = self.latest_versions.clone().into_iter().collect();
        let working_folder =
            std::env::current_dir().ok().filter(|folder| !nearby && folder.to_str().is_some());
        Ok(FileSnapshot { listed, types, delta_versions, working_folder })
    }
}

impl FileSnapshot {
    /// Returns tables for which the paths count as listed already. No file is opened yet.
    pub(crate) fn restore(self) -> Result<OpenTables> {
        let mut tables = OpenTables {
            fixed: self.types.into_iter().collect(),
            latest_versions: self.delta_versions.into_iter().collect(),
            working_folder: self.working_folder.map(Arc::from),
            ..OpenTables::default()
        };
        for (written, files) in self.listed {
            let is_remote = files.iter().any(ListedFile::is_remote);
            let bucket = if is_remote {
                let is_in_zip = matches!(files[0], ListedFile::InZip { .. });
                let outer = split_at_archive(&written)
                    .filter(|_| is_in_zip)
                    .map_or(&*written, |(archive, _)| archive);
                let (bucket, _key) = Bucket::connect(&outer.to_string_lossy())?;
                Some(bucket)
            } else {
                None
            };
            let files: Arc<[InputFile]> =
                files.into_iter().map(|file| file.restore(bucket.as_ref())).collect();
            tables.listed.insert(written, files);
        }
        Ok(tables)
    }
}

impl ListedFile {
    fn is_remote(&self) -> bool {
        match self {
            Self::InZip { archive, .. } => archive.is_remote(),
            other => matches!(other, Self::Remote { .. }),
        }
    }

    /// A remote file needs its `bucket`.
    fn restore(self, bucket: Option<&Arc<Bucket>>) -> InputFile {
        match self {
            Self::Local { name, path, stamp } => {
                // A temporary copy belongs to the process that made it, so this one must not delete it.
                let content = FileContent::Local(LocalFile { path, stamp, spool: None });
                InputFile { name, content, member: None }
            }
            Self::Remote { key, version } => InputFile::remote(Object::new(
                bucket.expect("the caller has connected").clone(),
                key,
                version,
            )),
            Self::InZip { name, archive, member } => {
                InputFile { name, member: Some(member), ..archive.restore(bucket) }
            }
        }
    }
}

/// Reads the JSON in which Python hands a snapshot to its worker processes.
impl FromStr for FileSnapshot {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| Error::setting(&cause).caused_by(cause))
    }
}
