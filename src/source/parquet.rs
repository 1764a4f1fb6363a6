//! Reads Parquet files, local or remote.
//!
//! A small row group is decoded whole by one job, so that groups are decoded in parallel. A large one is
//! streamed in batches by the serial part of the scan, which bounds the memory that it takes.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use bytes::{Buf, Bytes};
use colfeed_tensor::{OutputPool, TensorType};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};

use super::RowGroupSize;
use super::columnar::{PendingBatch, PendingBatches, decoding};
use super::files::{FileContent, InputFile};
use super::tensor_pages::read_tensor;
use crate::error::Result;
use crate::exec::Job;
use crate::formats::export::VERSION_KEY;
use crate::store::{Object, RangeRequest};

/// A row group is decoded whole if it is within both of these limits. The bytes are the uncompressed size
/// of the columns that are read.
const MAX_BATCHES_AT_ONCE: usize = 8;
const MAX_BYTES_AT_ONCE: i64 = 64 << 20;
/// Column chunks that are closer together than this are fetched in one request.
const GAP_BYTES: u64 = 1 << 20;
/// How many row groups have their bytes requested ahead of time, the next to be decoded included.
const GROUPS_AHEAD: usize = 4;

/// Where the decoder gets its bytes.
#[derive(Clone)]
pub(super) enum ByteSource {
    Local(Arc<File>),
    /// An object, and the requests that have been started for the ranges that will be read.
    Remote(Object, Vec<Arc<RangeRequest>>),
}

impl ByteSource {
    /// For a remote file, this starts to fetch `ranges`. Other bytes can still be read, at the cost of a
    /// request.
    fn of(file: &InputFile, ranges: impl Iterator<Item = Range<u64>>) -> Result<Self> {
        let object = match &file.content {
            FileContent::Local(local) => return Ok(Self::Local(Arc::new(local.open(&file.name)?))),
            FileContent::Remote(object) => object,
        };
        let mut joined: Vec<Range<u64>> = Vec::new();
        for range in ranges.filter(|range| range.end <= file.bytes()) {
            match joined.last_mut() {
                Some(last) if (last.end..last.end + GAP_BYTES).contains(&range.start) => last.end = range.end,
                _ => joined.push(range),
            }
        }
        Ok(Self::Remote(object.clone(), joined.into_iter().map(|range| object.fetch(range)).collect()))
    }
}

/// Waits for the bytes of `range`, and makes a new request if none of `requests` covers it. The result
/// starts at `range.start`, and may go on past `range.end`.
fn fetched(object: &Object, requests: &[Arc<RangeRequest>], range: Range<u64>) -> ParquetResult<Bytes> {
    if range.end > object.version.bytes {
        return Err(ParquetError::EOF("the file is shorter than its footer says".to_owned()));
    }
    let holds = |fetch: &&Arc<RangeRequest>| fetch.range.start <= range.start && range.end <= fetch.range.end;
    let fetch = requests.iter().find(holds).cloned().unwrap_or_else(|| object.fetch(range.clone()));
    let bytes = fetch.wait().map_err(|error| ParquetError::External(Box::new(error)))?;
    Ok(bytes.slice((range.start - fetch.range.start) as usize..))
}

impl Length for ByteSource {
    fn len(&self) -> u64 {
        match self {
            Self::Local(file) => Length::len(&**file),
            Self::Remote(object, _) => object.version.bytes,
        }
    }
}

impl ChunkReader for ByteSource {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(match self {
            Self::Local(file) => Box::new(file.get_read(start)?),
            Self::Remote(object, requests) => Box::new(fetched(object, requests, start..start + 1)?.reader()),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        match self {
            Self::Local(file) => file.get_bytes(start, length),
            Self::Remote(object, requests) => {
                Ok(fetched(object, requests, start..start + length as u64)?.slice(..length))
            }
        }
    }
}

/// A file whose footer has been read.
#[derive(Clone)]
pub(super) struct ParquetFile {
    files: Arc<[InputFile]>,
    /// Which of `files` this is.
    at: usize,
    footer: ArrowReaderMetadata,
}

impl ParquetFile {
    pub fn open(files: &Arc<[InputFile]>, at: usize) -> Result<Self> {
        let file = &files[at];
        // One request holds most footers whole.
        let tail = file.bytes().saturating_sub(64 << 10)..file.bytes();
        let source = ByteSource::of(file, [tail].into_iter())?;
        let footer = decoding(&file.name, || {
            let footer = ArrowReaderMetadata::load(&source, Default::default())?;
            check_footer(footer.metadata()).map(|()| footer)
        })?;
        Ok(Self { files: files.clone(), at, footer })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.footer.schema()
    }

