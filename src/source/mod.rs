//! Files and in-memory data as tables that DataFusion can scan.
//!
//! A name in a query becomes rows in four steps:
//!
//! 1. [`TableRegistry`] finds the path or the batches that the name is bound to.
//! 2. `listing` expands the path into [`InputFile`]s, local or remote, and `archive` looks into a zip.
//! 3. [`OpenTables`] opens those as a [`Table`]: `csv_table`, `json`, `libsvm`, `text_table` or `columnar` (Parquet, Delta, Arrow
//!    IPC and memory). [`Extended`] may add columns to it, and [`Retyped`] may give its columns the types of the
//!    training data.
//! 4. [`ScanTable`] presents one use of the table to DataFusion, leaves out what the filters rule out
//!    (`pruning`), and runs the table's jobs.
//!
//! To add an input format, start at [`Table`].

mod ambiguous;
mod archive;
mod blocks;
mod columnar;
mod convert;
mod csv_sample;
mod csv_table;
mod delta;
#[cfg(feature = "cluster")]
mod divide;
mod extended;
mod file_list;
mod files;
mod identity;
mod inspect;
mod ipc;
mod json;
mod libsvm;
mod listing;
mod observations;
mod other_formats;
mod packing;
mod parquet;
mod partitions;
mod provider;
mod pruning;
mod ranged;
mod registry;
mod remote_listing;
mod retyped;
mod segments_ahead;
mod snapshot;
mod stand_in;
mod table_formats;
mod tables;
mod text_form;
mod text_jobs;
mod text_table;
mod widening;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use colfeed_csv::{Caveat, ColumnType, KeyUse, OddLine};
use colfeed_tensor::{ScanProjection, bytes_per_row};
use xxhash_rust::xxh3::Xxh3Default;

pub(crate) use ambiguous::Ambiguous;
pub(crate) use blocks::{refuse_unless_in_blocks, text_blocks};
pub(crate) use convert::Missing;
#[cfg(feature = "cluster")]
pub(crate) use divide::{ByteRange, divide, scan_range};
pub(crate) use extended::Extended;
use extended::repeated;
pub(crate) use files::is_named_like_another_format;
use files::{FileFormat, InputFile};
pub use inspect::Inspection;
pub(crate) use json::JsonOptions;
pub(crate) use libsvm::LibsvmOptions;
pub(crate) use observations::{Observations, Observed};
pub(crate) use provider::{ScanFindings, ScanOutput, ScanTable, ScannedBatch};
pub(crate) use pruning::Bounds;
pub(crate) use registry::{TableRegistry, anchored, is_name_of};
pub(crate) use retyped::{Conversion, Retyped};
pub use snapshot::FileSnapshot;
pub(crate) use stand_in::StandIn;
pub use tables::TableData;
pub(crate) use tables::{OpenTables, TableReader};
use text_form::TextForm;
pub(crate) use widening::TypeTooNarrow;

use crate::error::{Error, Location, Result};
use crate::exec::{Parts, RunContext, Segment};

/// Consecutive rows of one file.
pub(crate) struct ScannedRows {
    /// The file's index in the table's [`TableOrigin`].
    pub file: usize,
    /// One array for each [`ScanProjection`] that was asked for, in the same order.
    pub arrays: Vec<ArrayRef>,
    /// The line on which each row starts, counted from 1. A format with no lines gives the row's number in
    /// its file. The length is the number of rows, also when `arrays` is empty.
    pub lines: Vec<u64>,
    /// Lines that were skipped or that look suspicious. The scan turns them into warnings.
    pub odd_lines: Vec<OddLine>,
    /// Warnings about guesses that were made for the file.
    pub doubts: Vec<String>,
}

/// The result of one job of [`Table::read`]. It has one entry as a rule, but a job may read several small
/// files, or find that nothing is left for it.
pub(crate) type ScannedMorsel = Vec<ScannedRows>;

