//! Decompresses pages of the two usual codecs straight into the memory where they will stay.
//!
//! The parquet crate would put each page in a new vector, and set up a new zstd context for each. For numbers that
//! hardly compress, that takes longer than the decompression itself.

use std::cell::RefCell;

use bytes::Bytes;
use colfeed_tensor::OutputPool;
use parquet::basic::Compression;
use parquet::column::page::Page;
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use zstd::bulk::Decompressor;
use zstd::zstd_safe::{find_frame_compressed_size, get_frame_content_size};

use super::{damaged, external};

/// A page's header has its size as a signed 32-bit number.
const MAX_PAGE_BYTES: usize = i32::MAX as usize;

thread_local!(static ZSTD: RefCell<Decompressor<'static>> = RefCell::default());

/// Whether [`decompress`] takes the pages of `chunk`.
pub(super) fn knows_codec(chunk: &ColumnChunkMetaData) -> bool {
    matches!(chunk.compression(), Compression::SNAPPY | Compression::ZSTD(_))
}

/// Replaces the bytes of `page`, which are as the file has them, with the decompressed ones. Returns false if they do
/// not state their length. Only the parquet crate can check such a page, against the length in its header.
pub(super) fn decompress(page: &mut Page, chunk: &ColumnChunkMetaData, pool: &OutputPool) -> Result<bool> {
    // A page of version 2 starts with its levels, which are never compressed.
    let (bytes, level_bytes) = match page {
        Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => (buf, 0),
        Page::DataPageV2 { is_compressed: false, .. } => return Ok(true),
        Page::DataPageV2 { buf, rep_levels_byte_len, def_levels_byte_len, .. } => {
            (buf, *rep_levels_byte_len as usize + *def_levels_byte_len as usize)
        }
    };
    let (levels, stored) =
        bytes.split_at_checked(level_bytes).ok_or_else(|| damaged("a page is shorter than its levels"))?;
    // A page of nothing but nulls may have no values to compress.
    if stored.is_empty() {
        return Ok(true);
    }
    let is_snappy = chunk.compression() == Compression::SNAPPY;
    let length = if is_snappy { Some(snap::raw::decompress_len(stored)?) } else { zstd_length(stored) };
    let Some(length) = length else {
        return Ok(false);
    };
    if length > MAX_PAGE_BYTES {
        return Err(damaged("a page is larger than Parquet allows"));
    }
    let mut whole = pool.buffer::<u8>(level_bytes + length).map_err(external)?;
    let (own_levels, values) = whole.split_at_mut(level_bytes);
    own_levels.copy_from_slice(levels);
    // Both libraries fail unless the result has the length that the stream begins with.
    match is_snappy {
        true => snap::raw::Decoder::new().decompress(stored, values)?,
        false => ZSTD.with_borrow_mut(|context| context.decompress_to_buffer(stored, values))?,
    };
    *bytes = Bytes::from_owner(whole.freeze(level_bytes + length));
    Ok(true)
}

/// The decompressed length, if `stored` is one frame that states it. Writers that stream, such as Spark, do not.
fn zstd_length(stored: &[u8]) -> Option<usize> {
    let length = get_frame_content_size(stored).ok()??;
    (find_frame_compressed_size(stored) == Ok(stored.len())).then_some(length as usize)
}
