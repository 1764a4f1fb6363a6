//! Parses CSV bytes into Arrow arrays. Nothing here opens a file or depends on DataFusion.
//!
//! [`sniff`] finds a file's [`FileLayout`]. A [`Splitter`] cuts its text into chunks, and a [`Decoder`]
//! turns each chunk into columns and tensors.
//!
//! # Terms
//!
//! - A **chunk** is a piece of the text that holds only whole rows, usually about 512 KiB. Chunks are cut
//!   in order, and can then be decoded independently, on any thread.
//! - A **step** is the part of a chunk that is handled at one time: the rows that end in the next 32 KiB or
//!   so. The decoder finds a step's cells and then parses them while they are still in the CPU's cache.
//! - A **kernel** is an inner loop written for one instruction set, such as AVX2 or NEON. Some kernels find
//!   delimiters, quotes and line ends in a **block** of 64 bytes. Others parse numbers, up to eight at once.
//! - A cell is **declined** when a number kernel leaves it unparsed, because it is not an ordinary
//!   decimal, or might not come out exact. That is not an error: the **slow path** then reads that one cell
//!   with scalar code. The portable number kernels decline every cell.
//! - A **gap** is an empty cell. Gaps are filled in bulk, and do not take the slow path.
//!
//! This crate is a part of `colfeed`, and has no stable API of its own.

mod advice;
mod arff_cells;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod blocks;
mod cell;
mod columns;
mod comments;
mod cut;
mod decode;
mod dialect;
mod error;
mod grid;
mod ids;
mod index;
mod keys;
mod lookalike;
#[cfg(target_arch = "aarch64")]
mod neon;
mod numbers;
mod profile;
mod quotes;
mod read_ahead;
mod rows;
mod simd;
mod sniff;
mod split;
#[cfg(test)]
mod syntax_tests;
mod text;
mod text_column;
#[cfg(test)]
mod twin_tests;

pub use advice::CORRECT_IT;
pub use cut::ChunkSize;
pub use decode::{ColumnType, DecodeError, Decoded, Decoder, TypeBasis, UnfitCell};
pub use dialect::{CsvOptions, Delimiter, Dialect, Quoting, Syntax};
pub use error::{Error, Result};
pub use keys::{KeyUse, as_missing_text};
pub use lookalike::date_conversion;
pub use profile::{Caveat, ColumnKind, ColumnProfile, profile_chunk, profile_columns, profile_part};
pub use read_ahead::{RangeSplitter, RangedText, ReadAt, Window};
pub use rows::{Doubt, FileLayout, OddLine, OddLineReason};
pub use sniff::{SniffInput, sniff, sniff_like};
pub use split::{RangeSummary, Splitter, TextChunk};
pub use text::BufferPool;

/// The longest row. Without a bound, an unclosed quote would take in the rest of the file.
pub const MAX_ROW_BYTES: usize = 256 << 20;
pub const MAX_COLUMNS: usize = 1_000_000;

/// The end of an error message, which follows an excerpt of the text at fault.
const NOT_UTF8: &str =
    "is not UTF-8. Name the file's encoding, such as read_csv(..., encoding => 'windows-1252')";
