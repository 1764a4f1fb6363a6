//! Reads Parquet files, local or remote.
//!
//! A file is cut into *row groups*. A group has one *chunk* for each column, and a chunk is a series of
//! compressed *pages*, of which the first may be a dictionary. The *footer* says where the chunks are.
//!
//! A scan (`scan`) cuts row groups into *pieces* of a few thousand rows, and each piece is one job. So all the
//! workers share even a single large group, and a piece is still in the CPU's cache when it is packed. A job gets
//! each column of its piece (`group`) in one of two ways:
//!
//! - Numbers, tensors and text in the usual encodings are decoded by `paged`, which can start at any row. The jobs
//!   share the pages and the dictionary, so each is read and decompressed once. Some chunks are quicker to decode in
//!   one go: see `whole_chunk`.
//! - Any other column is decoded in order by the parquet crate's reader, through a `cursor`.
//!
//! The parquet crate parses footers and page headers and checks checksums for both.

mod bytes;
mod cursor;
mod decompress;
mod footer;
mod group;
mod hybrid;
mod page;
mod page_table;
mod paged;
mod scan;
mod statistics;
mod whole_chunk;

use parquet::errors::ParquetError;

pub(super) use footer::{Footer, Footers, starts_and_ends_like_parquet};
pub(super) use group::{ColumnUse, FileRead};
pub(super) use scan::{PieceSize, pieces};

fn damaged(what: &str) -> ParquetError {
    ParquetError::General(what.to_owned())
}

fn too_few_rows() -> ParquetError {
    ParquetError::EOF("a row group has fewer rows than the footer says".to_owned())
}

/// Carries an error of our own through the parquet crate.
fn external(error: impl Into<crate::error::Error>) -> ParquetError {
    ParquetError::External(Box::new(error.into()))
}