/// A fixed set of files, or of batches in memory, that can be read as rows with one schema.
///
/// A `column` is an index into [`Self::names`], and a `file` is an index into [`Self::origin`]. Callers
/// pass only indices that are in range.
///
/// # Contract
///
/// An implementation must:
///
/// - Give the same names, types and files for as long as the value lives, because plans are built on them.
///   When it learns of a better type, it offers a new table through [`Self::widened`].
/// - Allow any number of reads, also at the same time. A query is run for each epoch, and may scan one
///   table twice.
/// - Give the same rows, in the same order and the same batches, for the same arguments to [`Self::read`].
///   Neither timing nor the number of threads may change them.
/// - Read files through [`InputFile`], which hides where they are stored, and fails if one has changed
///   since it was listed.
/// - Report bad input as an error that names the file, with a [`Location`] if one row is the cause.
///
/// An implementation may:
///
/// - Block on I/O. A loop that can run for long calls `exec::cancel::check` in each round.
/// - Decline every optimisation. With `can_pack` false and the provided methods left alone, it is asked
///   only for plain columns of whole files, and the plan does the rest.
/// - Keep what it learns about types in state that it shares with the tables from [`Self::widened`].
///
/// An implementation must not:
///
/// - Reorder or filter rows. `WHERE` and `LIMIT` reach it only as a choice of segments. A row that it cannot read is
///   an error, or is listed in [`ScannedRows::odd_lines`].
/// - Fail on a cell that cannot be a tensor element, since `WHERE` may yet drop the row. The trouble goes
///   into the row's [`colfeed_tensor::RowNote`].
/// - Count on its jobs being run to the end. A scan can be dropped at any point.
///
/// A table that wraps another must forward each provided method that its callers need, because the defaults
/// hide the inner table's answers.
///
/// # Adding a format
///
/// Add the format to `FileFormat` and `known_format` in `files.rs`, and open it in [`OpenTables::open`].
/// `text_table.rs` is the smallest example. A format that decodes to Arrow batches needs no table of its
/// own: add it to `ColumnarTable`, as `ipc.rs` is.
pub(crate) trait Table: Send + Sync {
    /// The format's name, as `EXPLAIN` and `colfeed inspect` show it.
    fn format(&self) -> String;
    /// The files or batches that hold the rows. A list of files is never empty.
    fn origin(&self) -> TableOrigin<'_>;
    /// The columns' names, in order. No two are equal.
    fn names(&self) -> &[String];
    /// The exact type of the arrays that [`Self::read`] gives for this column. Every column is nullable.
    fn data_type(&self, column: usize) -> DataType;
    /// Whether [`Self::read`] accepts this column in a [`ScanProjection::Tensor`], and so writes its cells
    /// straight into a tensor. If not, the plan reads the plain column and packs it later.
    fn can_pack(&self, column: usize) -> bool;
    /// Returns the jobs that read `segments`, in the order of their rows.
    ///
    /// Only one worker at a time advances a part, while jobs run in parallel and in any order. So a part should
    /// do only the serial work, such as decompressing the next bytes, and leave the rest to its jobs. This call
    /// itself should read nothing. The first error, of a part or of a job, ends the scan.
    ///
    /// - `projections` may be empty, as for `count(*)`, and may name a column more than once. Any but a
    ///   plain column gives a [`colfeed_tensor::Packed`] column, with its elements in `run.pool`.
    /// - Each of `segments` is a whole file, or a part of one: any rows if the table has row groups, and
    ///   whole rows if the file has a [`Self::text_form`]. They may come in any order, and may overlap.
    /// - A job should give at most `run.max_batch_rows` rows. Where it can, it should end at a multiple of
    ///   `run.row_multiple` rows, which lets the loader slice its batches with no copy.
    fn read(
        self: Arc<Self>,
        projections: Vec<ScanProjection>,
        segments: Vec<Segment>,
        run: &RunContext,
    ) -> Parts<ScannedMorsel>;

    /// Whether [`Self::read`] accepts this column in a [`ScanProjection::Hashed`] or a
    /// [`ScanProjection::LookedUp`], and so applies `hash_bucket` and `vocab` itself. The ids must equal those
    /// that the functions give for the plain column.
    fn can_make_ids(&self, _column: usize) -> bool {
        false
    }

    /// Whether [`Self::read`] accepts this column in a [`ScanProjection::Dictionary`], because that is how the
    /// files tend to store it.
    fn has_dictionaries(&self, _column: usize) -> bool {
        false
    }

    /// Whether `*` and ranges leave the column out.
    fn is_hidden(&self, _column: usize) -> bool {
        false
    }

    /// Whether this is a [`StandIn`], whose rows differ from run to run.
    fn is_stand_in(&self) -> bool {
        false
    }

    /// The version of a table that has them. Two versions can differ in their rows and have the same files.
    fn version(&self) -> Option<u64> {
        None
    }

    /// The column's value in each file, if it is a partition column and so has only one there.
    fn file_values(&self, _column: usize) -> Option<ArrayRef> {
        None
    }

    /// This table, with those of `columns` that come from the names of folders as the text in those names. `None`
    /// if it has no such columns.
    fn with_folders_as_text(&self, _columns: &[usize]) -> Option<Arc<dyn Table>> {
        None
    }

