//! The metadata key and the marker file that an export writes, and that the readers in `source` look for.

use std::collections::HashSet;
use std::io::Read;

use serde::{Deserialize, Serialize};

use super::from_json;
use crate::error::{Error, Result};
use crate::store::{Object, RangeReader, relative_key};

/// The key in a Parquet file's metadata that shows it to be an export. Its value is the format version.
pub(crate) const VERSION_KEY: &str = "colfeed.format_version";
/// The version of the layout that docs/formats.md describes.
pub(crate) const FORMAT_VERSION: &str = "1";

/// A JSON file that stands in each folder of an export while the export's files appear in a bucket.
///
/// A bucket cannot rename a folder, so old and new files lie side by side for a time. The marker tells
/// colfeed which of them to read. Other readers take it for a broken Parquet file and fail, so they cannot
/// mistake a part of an export for the whole.
#[derive(Serialize, Deserialize)]
pub(crate) struct UnfinishedMarker {
    pub version: u64,
    /// The files that make a complete export, the old one or the new, relative to the marker's folder. It
    /// is empty except in the marker at the export's root.
    pub whole: Vec<String>,
}

impl UnfinishedMarker {
    pub const NAME: &str = "UNFINISHED.parquet";
    pub const VERSION: u64 = 1;

    /// Whether the object at `key` is a marker.
    pub fn is_at(key: &str) -> bool {
        key.rsplit('/').next() == Some(Self::NAME)
    }

    /// Those of a folder's `objects` that make a complete export. With no marker among them, that is all of
    /// them. With a marker in `folder` itself, it is those that the marker lists. With markers only in
    /// subfolders, it is none.
    pub fn complete_files(folder: &str, mut objects: Vec<Object>) -> Result<Vec<Object>> {
        let Some(marker) =
            objects.iter().filter(|object| Self::is_at(&object.key)).min_by_key(|object| object.key.len())
        else {
            return Ok(objects);
        };
        if relative_key(folder, &marker.key) != Self::NAME {
            return Ok(Vec::new());
        }
        let mut json = String::new();
        let mut reader = RangeReader::new(marker.clone(), 0..marker.version.bytes);
        reader.read_to_string(&mut json).map_err(|cause| Error::io(marker.name(), cause))?;
        let whole: HashSet<_> =
            from_json::<Self>(&json, "marker", Self::VERSION)?.whole.into_iter().collect();
        objects.retain(|object| whole.contains(relative_key(folder, &object.key)));
        Ok(objects)
    }
}
