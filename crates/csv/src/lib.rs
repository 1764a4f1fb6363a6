//! CSV bytes to Arrow. Nothing here opens a file or knows of DataFusion.
//!
//! [`sniff`] finds a file's [`Layout`]. A [`Splitter`] cuts its text into chunks of whole rows,
//! and a [`Decoder`] turns each chunk into columns and tensors.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod blocks;
mod cell;
mod columns;
mod decode;
mod delimiter;
mod dialect;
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

pub(crate) use decode::{Basis, ColumnType, Decoder, Wanted};
pub(crate) use dialect::{Delimiter, Dialect, Options};
pub(crate) use lookalike::date_conversion;
pub(crate) use profile::{Caveat, Kind, Profile, profile_chunk, profile_columns};
pub(crate) use rows::{Layout, OddLine, Reason};
pub(crate) use simd::Kernels;
pub(crate) use sniff::{Sampled, sniff};
#[cfg(feature = "cluster")]
pub(crate) use split::Crossing;
pub(crate) use split::{Chunk, Cut, Splitter};
pub(crate) use text::Spares;

/// The longest row. Without a bound, an unclosed quote would take in the rest of the file.
pub(crate) const MOST_ROW_BYTES: usize = 256 << 20;
pub(crate) const MOST_COLUMNS: usize = 1_000_000;

const NOT_UTF8: &str =
    "is not UTF-8. Name the file's encoding, such as read_csv(..., encoding => 'windows-1252')";
