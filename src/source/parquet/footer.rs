//! Fetches the footers of a table's files, many at a time, and keeps them.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;
use colfeed_tensor::OutputPool;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{LogicalType, Type};
use parquet::errors::Result as ParquetResult;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{
    ColumnChunkMetaData, FooterTail, ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader,
    RowGroupMetaData,
};
use parquet::file::reader::ChunkReader;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::bytes::ByteSource;
use super::damaged;
use crate::error::{Error, Result};
use crate::exec::cancel;
use crate::source::columnar::decoding;
use crate::source::files::{FileContent, InputFile};
use crate::store::RangeRequest;

/// How many footers are fetched at once.
const FOOTERS_AT_ONCE: usize = 64;
/// How much of its end is asked of a remote file, until some footers have shown how long they are.
const FIRST_GUESS_BYTES: u64 = 16 << 10;
/// A table keeps this much of parsed footers. Any further ones are read again when they are needed.
const MAX_KEPT_BYTES: usize = 256 << 20;
const MAGIC: &[u8] = b"PAR1";

/// Whether the file has Parquet's mark at both ends. A CSV file could start with those letters.
pub(in crate::source) fn starts_and_ends_like_parquet(file: &InputFile) -> Result<bool> {
    let has_mark_at = |start: u64| -> Result<bool> {
        let mut found = Vec::new();
        let read = file.open_range(start..start + MAGIC.len() as u64)?.read_to_end(&mut found);
        read.map(|_| found == MAGIC).map_err(|cause| Error::io(&file.name, cause))
    };
    let least_bytes = (MAGIC.len() + FOOTER_SIZE) as u64;
    Ok(file.bytes() > least_bytes && has_mark_at(0)? && has_mark_at(file.bytes() - MAGIC.len() as u64)?)
}

/// The parsed footer of one file. A clone shares it.
#[derive(Clone)]
pub(in crate::source) struct Footer {
    pub(super) metadata: ArrowReaderMetadata,
    /// The first row of each row group, and then the number of rows.
    group_starts: Arc<[u64]>,
    /// The first leaf of each top-level column, and then the number of leaves. A *leaf* is a column as Parquet
    /// stores it: a struct has one for each field.
    first_leaves: Arc<[usize]>,
}

impl Footer {
    fn parse(bytes: &[u8]) -> ParquetResult<Self> {
        // The full form of these statistics counts a chunk's pages.
        let options = ParquetMetaDataOptions::new().with_encoding_stats_as_mask(false);
        let parsed = ParquetMetaDataReader::decode_metadata_with_options(bytes, Some(&options))?;
        check_sizes(&parsed)?;
        let mut group_starts = vec![0u64];
        for group in parsed.row_groups() {
            let end = group_starts[group_starts.len() - 1].checked_add(group.num_rows() as u64);
            group_starts.push(end.ok_or_else(|| damaged("the row groups have too many rows"))?);
        }
        let metadata = ArrowReaderMetadata::try_new(Arc::new(parsed), ArrowReaderOptions::new())?;
        let descriptor = metadata.parquet_schema();
        let mut roots: Vec<usize> =
            (0..descriptor.num_columns()).map(|leaf| descriptor.get_column_root_idx(leaf)).collect();
        // A struct with no fields has no leaf, and is not in the Arrow schema either.
        roots.dedup();
        let mut first_leaves = vec![0; roots.len() + 1];
        for leaf in 0..descriptor.num_columns() {
            first_leaves[roots.partition_point(|root| *root <= descriptor.get_column_root_idx(leaf))] =
                leaf + 1;
        }
        Ok(Self { metadata, group_starts: group_starts.into(), first_leaves: first_leaves.into() })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    /// The same file, to be decoded as `schema`. That may differ from its own in the units of INT96 columns.
    pub fn decoded_as(&self, schema: Schema) -> ParquetResult<Self> {
        let options = ArrowReaderOptions::new().with_schema(Arc::new(schema));
        Ok(Self {
            metadata: ArrowReaderMetadata::try_new(self.metadata.metadata().clone(), options)?,
            ..self.clone()
        })
    }

    /// Whether `column` has timestamps in Spark's and Hive's old layout, which a reader can give in any unit.
    pub fn has_int96(&self, column: usize) -> bool {
        let leaves = &self.metadata.parquet_schema().columns()[self.leaves(column)];
        // Asking for another unit would misread any timestamp that is stored as a number.
        leaves.iter().any(|leaf| leaf.physical_type() == Type::INT96)
            && !leaves
                .iter()
                .any(|leaf| matches!(leaf.logical_type_ref(), Some(LogicalType::Timestamp { .. })))
    }

    pub(super) fn leaves(&self, column: usize) -> Range<usize> {
        self.first_leaves[column]..self.first_leaves[column + 1]
    }

    pub fn group_count(&self) -> usize {
        self.group_starts.len() - 1
    }

    pub(super) fn group(&self, group: usize) -> &RowGroupMetaData {
        self.metadata.metadata().row_group(group)
    }

    pub(super) fn chunks(&self, group: usize, column: usize) -> &[ColumnChunkMetaData] {
        &self.group(group).columns()[self.leaves(column)]
    }

    /// The numbers of a group's rows in the file, from 0.
    pub(super) fn rows_of(&self, group: usize) -> Range<u64> {
        self.group_starts[group]..self.group_starts[group + 1]
    }

    /// The group that holds `row`, or `None` if the file ends before it.
    pub(super) fn group_holding(&self, row: u64) -> Option<usize> {
        Some(self.group_starts[1..].partition_point(|end| *end <= row)).filter(|at| *at < self.group_count())
    }
}

/// Rejects a footer whose sizes cannot be true. Buffers are sized by a row group's number of rows, so at
/// least one column has to confirm that number.
fn check_sizes(footer: &ParquetMetaData) -> ParquetResult<()> {
    let is_sound = |group: &RowGroupMetaData| {
        // Each row has one value of a plain column, and at least one of a list.
        let agrees = |chunk: &ColumnChunkMetaData| match chunk.column_descr().max_rep_level() {
            0 => chunk.num_values() == group.num_rows(),
            _ => chunk.num_values() >= group.num_rows() && (chunk.num_values() == 0 || group.num_rows() > 0),
        };
        let has_valid_range = |chunk: &ColumnChunkMetaData| {
            chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()) >= 0
                && chunk.compressed_size() >= 0
        };
        let has_rows_it_claims = group.num_rows() >= 0
            && (group.columns().iter().any(agrees) || group.num_columns() == 0 && group.num_rows() == 0);
        has_rows_it_claims && group.columns().iter().all(has_valid_range)
    };
    match footer.row_groups().iter().position(|group| !is_sound(group)) {
        Some(group) => Err(damaged(&format!("the sizes of row group {group} do not add up"))),
        None => Ok(()),
    }
}

