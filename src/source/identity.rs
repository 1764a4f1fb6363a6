//! Two ways to tell whether a table holds the same data as before: stamps from metadata, for the cache, and
//! a hash of the content, for saved loader states.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde_json::json;
use xxhash_rust::xxh3::Xxh3Default;

use super::files::{FileContent, InputFile};
use crate::error::{Error, Result};

/// About how much is hashed over all the files of a table, in pieces of [`PIECE_BYTES`]. A change to either
/// constant changes the hash, and so invalidates saved states.
const MAX_HASHED_BYTES: u64 = 256 << 20;
const PIECE_BYTES: u64 = 64 << 10;

/// Text that changes whenever one of the files does, and also when one is copied. `None` if a file is a
/// temporary copy, as of a pipe, or is an object with no etag.
pub(super) fn stamps(files: &[InputFile]) -> Result<Option<String>> {
    let mut stamps = Vec::new();
    for file in files {
        let local = match &file.content {
            FileContent::Local(local) if local.spool.is_none() => local,
            FileContent::Remote(object) if object.version.etag.is_some() => {
                stamps.push(json!([object.url(), object.version, file.member]));
                continue;
            }
            _ => return Ok(None),
        };
        let metadata = local.open(&file.name)?.metadata().map_err(|cause| Error::io(&file.name, cause))?;
        // The change time catches a rewrite that puts the old size and modification time back.
        let changed =
            UNIX_EPOCH + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        // Until the file system's clock has ticked, another write could leave the same time, so wait for
        // that tick. A time with no nanoseconds points to a clock that counts whole seconds.
        let tick = Duration::from_millis(if metadata.ctime_nsec() == 0 { 2000 } else { 20 });
        std::thread::sleep((changed + tick).duration_since(SystemTime::now()).unwrap_or_default().min(tick));
        // A path need not be UTF-8, and a time may be before 1970, so both are given as plain numbers.
        let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
        stamps.push(json!([file.name, local.path.as_os_str().as_encoded_bytes(), metadata.len(), times]));
    }
    Ok(Some(json!(stamps).to_string()))
}

/// Hashes the files' sizes and content, so that a copy has the same hash. Of a large file, only evenly
/// spaced pieces are hashed. An object's etag stands for its content, so that saving a state downloads
/// nothing.
pub(super) fn hash_content(files: &[InputFile], hash: &mut Xxh3Default) -> Result<()> {
    let max_pieces = (MAX_HASHED_BYTES / PIECE_BYTES / files.len() as u64).max(2);
    let mut piece = vec![0; PIECE_BYTES as usize];
    for input in files {
        let failed = |cause| Error::io(&input.name, cause);
        let bytes = input.bytes();
        hash.update(&bytes.to_le_bytes());
        if let Some(member) = &input.member {
            hash.update(&member.checksum.to_le_bytes());
        }
        let file = match &input.content {
            FileContent::Local(local) => local.open(&input.name)?,
            FileContent::Remote(object) => {
                hash.update(object.version.etag.as_deref().unwrap_or_default().as_bytes());
                continue;
            }
        };
        let pieces = bytes.div_ceil(PIECE_BYTES);
        let hashed_pieces = pieces.min(max_pieces);
        for at in 0..hashed_pieces {
            // The first and the last piece are always among those hashed.
            let piece_index = at * (pieces - 1) / (hashed_pieces - 1).max(1);
            let start = piece_index * PIECE_BYTES;
            let piece = &mut piece[..PIECE_BYTES.min(bytes - start) as usize];
            file.read_exact_at(piece, start).map_err(failed)?;
            hash.update(piece);
        }
    }
    Ok(())
}

/// Hashes the values as text, which does not depend on Arrow's layout or on where batches end.
/// Of a large table it takes evenly spaced rows.
pub(super) fn hash_batches(batches: &[RecordBatch], hash: &mut Xxh3Default) -> Result<()> {
    const MAX_HASHED_VALUES: usize = 1 << 20;
    let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
    hash.update(&(rows as u64).to_le_bytes());
    let mut first_row = 0usize;
    let mut text = String::new();
    for batch in batches {
        let width = |column: &ArrayRef| {
            column.as_fixed_size_list_opt().map_or(1, |list| list.value_length() as usize)
        };
        let values_per_row: usize = batch.columns().iter().map(width).sum();
        let stride = (rows * values_per_row).div_ceil(MAX_HASHED_VALUES).max(1);
        let options = FormatOptions::new().with_null("\0");
        let columns: Vec<_> = batch
            .columns()
            .iter()
            .map(|column| ArrayFormatter::try_new(column, &options))
            .collect::<Result<_, _>>()?;
        // The stride is counted from the table's first row, and not from the batch's.
        let first_hashed = first_row.next_multiple_of(stride) - first_row;
        for row in (first_hashed..batch.num_rows()).step_by(stride) {
            for column in &columns {
                text.clear();
                column.value(row).write(&mut text)?;
                hash.update(text.as_bytes());
                hash.update(b"\x1f");
            }
        }
        first_row += batch.num_rows();
    }
    Ok(())
}
