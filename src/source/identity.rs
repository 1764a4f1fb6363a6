//! Two ways to tell whether a file is the same as before.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use serde_json::json;
use xxhash_rust::xxh3::Xxh3Default;

use super::files::{FileContent, InputFile};
use crate::error::{Error, Result};

/// Over all the files of a table. Saved states depend on these two.
const MAX_HASHED_BYTES: u64 = 256 << 20;
const PIECE_BYTES: u64 = 64 << 10;

/// Changes whenever one of the files does, and when one is copied. `None` if one is a pipe, or
/// has no etag.
pub(super) fn stamps(files: &[InputFile]) -> Result<Option<String>> {
    let mut stamps = Vec::new();
    for file in files {
        let local = match &file.content {
            FileContent::Local(local) if local.spool.is_none() => local,
            FileContent::Remote(object) if object.version.etag.is_some() => {
                stamps.push(json!([object.url(), object.version]));
                continue;
            }
            _ => return Ok(None),
        };
        let now = local.open(&file.name)?.metadata().map_err(|cause| Error::io(&file.name, cause))?;
        // The change time catches a rewrite that puts the old size and modification time back.
        let changed = UNIX_EPOCH + Duration::new(now.ctime().max(0) as u64, now.ctime_nsec() as u32);
        // Until the file system's clock has ticked, another write could leave the same time.
        let tick = Duration::from_millis(if now.ctime_nsec() == 0 { 2000 } else { 20 });
        std::thread::sleep((changed + tick).duration_since(SystemTime::now()).unwrap_or_default().min(tick));
        // A path need not be UTF-8, and a time may be before 1970, so both are given as plain numbers.
        let times = [now.mtime(), now.mtime_nsec(), now.ctime(), now.ctime_nsec()];
        stamps.push(json!([file.name, local.path.as_os_str().as_encoded_bytes(), now.len(), times]));
    }
    Ok(Some(json!(stamps).to_string()))
}

/// Hashes sizes and content, so it survives a copy. Of large files it takes evenly spaced pieces.
/// An object's etag stands for its content, so that saving a state downloads nothing.
pub(super) fn hash_content(files: &[InputFile], hash: &mut Xxh3Default) -> Result<()> {
    let max_pieces = (MAX_HASHED_BYTES / PIECE_BYTES / files.len() as u64).max(2);
    let mut piece = vec![0; PIECE_BYTES as usize];
    for input in files {
        let failed = |cause| Error::io(&input.name, cause);
        let bytes = input.bytes();
        hash.update(&bytes.to_le_bytes());
        let file = match &input.content {
            FileContent::Local(local) => local.open(&input.name)?,
            FileContent::Remote(object) => {
                hash.update(object.version.etag.as_deref().unwrap_or_default().as_bytes());
                continue;
            }
        };
        let pieces = bytes.div_ceil(PIECE_BYTES);
        let hashed = pieces.min(max_pieces);
        for at in 0..hashed {
            let start = at * (pieces - 1) / (hashed - 1).max(1) * PIECE_BYTES;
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
    let (mut first_row, mut text) = (0usize, String::new());
    for batch in batches {
        let width = |column: &ArrayRef| {
            column.as_fixed_size_list_opt().map_or(1, |list| list.value_length() as usize)
        };
        let stride =
            (rows * batch.columns().iter().map(width).sum::<usize>()).div_ceil(MAX_HASHED_VALUES).max(1);
        let options = FormatOptions::new().with_null("\0");
        let columns: Vec<_> = batch
            .columns()
            .iter()
            .map(|column| ArrayFormatter::try_new(column, &options))
            .collect::<Result<_, _>>()?;
        for row in (first_row.next_multiple_of(stride) - first_row..batch.num_rows()).step_by(stride) {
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