/// Where the footer is, given the last bytes of a file of `file_bytes`.
fn footer_range(end_of_file: &[u8], file_bytes: u64) -> ParquetResult<Range<u64>> {
    let tail = FooterTail::try_new(end_of_file.last_chunk().ok_or_else(|| damaged("it is too short"))?)?;
    if tail.is_encrypted_footer() {
        return Err(damaged("its footer is encrypted"));
    }
    let end = file_bytes - FOOTER_SIZE as u64;
    let start = end.checked_sub(tail.metadata_length() as u64);
    Ok(start.ok_or_else(|| damaged("its footer would be longer than the file"))?..end)
}

/// A footer on its way from a remote file.
struct RemoteFooter {
    tail: Arc<RangeRequest>,
    /// The request for the start of the footer, if the tail has turned out not to hold all of it.
    rest: Option<Arc<RangeRequest>>,
}

impl RemoteFooter {
    /// Returns `None` for a local file, and for an empty one.
    fn start(file: &InputFile, guessed_bytes: u64) -> Option<Self> {
        match &file.content {
            FileContent::Remote(object) if file.bytes() > 0 => {
                let tail = object.request(file.bytes().saturating_sub(guessed_bytes)..file.bytes());
                Some(Self { tail, rest: None })
            }
            _ => None,
        }
    }

    /// Waits for the tail, asks for what it lacks, and returns how long a tail would have been enough.
    fn complete(&mut self, file: &InputFile) -> Result<u64> {
        let tail = self.tail.wait()?;
        let start = decoding(&file.name, || footer_range(&tail, file.bytes()))?.start;
        if let FileContent::Remote(object) = &file.content
            && start < self.tail.range.start
        {
            self.rest = Some(object.request(start..self.tail.range.start));
        }
        Ok(file.bytes() - start)
    }

    /// The end of the file, with all of the footer in it.
    fn bytes(&self) -> Result<Bytes> {
        let tail = self.tail.wait()?;
        self.rest.as_ref().map_or(Ok(tail.clone()), |rest| Ok([rest.wait()?, tail].concat().into()))
    }
}

/// The Parquet files of one table, with those of their footers that have been read.
pub(in crate::source) struct Footers {
    pub files: Arc<[InputFile]>,
    kept: Vec<OnceLock<Footer>>,
    kept_bytes: AtomicUsize,
}

impl Footers {
    pub fn new(files: Arc<[InputFile]>) -> Self {
        Self { kept: files.iter().map(|_| OnceLock::new()).collect(), files, kept_bytes: AtomicUsize::new(0) }
    }

