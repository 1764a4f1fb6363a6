//! The files and column types that a query was planned on, so that another process sees the same.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use colfeed_csv::ColumnType;
use serde::{Deserialize, Serialize};

use super::files::{Content, InputFile, LocalFile, Stamp};
use super::{Reader, Tables};
use crate::error::{Error, Result};
use crate::store::{Bucket, Object, Version};

/// What stood behind each path when a query was planned.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    listed: Vec<(PathBuf, Vec<Listed>)>,
    types: Vec<((PathBuf, Reader), Vec<ColumnType>)>,
}

#[derive(Clone, Serialize, Deserialize)]
enum Listed {
    Local { name: String, path: PathBuf, stamp: Stamp },
    Remote { key: String, version: Version },
}

impl Tables {
    /// A copy `nearby`, on this machine, can read our temporary files and widens its own types.
    pub fn snapshot(&self, nearby: bool) -> Result<Snapshot> {
        let describe = |file: &InputFile| match &file.content {
            Content::Local(LocalFile { path, stamp, spool }) if nearby || spool.is_none() => {
                Ok(Listed::Local { name: file.name.clone(), path: path.clone(), stamp: *stamp })
            }
            Content::Remote(object) => {
                Ok(Listed::Remote { key: object.key.clone(), version: object.version.clone() })
            }
            Content::Local(_) => {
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
        Ok(Snapshot { listed: listed.collect::<Result<_>>()?, types: types.filter(|_| !nearby).collect() })
    }
}

impl Snapshot {
    pub(crate) fn restore(self) -> Result<Tables> {
        let mut tables = Tables { fixed: self.types.into_iter().collect(), ..Tables::default() };
        for (written, files) in self.listed {
            let is_remote = files.iter().any(|file| matches!(file, Listed::Remote { .. }));
            let bucket = is_remote.then(|| Bucket::connect(&written.to_string_lossy())).transpose()?;
            let restore = |file| match file {
                Listed::Local { name, path, stamp } => {
                    InputFile { name, content: Content::Local(LocalFile { path, stamp, spool: None }) }
                }
                Listed::Remote { key, version } => InputFile::remote(Object::new(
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
impl FromStr for Snapshot {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| Error::setting(&cause).caused_by(cause))
    }
}
