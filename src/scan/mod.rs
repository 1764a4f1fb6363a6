//! Files and in-memory data as tables that DataFusion can scan.

mod columnar;
mod csv_table;
mod files;
mod identity;
mod inspect;
mod padded;
mod provider;
mod source;
mod text_table;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use xxhash_rust::xxh3::Xxh3Default;

use files::InputFile;
pub use inspect::Inspection;
pub(crate) use padded::Padded;
pub(crate) use provider::{Output, ScanTable};
pub(crate) use source::{Data, Reader, Tables};

use crate::csv::{Caveat, OddLine, Wanted};
use crate::error::{Error, Location, Result};
use crate::run::{Jobs, Run};

/// Consecutive rows of one file.
pub(crate) struct Piece {
    pub file: usize,
    /// One for each thing wanted.
    pub arrays: Vec<ArrayRef>,
    pub lines: Vec<u64>,
    pub odd_lines: Vec<OddLine>,
}

pub(crate) trait Table: Send + Sync {
    /// For `EXPLAIN`.
    fn format(&self) -> String;
    fn origin(&self) -> Origin<'_>;
    fn names(&self) -> &[String];
    fn data_type(&self, column: usize) -> DataType;
    /// Whether the scan can put this column straight into a tensor.
    fn can_pack(&self, column: usize) -> bool;
    fn read(self: Arc<Self>, wanted: Vec<Wanted>, run: &Run) -> Jobs<Piece>;

    /// The table with any types that have been widened since it was opened.
    fn widened(&self) -> Option<Arc<dyn Table>> {
        None
    }

    fn caveat(&self, _column: usize) -> Option<Caveat> {
        None
    }

    /// `None` for a format that always names its columns.
    fn has_header(&self) -> Option<bool> {
        None
    }

    /// From the sizes of the files and of their first rows.
    fn estimated_rows(&self) -> Option<u64> {
        None
    }

    fn inspect(self: Arc<Self>, run: &Run) -> Result<Inspection>;
}

/// Where a table's rows are.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Files(&'a [InputFile]),
    Memory(&'a str, &'a [RecordBatch]),
}

impl<'a> Origin<'a> {
    /// How many files there are. A table in memory counts as one.
    pub fn count(self) -> usize {
        match self {
            Self::Files(files) => files.len(),
            Self::Memory(..) => 1,
        }
    }

    pub fn name(self, file: usize) -> &'a str {
        match self {
            Self::Files(files) => &files[file].name,
            Self::Memory(name, _) => name,
        }
    }

    /// Text that changes whenever the rows may have, or `None` if there is no such thing.
    pub fn stamps(self) -> Result<Option<String>> {
        match self {
            Self::Files(files) => identity::stamps(files),
            Self::Memory(..) => Ok(None),
        }
    }

    pub fn hash_content(self, hash: &mut Xxh3Default) -> Result<()> {
        match self {
            Self::Files(files) => identity::hash_content(files, hash),
            Self::Memory(_, batches) => identity::hash_batches(batches, hash),
        }
    }
}

/// A file and a line in one number, so that a row can carry its origin through a plan.
#[derive(Clone, Copy)]
pub(crate) struct Place(pub u64);

impl Place {
    const LINE_BITS: u32 = 42;

    fn new(file: usize, line: u64) -> Self {
        Self((file as u64) << Self::LINE_BITS | line)
    }

    pub fn file(self, table: &dyn Table) -> &str {
        table.origin().name((self.0 >> Self::LINE_BITS) as usize)
    }

    pub fn line(self) -> u64 {
        self.0 & ((1 << Self::LINE_BITS) - 1)
    }

    pub fn locate(self, table: &dyn Table, column: &str) -> Location {
        Location::new(self.file(table), self.line(), Some(column))
    }
}

/// For each of the first file's columns, its position in another file.
fn match_columns(first: (&str, &[String]), (file, names): (&str, &[String])) -> Result<Vec<usize>> {
    if first.1 == names {
        return Ok((0..names.len()).collect());
    }
    let differ = |has: &str, lacks: &str, name: &str| {
        Error::data(format!(
            "{has} has a column {name}, and {lacks} does not. Files that are read together need \
             the same columns: narrow the pattern, or read them apart and use UNION ALL"
        ))
    };
    let mut positions: HashMap<&str, usize> = names.iter().map(String::as_str).zip(0..).collect();
    let position = |name: &String| positions.remove(name.as_str()).ok_or_else(|| differ(first.0, file, name));
    let matched = first.1.iter().map(position).collect::<Result<_>>()?;
    match positions.into_values().min() {
        Some(extra) => Err(differ(file, first.0, &names[extra])),
        None => Ok(matched),
    }
}

/// The jobs of each file in turn. A file is opened when the one before it has been read.
fn each_file<T: 'static>(
    files: usize,
    mut open: impl FnMut(usize) -> Result<Jobs<T>> + Send + 'static,
) -> Jobs<T> {
    Box::new(
        (0..files)
            .flat_map(move |file| open(file).unwrap_or_else(|error| Box::new([Err(error)].into_iter()))),
    )
}