    /// Whether the files are Parquet, and so can be read from any row on.
    fn has_row_groups(&self) -> bool {
        false
    }

    /// The row groups of `files`, in order, with their sizes for a scan of `columns`. It reads only footers.
    fn row_groups(&self, _files: &[usize], _columns: &[usize], _run: &RunContext) -> Result<Vec<RowGroup>> {
        Ok(Vec::new())
    }

    /// What the footers say of `column` in each of the row groups of `files`, in the column's type.
    fn bounds(&self, _files: &[usize], _column: usize, _run: &RunContext) -> Result<Option<Bounds>> {
        Ok(None)
    }

    /// How the rows of a text file are found. If it is uncompressed UTF-8, it can be cut at the end of any row.
    /// `None` for another kind of file, and for one with nothing to read.
    fn text_form(&self, _file: usize) -> Result<Option<TextForm>> {
        Ok(None)
    }

    /// The type of each column and what it rests on, or `None` for a format that has types of its own. Columns
    /// that [`Extended`] has added are not in the list.
    ///
    /// A table that returns `Some` must also implement [`Self::widened`]. Only CSV does so: a fit that
    /// needs a guessed column as text opens the path again with CSV options.
    fn guessed_types(&self) -> Option<&[ColumnType]> {
        None
    }

    /// Reads ahead to choose a type for those of `columns` whose type is still open. The planner calls this
    /// before it settles on a plan.
    ///
    /// Returns whether a type has changed. If so, the planner starts again with [`Self::widened`], so this
    /// must not return `true` twice for the same finding.
    fn look_ahead(&self, _columns: &[usize], _run: &RunContext) -> Result<bool> {
        Ok(false)
    }

    /// How the values of a timestamp column with no zone were written, which a fit compares with training:
    ///
    /// - `Some(true)`: some had an offset from UTC, and are moved to UTC when they are read.
    /// - `Some(false)`: they named no zone, and are read as they stand.
    /// - `None`: all that have been seen said that they were in UTC.
    fn moves_times_to_utc(&self, _column: usize) -> Option<bool> {
        Some(false)
    }

    /// A table over the same files and columns, with the best types that are known by now. `self` keeps its
    /// own types. `None` if the types can never change.
    fn widened(&self) -> Option<Arc<dyn Table>> {
        None
    }

    /// Why a column that was guessed to be text may not be meant as text. It is used only in messages and
    /// checks.
    fn caveat(&self, _column: usize) -> Option<Caveat> {
        None
    }

    /// Says that the query uses the column as a key, so that scans report cells whose guessed type changes which
    /// keys are equal.
    fn watch_key(&self, _column: usize, _usage: KeyUse) {}

    /// Whether the first file has a header row. `None` for a format in which a header is not optional.
    fn has_header(&self) -> Option<bool> {
        None
    }

    /// A cheap estimate of the number of rows, for progress bars and for making room in the cache. `None`
    /// if there is none. It must not read the table.
    fn estimated_rows(&self) -> Option<u64> {
        None
    }

    /// Summarises the table for `colfeed inspect`, from a bounded part of it. [`Inspection::by_reading`]
    /// does this for any table.
    fn inspect(self: Arc<Self>, run: &RunContext) -> Result<Inspection>;
}

/// One row group of a Parquet file.
pub(crate) struct RowGroup {
    pub file: usize,
    /// The numbers of its rows in the file, from 0.
    pub rows: Range<u64>,
    /// Whether a scan leaves some of those rows out, as a Delta table's deletion vector can ask.
    pub has_deleted_rows: bool,
    /// The size of all its columns in the file.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    stored_bytes: u64,
    /// The size of the columns that were asked about, before compression.
    pub uncompressed_bytes: u64,
    /// About how much memory it takes to be in the middle of those columns.
    pub reading_bytes: u64,
}

impl RowGroup {
    fn segment(&self) -> Segment {
        Segment::of_rows(self.file, self.rows.clone())
    }

    /// Its file and its first row, by which groups are in order.
    fn start(&self) -> (usize, u64) {
        (self.file, self.rows.start)
    }
}

impl dyn Table {
    /// Text for a cache key, which changes whenever the rows may have. `None` if changes cannot be
    /// detected, as for a pipe or a table in memory.
    pub fn stamps(&self) -> Result<Option<String>> {
        let TableOrigin::Files(files) = self.origin() else {
            return Ok(None);
        };
        let version = self.version().map(|version| format!(" at version {version}")).unwrap_or_default();
        // The same files have other partition columns under a path that spells out more of their folders.
        let partitions = self.partitions().map(|column| format!(" by {:?}", self.names()[column]));
        Ok(identity::stamps(files)?.map(|stamps| stamps + &version + &partitions.collect::<String>()))
    }