    pub fn is_kept(&self, file: usize) -> bool {
        self.kept[file].get().is_some()
    }

    /// Gives `visit` the footer of each of `files`, in order.
    pub fn for_each(
        &self,
        files: &[usize],
        workers: &ThreadPool,
        mut visit: impl FnMut(usize, Footer) -> Result<()>,
    ) -> Result<()> {
        let start_round = |round: Option<&[usize]>, guessed_bytes: u64| -> Vec<Option<RemoteFooter>> {
            let start = |&file: &usize| match self.is_kept(file) {
                true => None,
                false => RemoteFooter::start(&self.files[file], guessed_bytes),
            };
            round.unwrap_or_default().iter().map(start).collect()
        };
        let mut rounds = files.chunks(FOOTERS_AT_ONCE).peekable();
        let mut requests = start_round(rounds.peek().copied(), FIRST_GUESS_BYTES);
        while let Some(round) = rounds.next() {
            cancel::check()?;
            let mut longest = None;
            for (file, remote) in round.iter().zip(&mut requests) {
                if let Some(remote) = remote {
                    longest = longest.max(Some(remote.complete(&self.files[*file])?));
                }
            }
            // The files of one table tend to have footers of about one length.
            let guessed_bytes = longest.map_or(FIRST_GUESS_BYTES, |longest| longest + longest / 4);
            let arriving =
                std::mem::replace(&mut requests, start_round(rounds.peek().copied(), guessed_bytes));
            let ends = arriving.iter().map(|remote| remote.as_ref().map(RemoteFooter::bytes).transpose());
            let ends: Vec<Option<Bytes>> = ends.collect::<Result<_>>()?;
            let footers: Vec<Result<Footer>> = match round.iter().filter(|file| !self.is_kept(**file)).count()
            {
                0 | 1 => round.iter().zip(ends).map(|(file, end)| self.load(*file, end)).collect(),
                _ => workers.install(|| {
                    round.par_iter().zip(ends).map(|(file, end)| self.load(*file, end)).collect()
                }),
            };
            round.iter().zip(footers).try_for_each(|(file, footer)| visit(*file, footer?))?;
        }
        Ok(())
    }

    /// The footer of the first of `upcoming`. If it has to be fetched, so are those of the next files.
    pub fn first_of(&self, upcoming: impl Iterator<Item = usize>, workers: &ThreadPool) -> Result<Footer> {
        let mut files: Vec<usize> = upcoming.take(FOOTERS_AT_ONCE).collect();
        if self.is_kept(files[0]) || self.kept_bytes.load(Ordering::Relaxed) >= MAX_KEPT_BYTES {
            files.truncate(1);
        }
        files.dedup();
        let mut first = None;
        let outcome = self.for_each(&files, workers, |_, footer| {
            first.get_or_insert(footer);
            Ok(())
        });
        match (first, outcome) {
            (Some(first), _) => Ok(first),
            // The error may be about a later file, and must then wait for that file's turn.
            (None, Err(_)) if files.len() > 1 => self.first_of([files[0]].into_iter(), workers),
            (None, outcome) => Err(outcome.expect_err("the first file is visited unless it fails")),
        }
    }

    /// `end_of_file` holds the footer, if that has been fetched from a remote file.
    fn load(&self, at: usize, end_of_file: Option<Bytes>) -> Result<Footer> {
        if let Some(footer) = self.kept[at].get() {
            return Ok(footer.clone());
        }
        let file = &self.files[at];
        let source = ByteSource::of(file, Vec::new(), &OutputPool::default())?;
        let footer = decoding(&file.name, || {
            let last_bytes = (FOOTER_SIZE as u64).min(file.bytes());
            let read_last = || source.get_bytes(file.bytes() - last_bytes, last_bytes as usize);
            let end = end_of_file.map_or_else(read_last, Ok)?;
            let range = footer_range(&end, file.bytes())?;
            let length = (range.end - range.start) as usize;
            match (end.len() - FOOTER_SIZE).checked_sub(length) {
                Some(start) => Footer::parse(&end[start..start + length]),
                None => Footer::parse(&source.get_bytes(range.start, length)?),
            }
        });
        // A file that has changed would look damaged, so the change is the error to report.
        let footer = file.check().and(footer)?;
        if self.kept_bytes.load(Ordering::Relaxed) < MAX_KEPT_BYTES
            && self.kept[at].set(footer.clone()).is_ok()
        {
            self.kept_bytes.fetch_add(footer.metadata.metadata().memory_size(), Ordering::Relaxed);
        }
        Ok(footer)
    }
}
