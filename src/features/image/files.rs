//! Gets the bytes of each row's image: from the row itself, from a local file, or from a URL.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, LargeStringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use colfeed_common::shorten;
use colfeed_tensor::also_null;

use crate::error::Result;
use crate::store::{Downloader, is_url, without_query};

/// No JPEG or PNG file within the limit of pixels is this large.
const MAX_FILE_BYTES: u64 = 1 << 30;

fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_string() || other.is_null(),
    }
}

fn is_binary(data_type: &DataType) -> bool {
    data_type.is_binary() || matches!(data_type, DataType::FixedSizeBinary(_) | DataType::Null)
}

pub(super) fn can_hold_images(data_type: &DataType) -> bool {
    let DataType::Struct(fields) = data_type else {
        return is_text(data_type) || is_binary(data_type);
    };
    let has = |name, is_kind: fn(&DataType) -> bool| {
        fields.find(name).is_some_and(|(_, own)| is_kind(own.data_type()))
    };
    has("bytes", is_binary) && has("path", is_text)
}

/// The images of one batch. A row that has bytes uses its path only as a name.
pub(super) struct ImageFiles {
    contents: LargeBinaryArray,
    paths: LargeStringArray,
    /// What relative paths start from. `None` stands for the working folder.
    folder: Option<Arc<Path>>,
    /// By row, what its URL gave.
    downloads: HashMap<usize, Result<Bytes>>,
}

impl ImageFiles {
    /// It downloads all that `input` has URLs for, many at a time.
    pub fn of(input: &ArrayRef, folder: Option<Arc<Path>>, downloader: &Downloader) -> Result<Self> {
        let (contents, paths) = match input.as_struct_opt() {
            Some(pair) => {
                let field = |name| also_null(&pair[name], pair.logical_nulls());
                (Some(field("bytes")?), Some(field("path")?))
            }
            None if is_text(input.data_type()) => (None, Some(input.clone())),
            None => (Some(input.clone()), None),
        };
        let cast_or_nulls = |own: Option<ArrayRef>, to: DataType| match own {
            Some(own) => cast(&own, &to),
            None => Ok(arrow::array::new_null_array(&to, input.len())),
        };
        let contents: LargeBinaryArray = cast_or_nulls(contents, DataType::LargeBinary)?.as_binary().clone();
        let paths: LargeStringArray = cast_or_nulls(paths, DataType::LargeUtf8)?.as_string().clone();
        let is_remote =
            |row: &usize| contents.is_null(*row) && paths.is_valid(*row) && is_url(paths.value(*row));
        let rows: Vec<usize> = (0..input.len()).filter(is_remote).collect();
        let urls: Vec<&str> = rows.iter().map(|row| paths.value(*row)).collect();
        let downloads = rows.into_iter().zip(downloader.get_all(&urls, MAX_FILE_BYTES)?).collect();
        Ok(Self { contents, paths, folder, downloads })
    }

    fn path(&self, row: usize) -> Option<&str> {
        self.paths.is_valid(row).then(|| self.paths.value(row)).filter(|path| !path.is_empty())
    }

    /// What a message calls the row's image.
    pub fn name(&self, row: usize) -> String {
        match self.path(row).filter(|path| !path.starts_with("data:")) {
            Some(path) => format!("the image {}", shorten(without_query(path), 500)),
            None => "the image".to_owned(),
        }
    }

    /// The row's file, which is put in `buffer` if it is not in memory. The error says why there is none.
    pub fn bytes<'b>(&'b self, row: usize, buffer: &'b mut Vec<u8>) -> Result<&'b [u8], String> {
        if self.contents.is_valid(row) {
            return Ok(self.contents.value(row));
        }
        if let Some(download) = self.downloads.get(&row) {
            return download.as_deref().map_err(ToString::to_string);
        }
        let path = self.path(row).ok_or("the cell is empty")?;
        buffer.clear();
        match path.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
            Some((_, text)) => BASE64_STANDARD.decode_vec(text, buffer).map_err(|cause| cause.to_string())?,
            None => {
                let folder = self.folder.as_deref().unwrap_or(Path::new(""));
                read(&folder.join(path.strip_prefix("file://").unwrap_or(path)), buffer)
                    .map_err(|cause| cause.to_string())?
            }
        }
        Ok(buffer)
    }
}

fn read(path: &Path, buffer: &mut Vec<u8>) -> io::Result<()> {
    // This comes first, because opening a pipe would wait for a writer.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    if metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it has more than the limit of {MAX_FILE_BYTES} bytes")));
    }
    File::open(path)?.read_to_end(buffer).map(drop)
}