    pub fn is_partition(&self, column: usize) -> bool {
        self.file_values(column).is_some_and(|values| !values.data_type().is_null())
    }

    pub fn partitions(&self) -> impl Iterator<Item = usize> {
        (0..self.names().len()).filter(|column| self.is_partition(*column))
    }
}

/// Where a table's rows are.
#[derive(Clone, Copy)]
pub(crate) enum TableOrigin<'a> {
    Files(&'a [InputFile]),
    /// The table's name, and its batches.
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

    /// A table in memory has none.
    pub fn files(self) -> &'a [InputFile] {
        match self {
            Self::Files(files) => files,
            Self::Memory(..) => &[],
        }
    }

    /// One segment for each whole file.
    pub fn everything(self) -> Vec<Segment> {
        (0..self.count()).map(Segment::whole).collect()
    }

    /// A size by which tables can be compared, which depends on the data alone. Compressed data counts for a
    /// typical multiple of its size.
    pub fn comparable_bytes(self) -> u64 {
        const COMPRESSION_RATIO: u64 = 4;
        let of_file = |file: &InputFile| {
            let is_compressed = file.has_compression_extension() || file.format() == FileFormat::Parquet;
            file.member.as_ref().map_or(file.bytes(), |member| member.bytes)
                * if is_compressed { COMPRESSION_RATIO } else { 1 }
        };
        let of_batch =
            |batch: &RecordBatch| (batch.num_rows() * bytes_per_row(batch.schema_ref().fields())) as u64;
        match self {
            Self::Files(files) => files.iter().map(of_file).sum(),
            Self::Memory(_, batches) => batches.iter().map(of_batch).sum(),
        }
    }

    /// A file's name as messages show it. For a table in memory, the table's name.
    pub fn name(self, file: usize) -> &'a str {
        match self {
            Self::Files(files) => &files[file].name,
            Self::Memory(name, _) => name,
        }
    }

    /// Adds a fingerprint of the content to `hash`. Unlike a table's stamps, it is the same for a copy of
    /// the files.
    pub fn hash_content(self, hash: &mut Xxh3Default) -> Result<()> {
        match self {
            Self::Files(files) => identity::hash_content(files, hash),
            Self::Memory(_, batches) => identity::hash_batches(batches, hash),
        }
    }
}

/// A file's index and a line in one number, so that a row can carry its origin through a plan.
#[derive(Clone, Copy)]
pub(crate) struct RowAddress(pub u64);

impl RowAddress {
    /// The line is in this many low bits, and the file's index is in the bits above them.
    const LINE_BITS: u32 = 42;

    pub fn new(file: usize, line: u64) -> Self {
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

/// The column names of one file.
#[derive(Clone, Copy)]
struct FileColumns<'a> {
    file: &'a str,
    names: &'a [String],
}

/// For each column of a table's `first` file, its position in `other`. The two files must have the same
/// names, in any order.
fn match_columns(first: FileColumns, other: FileColumns) -> Result<Vec<usize>> {
    if first.names == other.names {
        return Ok((0..other.names.len()).collect());
    }
    let differ = |has: &str, lacks: &str, name: &str| {
        Error::data(format!(
            "{has} has a column {name}, and {lacks} does not. Files that are read together need \
             the same columns: narrow the pattern, or read them apart and use UNION ALL"
        ))
    };
    let mut unmatched: HashMap<&str, usize> = other.names.iter().map(String::as_str).zip(0..).collect();
    let mut matched = Vec::new();
    for name in first.names {
        matched.push(unmatched.remove(name.as_str()).ok_or_else(|| differ(first.file, other.file, name))?);
    }
    match unmatched.into_values().min() {
        Some(extra) => Err(differ(other.file, first.file, &other.names[extra])),
        None => Ok(matched),
    }
}

/// How many remote files have their first bytes requested ahead of time, the one being read included.
const FILES_AHEAD: usize = 16;

/// Starts to fetch the remote files that the first of `upcoming` begin with. `files` is empty for a table in
/// memory.
fn prefetch_files(files: &[InputFile], upcoming: &[Segment]) {
    let from_start = upcoming.iter().take(FILES_AHEAD).filter(|segment| segment.range.start == 0);
    from_start.filter_map(|segment| files.get(segment.file)).for_each(InputFile::prefetch);
}