    pub fn row_group_sizes(&self) -> impl Iterator<Item = RowGroupSize> {
        self.footer.metadata().row_groups().iter().map(|group| RowGroupSize {
            rows: group.num_rows() as u64,
            compressed_bytes: group.compressed_size() as u64,
        })
    }

    /// Reads the top-level `columns`, which must be sorted, of the row `groups`, which may reach past the
    /// last one. A small group gives one batch, and a large one gives batches of `batch_rows` rows.
    pub fn read(
        self,
        columns: Vec<usize>,
        groups: Range<u64>,
        batch_rows: usize,
        pool: OutputPool,
    ) -> PendingBatches {
        let descriptor = self.footer.parquet_schema();
        let is_read = |leaf: &usize| columns.binary_search(&descriptor.get_column_root_idx(*leaf)).is_ok();
        let leaves = (0..descriptor.num_columns()).filter(is_read).collect();
        let group_count = self.footer.metadata().num_row_groups();
        let mut groups = groups.start as usize..(groups.end as usize).min(group_count);
        let scan = Arc::new(ParquetScan { file: self, columns, leaves, pool });
        let mut ahead = VecDeque::new();
        let next_group = move || {
            while ahead.len() < GROUPS_AHEAD
                && let Some(group) = groups.next()
            {
                ahead.push_back(scan.source_for(group).map(|source| (group, source)));
                // Requested bytes are held in memory, so a round of requests ends with a large group.
                if !scan.is_small(group, batch_rows) {
                    break;
                }
            }
            let batches =
                ahead.pop_front()?.and_then(|(group, source)| scan.batches(group, source, batch_rows));
            Some(batches.unwrap_or_else(|error| Box::new([Err(error)].into_iter())))
        };
        Box::new(std::iter::from_fn(next_group).flatten())
    }
}

fn too_few_rows() -> ParquetError {
    ParquetError::EOF("a row group has fewer rows than the footer says".to_owned())
}

/// Rejects a footer whose sizes cannot be true. Buffers are sized by a row group's number of rows, so at
/// least one column has to confirm that number.
fn check_footer(footer: &ParquetMetaData) -> ParquetResult<()> {
    let is_sound = |group: &RowGroupMetaData| {
        // Each row has one value of a plain column, and at least one of a list.
        let agrees = |chunk: &ColumnChunkMetaData| match chunk.column_descr().max_rep_level() {
            0 => chunk.num_values() == group.num_rows(),
            _ => chunk.num_values() >= group.num_rows(),
        };
        let has_valid_range = |chunk: &ColumnChunkMetaData| {
            chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()) >= 0
                && chunk.compressed_size() >= 0
        };
        let has_rows_it_claims =
            group.num_rows() == 0 || group.num_rows() > 0 && group.columns().iter().any(agrees);
        has_rows_it_claims && group.columns().iter().all(has_valid_range)
    };
    match footer.row_groups().iter().position(|group| !is_sound(group)) {
        Some(group) => Err(ParquetError::General(format!("the sizes of row group {group} do not add up"))),
        None => Ok(()),
    }
}

/// One read of some columns of a file, which the jobs of its row groups share.
struct ParquetScan {
    file: ParquetFile,
    /// The top-level columns that are read, sorted.
    columns: Vec<usize>,
    /// The leaf columns under those. Parquet stores one column chunk for each leaf of each row group.
    leaves: Vec<usize>,
    pool: OutputPool,
}

impl ParquetScan {
    fn input(&self) -> &InputFile {
        &self.file.files[self.file.at]
    }

    /// The source of the bytes of one row group. For a remote file, this starts to fetch them.
    fn source_for(&self, group: usize) -> Result<ByteSource> {
        let group = self.file.footer.metadata().row_group(group);
        let ranges = self.leaves.iter().map(|leaf| group.column(*leaf).byte_range());
        ByteSource::of(self.input(), ranges.map(|(start, length)| start..start + length))
    }

