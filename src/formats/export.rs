//! The marks that an export leaves for its readers.

use std::collections::HashSet;
use std::io::Read;

use serde::{Deserialize, Serialize};

use super::from_json;
use crate::error::{Error, Result};
use crate::store::{Object, RangeReader, inside};

/// The key in a Parquet file's metadata that shows it to be an export. Its value is the format version.
pub(crate) const VERSION_KEY: &str = "colfeed.format_version";
/// The version of the layout that docs/export.md describes.
pub(crate) const FORMAT_VERSION: &str = "1";

/// Stands in each folder of an export while its files appear in a bucket, which has no rename.
/// Other readers take it for a broken Parquet file, and so cannot take a part for the whole.
#[derive(Serialize, Deserialize)]
pub(crate) struct UnfinishedMarker {
    pub version: u64,
    /// The files of a whole export, from this folder. It is empty except at the export's root.
    pub whole: Vec<String>,
}

impl UnfinishedMarker {
    pub const NAME: &str = "UNFINISHED.parquet";
    pub const VERSION: u64 = 1;

    pub fn is_at(key: &str) -> bool {
        key.rsplit('/').next() == Some(Self::NAME)
    }

    /// Those of a folder's `objects` that make a whole export: all of them, unless one was cut short.
    pub fn whole(folder: &str, mut objects: Vec<Object>) -> Result<Vec<Object>> {
        let Some(marker) =
            objects.iter().filter(|object| Self::is_at(&object.key)).min_by_key(|object| object.key.len())
        else {
            return Ok(objects);
        };
        let mut json = String::new();
        if inside(folder, &marker.key) == Self::NAME {
            let mut reader = RangeReader::new(marker.clone(), 0..marker.version.bytes);
            reader.read_to_string(&mut json).map_err(|cause| Error::io(marker.name(), cause))?;
            let whole: HashSet<_> =
                from_json::<Self>(&json, "marker", Self::VERSION)?.whole.into_iter().collect();
            objects.retain(|object| whole.contains(inside(folder, &object.key)));
            return Ok(objects);
        }
        Ok(Vec::new())
    }
}
