//! Files and in-memory data as tables that DataFusion can scan.

mod ambiguous;
mod columnar;
mod convert;
mod csv_table;
#[cfg(feature = "cluster")]
mod divide;
mod files;
mod identity;
mod inspect;
mod ipc;
mod listing;
mod observations;
mod padded;
mod parquet;
mod provider;
mod registry;
mod retyped;
mod snapshot;
mod tables;
mod tensor_pages;
mod text_form;
mod text_table;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use colfeed_csv::{Caveat, ColumnType, OddLine};
use colfeed_tensor::ScanProjection;
use xxhash_rust::xxh3::Xxh3Default;

pub(crate) use ambiguous::Ambiguous;
pub(crate) use convert::Missing;
pub(crate) use csv_table::TypeTooNarrow;
#[cfg(feature = "cluster")]
pub(crate) use divide::{ByteRange, cross, divide};
use files::InputFile;
pub(crate) use files::is_named_like_another_format;
pub use inspect::Inspection;
pub(crate) use observations::{Observations, Observed};
pub(crate) use padded::Padded;
pub(crate) use provider::{ScanOutput, ScanTable};
pub(crate) use registry::TableRegistry;
pub(crate) use retyped::{Conversion, Retyped};
pub use snapshot::FileSnapshot;
pub use tables::TableData;
pub(crate) use tables::{OpenTables, TableReader};
use text_form::TextForm;

use crate::error::{Error, Location, Result};
use crate::exec::{Jobs, RunContext, Segment};

/// Consecutive rows of one file.
pub(crate) struct ScannedRows {
    pub file: usize,
    /// One for each thing wanted.
    pub arrays: Vec<ArrayRef>,
    pub lines: Vec<u64>,
    pub odd_lines: Vec<OddLine>,
}

pub(crate) trait Table: Send + Sync {
    /// For `EXPLAIN`.
    fn format(&self) -> String;
    fn origin(&self) -> TableOrigin<'_>;
    fn names(&self) -> &[String];
    fn data_type(&self, column: usize) -> DataType;
    /// Whether the scan can put this column straight into a tensor.
    fn can_pack(&self, column: usize) -> bool;
    fn read(
        self: Arc<Self>,
        wanted: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Jobs<ScannedRows>;

    /// Whether the scan can apply `hash_bucket` to this column itself.
    fn can_hash(&self, _column: usize) -> bool {
        false
    }

    /// Where one of its files can be cut.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    fn split_points(&self, _file: usize) -> Result<SplitPoints> {
        Ok(SplitPoints::None)
    }

    /// The types that the first rows led to, for a format that has none of its own.
    fn guessed_types(&self) -> Option<&[ColumnType]> {
        None
    }

    /// Reads as much as it takes to choose a type for those of `columns` whose type is still open.
    /// Returns whether any has changed, in which case [`Self::widened`] has the new types.
    fn look_ahead(&self, _columns: &[usize], _run: &RunContext) -> Result<bool> {
        Ok(false)
    }

    /// For a column of times with no zone: whether they were written with offsets, and moved to UTC.
    /// `None` if they were in UTC already.
    fn moves_times_to_utc(&self, _column: usize) -> Option<bool> {
        Some(false)
    }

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

    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection>;
}

#[cfg_attr(not(feature = "cluster"), expect(dead_code))]
pub(crate) enum SplitPoints {
    None,
    /// At the end of any row.
    Text(TextForm),
    /// Between row groups, which have these rows and bytes.
    RowGroups(Vec<(u64, u64)>),
}

/// Where a table's rows are.
#[derive(Clone, Copy)]
pub(crate) enum TableOrigin<'a> {
    Files(&'a [InputFile]),
    Memory(&'a str, &'a [RecordBatch]),
}

impl<'a> TableOrigin<'a> {
    /// How many files there are. A table in memory counts as one.
    pub fn count(self) -> usize {
        match self {
            Self::Files(files) => files.len(),
            Self::Memory(..) => 1,
        }
    }

    pub fn everything(self) -> Vec<Segment> {
        (0..self.count()).map(Segment::whole).collect()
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
pub(crate) struct RowAddress(pub u64);

impl RowAddress {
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

/// Files that are fetched while an earlier one is read.
const FILES_AHEAD: usize = 16;

/// The jobs of each segment in turn. One is opened when the one before it has been read.
fn each_segment<T: 'static>(
    files: Arc<[InputFile]>,
    segments: Vec<Segment>,
    mut open: impl FnMut(&Segment) -> Result<Jobs<T>> + Send + 'static,
) -> Jobs<T> {
    Box::new((0..segments.len()).flat_map(move |at| {
        let coming = segments[at..].iter().take(FILES_AHEAD).filter(|segment| segment.range.start == 0);
        coming.filter_map(|segment| files.get(segment.file)).for_each(InputFile::expect);
        open(&segments[at]).unwrap_or_else(|error| Box::new([Err(error)].into_iter()))
    }))
}
