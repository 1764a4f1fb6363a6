//! Parquet files, with each row group decoded by one worker.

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

use super::columnar::{BatchJobs, decoding};
use super::files::{FileContent, InputFile};
use super::tensor_pages::read_tensor;
use crate::error::Result;
use crate::exec::Job;
use crate::formats::export::VERSION_KEY;
use crate::store::{Object, RangeRequest};

/// A row group that is larger than this, in batches or in bytes, is streamed by one thread.
const MAX_BATCHES_AT_ONCE: usize = 8;
const MAX_BYTES_AT_ONCE: i64 = 64 << 20;
/// Column chunks that are closer than this come in one request.
const GAP_BYTES: u64 = 1 << 20;
const GROUPS_AHEAD: usize = 4;

/// Where the decoder gets its bytes.
#[derive(Clone)]
pub(super) enum ByteSource {
    Local(Arc<File>),
    /// With the ranges that have been asked for already.
    Remote(Object, Vec<Arc<RangeRequest>>),
}

impl ByteSource {
    fn of(file: &InputFile, wanted: impl Iterator<Item = Range<u64>>) -> Result<Self> {
        let object = match &file.content {
            FileContent::Local(local) => return Ok(Self::Local(Arc::new(local.open(&file.name)?))),
            FileContent::Remote(object) => object,
        };
        let mut joined: Vec<Range<u64>> = Vec::new();
        for range in wanted.filter(|range| range.end <= file.bytes()) {
            match joined.last_mut() {
                Some(last) if (last.end..last.end + GAP_BYTES).contains(&range.start) => last.end = range.end,
                _ => joined.push(range),
            }
        }
        Ok(Self::Remote(object.clone(), joined.into_iter().map(|range| object.fetch(range)).collect()))
    }
}

/// The bytes from `range.start` on, which reach at least to its end.
fn fetched(object: &Object, begun: &[Arc<RangeRequest>], range: Range<u64>) -> ParquetResult<Bytes> {
    if range.end > object.version.bytes {
        return Err(ParquetError::EOF("the file is shorter than its footer says".to_owned()));
    }
    let holds = |fetch: &&Arc<RangeRequest>| fetch.range.start <= range.start && range.end <= fetch.range.end;
    let fetch = begun.iter().find(holds).cloned().unwrap_or_else(|| object.fetch(range.clone()));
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
            Self::Remote(object, begun) => Box::new(fetched(object, begun, start..start + 1)?.reader()),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        match self {
            Self::Local(file) => file.get_bytes(start, length),
            Self::Remote(object, begun) => {
                Ok(fetched(object, begun, start..start + length as u64)?.slice(..length))
            }
        }
    }
}

/// A file whose footer has been read.
#[derive(Clone)]
pub(super) struct ParquetFile {
    files: Arc<[InputFile]>,
    at: usize,
    footer: ArrowReaderMetadata,
}

impl ParquetFile {
    pub fn open(files: &Arc<[InputFile]>, at: usize) -> Result<Self> {
        let file = &files[at];
        // One request holds most footers whole.
        let tail = file.bytes().saturating_sub(64 << 10)..file.bytes();
        let chunks = ByteSource::of(file, [tail].into_iter())?;
        let footer = decoding(&file.name, || {
            let footer = ArrowReaderMetadata::load(&chunks, Default::default())?;
            check_footer(footer.metadata()).map(|()| footer)
        })?;
        Ok(Self { files: files.clone(), at, footer })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.footer.schema()
    }

    /// The rows and the bytes of each row group.
    pub fn groups(&self) -> impl Iterator<Item = (u64, u64)> {
        let groups = self.footer.metadata().row_groups().iter();
        groups.map(|group| (group.num_rows() as u64, group.compressed_size() as u64))
    }

    /// `columns` is sorted. Streamed batches have `batch_rows` rows.
    pub fn read(
        self,
        columns: Vec<usize>,
        groups: Range<u64>,
        batch_rows: usize,
        pool: OutputPool,
    ) -> BatchJobs {
        let (descriptor, groups) = (self.footer.parquet_schema(), groups.start as usize..groups.end as usize);
        let is_read = |leaf: &usize| columns.binary_search(&descriptor.get_column_root_idx(*leaf)).is_ok();
        let leaves = (0..descriptor.num_columns()).filter(is_read).collect();
        let mut groups = groups.start..groups.end.min(self.footer.metadata().num_row_groups());
        let read = Arc::new(ParquetScan { file: self, columns, leaves, pool });
        let mut ahead = VecDeque::new();
        let next_group = move || {
            while let Some(group) = (ahead.len() < GROUPS_AHEAD).then(|| groups.next()).flatten() {
                ahead.push_back(read.chunks(group).map(|chunks| (group, chunks)));
                if !read.is_small(group, batch_rows) {
                    break;
                }
            }
            let rows = ahead.pop_front()?.and_then(|(group, chunks)| read.rows(group, chunks, batch_rows));
            Some(rows.unwrap_or_else(|error| Box::new([Err(error)].into_iter())))
        };
        Box::new(std::iter::from_fn(next_group).flatten())
    }
}

fn too_few_rows() -> ParquetError {
    ParquetError::EOF("a row group has fewer rows than the footer says".to_owned())
}