    fn is_small(&self, group: usize, batch_rows: usize) -> bool {
        let group = self.file.footer.metadata().row_group(group);
        let bytes: i64 = self.leaves.iter().map(|leaf| group.column(*leaf).uncompressed_size()).sum();
        group.num_rows() as usize <= MAX_BATCHES_AT_ONCE * batch_rows && bytes <= MAX_BYTES_AT_ONCE
    }

    fn batches(
        self: &Arc<Self>,
        group: usize,
        source: ByteSource,
        batch_rows: usize,
    ) -> Result<PendingBatches> {
        let scan = self.clone();
        let rows = self.file.footer.metadata().row_group(group).num_rows() as usize;
        if self.is_small(group, batch_rows) {
            if rows == 0 {
                return Ok(Box::new(std::iter::empty()));
            }
            let decode: Job<_> = Box::new(move || scan.checked(|| scan.decode_whole(group, source, rows)));
            return Ok(Box::new(std::iter::once(Ok(PendingBatch { rows, decode }))));
        }
        let mut reader = self.checked(|| self.reader(group, source, &self.columns, batch_rows))?;
        let mut rows_left = rows;
        let mut next_batch = move || reader.next().transpose()?.ok_or_else(too_few_rows);
        Ok(Box::new(std::iter::from_fn(move || {
            if rows_left == 0 {
                return None;
            }
            let batch = scan.checked(&mut next_batch);
            rows_left = match &batch {
                Ok(batch) => rows_left.saturating_sub(batch.num_rows()),
                Err(_) => 0,
            };
            Some(batch.map(PendingBatch::decoded))
        })))
    }

    /// Runs `decode`, and then makes sure that the file has not changed.
    fn checked<T>(&self, decode: impl FnOnce() -> ParquetResult<T>) -> Result<T> {
        let outcome = decoding(&self.input().name, decode);
        // A file that has changed would look damaged, so the change is the error to report.
        self.input().check().and(outcome)
    }

    fn reader(
        &self,
        group: usize,
        source: ByteSource,
        columns: &[usize],
        rows: usize,
    ) -> ParquetResult<ParquetRecordBatchReader> {
        let mask = ProjectionMask::roots(self.file.footer.parquet_schema(), columns.iter().copied());
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source, self.file.footer.clone());
        builder.with_projection(mask).with_row_groups(vec![group]).with_batch_size(rows).build()
    }

    /// Decodes a row group as one batch. Tensor columns are copied from their pages where that is possible,
    /// and arrow's reader decodes the other columns.
    fn decode_whole(&self, group: usize, source: ByteSource, rows: usize) -> ParquetResult<RecordBatch> {
        let tensors = self.columns.iter().map(|column| self.tensor(group, &source, *column));
        let tensors: Vec<_> = tensors.collect::<ParquetResult<_>>()?;
        let remaining = self.columns.iter().zip(&tensors).filter(|(_, tensor)| tensor.is_none());
        let remaining: Vec<usize> = remaining.map(|(column, _)| *column).collect();
        let decoded = self.reader(group, source, &remaining, rows)?.next().transpose()?;
        let decoded = decoded.ok_or_else(too_few_rows)?;
        let mut decoded_columns = decoded.columns().iter().cloned();
        let mut arrays = Vec::new();
        for tensor in tensors {
            match tensor {
                Some(tensor) => arrays.push(tensor),
                None => arrays.extend(decoded_columns.next()),
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
        let schema = Arc::new(self.file.schema().project(&self.columns)?);
        Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
    }

    /// Copies a column straight from its pages. `None` unless it is a tensor column of a file that colfeed
    /// exported, and [`read_tensor`] can read its encoding.
    fn tensor(&self, group: usize, source: &ByteSource, column: usize) -> ParquetResult<Option<ArrayRef>> {
        let (metadata, descriptor) = (self.file.footer.metadata(), self.file.footer.parquet_schema());
        let mut key_values = metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let tensor = TensorType::of(self.file.schema().field(column).data_type());
        let Some(tensor) = tensor.filter(|_| key_values.any(|entry| entry.key == VERSION_KEY)) else {
            return Ok(None);
        };
        let leaf = self.leaves.iter().find(|leaf| descriptor.get_column_root_idx(**leaf) == column);
        let group = metadata.row_group(group);
        let chunk = group.column(*leaf.expect("a list has a leaf"));
        read_tensor(source, chunk, group.num_rows() as usize, &tensor, &self.pool)
    }
}
