//! CSV bytes to Arrow. Nothing here opens a file or knows of DataFusion.
//!
//! [`sniff`] finds a file's [`FileLayout`]. A [`Splitter`] cuts its text into chunks of whole rows,
//! and a [`Decoder`] turns each chunk into columns and tensors.
//!
//! This crate is a part of `colfeed`, and has no stable API of its own.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod blocks;
mod cell;
mod columns;
mod decode;
mod delimiter;
mod dialect;
mod error;
mod hashed;
mod header;
mod index;
mod lookalike;
mod numbers;
mod profile;
mod rows;
mod simd;
mod sniff;
mod split;
mod text;
mod text_column;
#[cfg(test)]
mod twin_tests;

pub use decode::{ColumnType, DecodeError, Decoded, Decoder, TypeBasis, UnfitCell};
pub use dialect::{CsvOptions, Delimiter, Dialect};
pub use error::{Error, Result};
pub use lookalike::date_conversion;
pub use profile::{Caveat, ColumnKind, ColumnProfile, profile_chunk, profile_columns};
pub use rows::{FileLayout, OddLine, OddLineReason};
pub use sniff::{SniffInput, sniff};
pub use split::{ChunkSize, RangeSummary, Splitter, TextChunk};
pub use text::BufferPool;

/// The longest row. Without a bound, an unclosed quote would take in the rest of the file.
pub const MAX_ROW_BYTES: usize = 256 << 20;
pub const MAX_COLUMNS: usize = 1_000_000;

const NOT_UTF8: &str =
    "is not UTF-8. Name the file's encoding, such as read_csv(..., encoding => 'windows-1252')";