/// Buffers are sized by a row group's number of rows, so some column has to bear that number out.
fn check_footer(footer: &ParquetMetaData) -> ParquetResult<()> {
    let is_sound = |group: &RowGroupMetaData| {
        // Each row has one value of a plain column, and at least one of a list.
        let agrees = |chunk: &ColumnChunkMetaData| match chunk.column_descr().max_rep_level() {
            0 => chunk.num_values() == group.num_rows(),
            _ => chunk.num_values() >= group.num_rows(),
        };
        let has_place = |chunk: &ColumnChunkMetaData| {
            chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()) >= 0
                && chunk.compressed_size() >= 0
        };
        let has_rows_it_claims =
            group.num_rows() == 0 || group.num_rows() > 0 && group.columns().iter().any(agrees);
        has_rows_it_claims && group.columns().iter().all(has_place)
    };
    match footer.row_groups().iter().position(|group| !is_sound(group)) {
        Some(group) => Err(ParquetError::General(format!("the sizes of row group {group} do not add up"))),
        None => Ok(()),
    }
}

struct ParquetScan {
    file: ParquetFile,
    columns: Vec<usize>,
    leaves: Vec<usize>,
    pool: OutputPool,
}

impl ParquetScan {
    fn input(&self) -> &InputFile {
        &self.file.files[self.file.at]
    }

    fn chunks(&self, group: usize) -> Result<ByteSource> {
        let group = self.file.footer.metadata().row_group(group);
        let ranges = self.leaves.iter().map(|leaf| group.column(*leaf).byte_range());
        ByteSource::of(self.input(), ranges.map(|(start, length)| start..start + length))
    }

    fn is_small(&self, group: usize, batch_rows: usize) -> bool {
        let group = self.file.footer.metadata().row_group(group);
        let bytes: i64 = self.leaves.iter().map(|leaf| group.column(*leaf).uncompressed_size()).sum();
        group.num_rows() as usize <= MAX_BATCHES_AT_ONCE * batch_rows && bytes <= MAX_BYTES_AT_ONCE
    }

    fn rows(self: &Arc<Self>, group: usize, chunks: ByteSource, batch_rows: usize) -> Result<BatchJobs> {
        let (read, rows) = (self.clone(), self.file.footer.metadata().row_group(group).num_rows() as usize);
        if self.is_small(group, batch_rows) {
            let job: Job<_> = Box::new(move || read.checked(|| read.whole(group, chunks, rows)));
            return Ok(Box::new((rows > 0).then_some(Ok((rows, job))).into_iter()));
        }
        let mut reader = self.checked(|| self.reader(group, chunks, &self.columns, batch_rows))?;
        let mut rows_left = rows;
        let mut next_batch = move || reader.next().transpose()?.ok_or_else(too_few_rows);
        Ok(Box::new(std::iter::from_fn(move || {
            let batch = (rows_left > 0).then(|| read.checked(&mut next_batch))?;
            rows_left = batch.as_ref().map_or(0, |batch| rows_left.saturating_sub(batch.num_rows()));
            Some(batch.map(|batch| (batch.num_rows(), Box::new(|| Ok(batch)) as Job<_>)))
        })))
    }

    fn checked<T>(&self, decode: impl FnOnce() -> ParquetResult<T>) -> Result<T> {
        let outcome = decoding(&self.input().name, decode);
        // A file that has changed would look damaged.
        self.input().check().and(outcome)
    }

    fn reader(
        &self,
        group: usize,
        chunks: ByteSource,
        columns: &[usize],
        rows: usize,
    ) -> ParquetResult<ParquetRecordBatchReader> {
        let mask = ProjectionMask::roots(self.file.footer.parquet_schema(), columns.iter().copied());
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(chunks, self.file.footer.clone());
        builder.with_projection(mask).with_row_groups(vec![group]).with_batch_size(rows).build()
    }

    fn whole(&self, group: usize, chunks: ByteSource, rows: usize) -> ParquetResult<RecordBatch> {
        let tensors = self.columns.iter().map(|column| self.tensor(group, &chunks, *column));
        let tensors: Vec<_> = tensors.collect::<ParquetResult<_>>()?;
        let others = self.columns.iter().zip(&tensors).filter(|(_, tensor)| tensor.is_none());
        let others: Vec<usize> = others.map(|(column, _)| *column).collect();
        let others = self.reader(group, chunks, &others, rows)?.next().transpose()?;
        let others = others.ok_or_else(too_few_rows)?;
        let mut others = others.columns().iter().cloned();
        let arrays = tensors.into_iter().filter_map(|tensor| tensor.or_else(|| others.next())).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
        let schema = Arc::new(self.file.schema().project(&self.columns)?);
        Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
    }

    /// A tensor column of one of our own exports, if it can be copied straight from its pages.
    fn tensor(&self, group: usize, chunks: &ByteSource, column: usize) -> ParquetResult<Option<ArrayRef>> {
        let (metadata, descriptor) = (self.file.footer.metadata(), self.file.footer.parquet_schema());
        let mut facts = metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let tensor = TensorType::of(self.file.schema().field(column).data_type());
        let Some(tensor) = tensor.filter(|_| facts.any(|fact| fact.key == VERSION_KEY)) else {
            return Ok(None);
        };
        let leaf = self.leaves.iter().find(|leaf| descriptor.get_column_root_idx(**leaf) == column);
        let group = metadata.row_group(group);
        let chunk = group.column(*leaf.expect("a list has a leaf"));
        read_tensor(chunks, chunk, group.num_rows() as usize, &tensor, &self.pool)
    }
}
