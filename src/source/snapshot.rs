//! The files and column types that a query was planned on, so that another process sees the same.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use colfeed_csv::ColumnType;
use serde::{Deserialize, Serialize};

use super::files::{FileContent, FileStamp, InputFile, LocalFile};
use super::{OpenTables, TableReader};
use crate::error::{Error, Result};
use crate::store::{Bucket, Object, ObjectVersion};

/// What stood behind each path when a query was planned.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileSnapshot {
    listed: Vec<(PathBuf, Vec<ListedFile>)>,
    types: Vec<((PathBuf, TableReader), Vec<ColumnType>)>,
}

#[derive(Clone, Serialize, Deserialize)]
enum ListedFile {
    Local { name: String, path: PathBuf, stamp: FileStamp },
    Remote { key: String, version: ObjectVersion },
}

impl OpenTables {
    /// A copy `nearby`, on this machine, can read our temporary files and widens its own types.
    pub fn snapshot(&self, nearby: bool) -> Result<FileSnapshot> {
        let describe = |file: &InputFile| match &file.content {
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
        let listed = self
            .listed
            .iter()
            .map(|(path, files)| Ok((path.clone(), files.iter().map(describe).collect::<Result<_>>()?)));
        let types = self
            .opened
            .iter()
            .filter_map(|(key, table)| Some((key.clone(), table.widened()?.guessed_types()?.to_vec())));
        Ok(FileSnapshot {
            listed: listed.collect::<Result<_>>()?,
            types: types.filter(|_| !nearby).collect(),
        })
    }
}

impl FileSnapshot {
    pub(crate) fn restore(self) -> Result<OpenTables> {
        let mut tables = OpenTables { fixed: self.types.into_iter().collect(), ..OpenTables::default() };
        for (written, files) in self.listed {
            let is_remote = files.iter().any(|file| matches!(file, ListedFile::Remote { .. }));
            let bucket = is_remote.then(|| Bucket::connect(&written.to_string_lossy())).transpose()?;
            let restore = |file| match file {
                ListedFile::Local { name, path, stamp } => {
                    InputFile { name, content: FileContent::Local(LocalFile { path, stamp, spool: None }) }
                }
                ListedFile::Remote { key, version } => InputFile::remote(Object::new(
                    bucket.as_ref().expect("connected above").0.clone(),
                    key,
                    version,
                )),
            };
            let files: Arc<[InputFile]> = files.into_iter().map(restore).collect();
            tables.listed.insert(written, files);
        }
        Ok(tables)
    }
}

/// Reads the JSON in which Python hands a snapshot to its worker processes.
impl FromStr for FileSnapshot {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| Error::setting(&cause).caused_by(cause))
    }
}
