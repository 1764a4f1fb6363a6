//! Puts a batch together from parsed rows, copying each row at most once.
//!
//! The consumer may write to a batch's numeric columns. So a batch is either *lent*, as a slice of memory
//! that nothing else will read, or *gathered*, by copying its rows into new memory.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, new_null_array};
use arrow::buffer::Buffer;
use arrow::compute::{cast, concat, interleave};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use colfeed_tensor::{
    OutputBuffer, OutputPool, RaggedType, TensorType, bytes_of, elements_of, prefetch, prefetch_lines,
};

use crate::error::Result;

/// How far ahead of its copying a gather asks for memory.
const PREFETCH_BYTES: usize = 2048;

/// Consecutive rows of a query's result: one Arrow batch of a running query, or one block of a cached table.
pub(super) struct RowChunk {
    /// The numbers of these rows in the whole result.
    pub rows: Range<u64>,
    pub batch: RecordBatch,
    /// For each column, the bytes of its elements if it is numeric and has no nulls, and otherwise `None`.
    bytes: Vec<Option<Buffer>>,
}

impl RowChunk {
    pub fn new(first_row: u64, batch: RecordBatch) -> Self {
        let is_dense = |column: &ArrayRef| column.null_count() + elements_of(column).null_count() == 0;
        let bytes = batch.columns().iter().map(|column| {
            TensorType::of_any_rank(column.data_type()).filter(|_| is_dense(column)).map(|_| bytes_of(column))
        });
        Self { rows: first_row..first_row + batch.num_rows() as u64, bytes: bytes.collect(), batch }
    }

    /// The bytes that each numeric column has for `row`, which counts from the start of the chunk.
    pub fn numbers_in_row(&self, row: usize) -> impl Iterator<Item = &[u8]> {
        let size = |bytes: &Buffer| bytes.len() / self.batch.num_rows();
        self.bytes.iter().flatten().map(move |bytes| &bytes[row * size(bytes)..][..size(bytes)])
    }

    /// The part of this chunk that lies within `rows`.
    ///
    /// The consumer may be writing to rows that were lent. So a batch that copies from a chunk which also
    /// lends must not even hold a reference to any rows but its own.
    pub fn part(&self, rows: &Range<u64>) -> Self {
        let (start, end) = (rows.start.max(self.rows.start), rows.end.min(self.rows.end));
        Self::new(start, self.batch.slice((start - self.rows.start) as usize, (end - start) as usize))
    }

    /// Returns `rows` as a slice of this chunk, with no copy, if the consumer may safely write to it. The
    /// chunk must hold all of `rows`, and each numeric column must be in `pool`'s memory and share it with no
    /// other column. A ragged column is never lent, because its offsets have to start from 0.
    pub fn lend(&self, rows: Range<u64>, pool: &OutputPool) -> Option<RecordBatch> {
        let inside = self.rows.start <= rows.start && rows.end <= self.rows.end;
        let is_pooled = |bytes: &Buffer| pool.owns(bytes);
        let has_ragged =
            self.batch.columns().iter().any(|column| RaggedType::of(column.data_type()).is_some());
        if !inside || has_ragged || !self.bytes.iter().flatten().all(is_pooled) || self.shares_numbers() {
            return None;
        }
        Some(self.batch.slice((rows.start - self.rows.start) as usize, (rows.end - rows.start) as usize))
    }

    /// Whether a numeric column's memory is also part of another column, as in `SELECT x, struct(x)`.
    fn shares_numbers(&self) -> bool {
        let mut numeric: Vec<_> = self.bytes.iter().flatten().map(addresses).collect();
        numeric.sort_unstable_by_key(|span| span.start);
        let mut others = self.batch.columns().iter().zip(&self.bytes).filter(|(_, bytes)| bytes.is_none());
        numeric.windows(2).any(|pair| pair[0].end > pair[1].start)
            || others.any(|(column, _)| overlaps(&column.to_data(), &numeric))
    }
}

fn addresses(buffer: &Buffer) -> Range<usize> {
    buffer.as_ptr().addr()..buffer.as_ptr().addr() + buffer.len()
}

/// Whether any buffer of `data`, at any depth, reaches into one of `spans`, which are sorted and disjoint.
fn overlaps(data: &ArrayData, spans: &[Range<usize>]) -> bool {
    let reaches_in = |own: Range<usize>| {
        let next = spans.partition_point(|span| span.end <= own.start);
        spans.get(next).is_some_and(|span| span.start < own.end)
    };
    data.buffers().iter().map(addresses).any(reaches_in)
        || data.child_data().iter().any(|child| overlaps(child, spans))
}

/// Copies `rows` out of `chunks`, which are consecutive and hold them all.
pub(super) fn gather_consecutive(
    chunks: &[Arc<RowChunk>],
    rows: &[u64],
    pool: &OutputPool,
) -> Result<RecordBatch> {
    let locate = |row: &u64| {
        let chunk = &*chunks[chunks.partition_point(|chunk| chunk.rows.end <= *row)];
        (chunk, (row - chunk.rows.start) as usize)
    };
    gather(&rows.iter().map(locate).collect::<Vec<_>>(), pool)
}

/// Copies all the rows of `chunks` into a new batch.
pub(super) fn concatenate(chunks: &[Arc<RowChunk>], pool: &OutputPool) -> Result<RecordBatch> {
    let schema = chunks[0].batch.schema();
    let column = |(index, field): (usize, &FieldRef)| -> Result<ArrayRef> {
        let numbers: Option<Vec<&Buffer>> = chunks.iter().map(|chunk| chunk.bytes[index].as_ref()).collect();
        if let Some((tensor, parts)) = TensorType::of_any_rank(field.data_type()).zip(numbers) {
            let mut block = pool.buffer::<u8>(parts.iter().map(|part| part.len()).sum())?;
            let mut rest = &mut block[..];
            for part in parts {
                rest.split_off_mut(..part.len()).expect("there is room for all").copy_from_slice(part);
            }
            return Ok(cast(&as_tensor(&tensor, block), field.data_type())?);
        }
        match chunks {
            _ if field.data_type().is_null() => {
                Ok(new_null_array(&DataType::Null, chunks.iter().map(|chunk| chunk.batch.num_rows()).sum()))
            }
            // `concat` would return the chunk's own memory, which another column may share.
            [only] => gather_others(
                index,
                &(0..only.batch.num_rows()).map(|row| (&**only, row)).collect::<Vec<_>>(),
            ),
            _ => Ok(concat(&chunks.iter().map(|chunk| &**chunk.batch.column(index)).collect::<Vec<_>>())?),
        }
    };
    let columns = schema.fields().iter().enumerate().map(column).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(schema, columns)?)
}

fn as_tensor(tensor: &TensorType, block: OutputBuffer<u8>) -> ArrayRef {
    let bytes = block.len();
    tensor.array_of_bytes(block.freeze(bytes).into_inner())
}

/// Copies the rows that `picks` names into a new batch. Each pick is a chunk and the index of a row within
/// it. There must be at least one.
pub(super) fn gather(picks: &[(&RowChunk, usize)], pool: &OutputPool) -> Result<RecordBatch> {
    gather_where(picks, |_| true, pool)
}

/// Like [`gather`], with an empty column in place of each that is not `wanted`.
pub(super) fn gather_where(
    picks: &[(&RowChunk, usize)],
    wanted: impl Fn(usize) -> bool,
    pool: &OutputPool,
) -> Result<RecordBatch> {
    let schema = picks[0].0.batch.schema();
    let column = |(index, field): (usize, &FieldRef)| match TensorType::of_any_rank(field.data_type()) {
        _ if !wanted(index) || field.data_type().is_null() => {
            Ok(new_null_array(&DataType::Null, picks.len()))
        }
        Some(tensor) if picks.iter().all(|(chunk, _)| chunk.bytes[index].is_some()) => {
            Ok(cast(&gather_numbers(&tensor, index, picks, pool)?, field.data_type())?)
        }
        _ => gather_others(index, picks),
    };
    with_columns(schema.clone(), schema.fields().iter().enumerate().map(column).collect::<Result<_>>()?)
}

/// A batch of `schema`, except that any of `columns` may be an empty one, of the null type.
pub(super) fn with_columns(mut schema: SchemaRef, columns: Vec<ArrayRef>) -> Result<RecordBatch> {
    let pairs = || schema.fields().iter().zip(&columns);
    if pairs().any(|(field, column)| field.data_type() != column.data_type()) {
        let fields =
            pairs().map(|(field, column)| Field::new(field.name(), column.data_type().clone(), true));
        schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
    }
    Ok(RecordBatch::try_new(schema, columns)?)
}

/// Gathers a column that is not numeric, or that has nulls, with Arrow's `interleave`.
fn gather_others(column: usize, picks: &[(&RowChunk, usize)]) -> Result<ArrayRef> {
    let (mut arrays, mut array_of_chunk) = (Vec::<&dyn Array>::new(), HashMap::new());
    let mut array_index = |chunk: &'_ RowChunk, array| {
        *array_of_chunk.entry(chunk.rows.start).or_insert_with(|| {
            arrays.push(array);
            arrays.len() - 1
        })
    };
    let indices: Vec<_> =
        picks.iter().map(|(chunk, row)| (array_index(chunk, chunk.batch.column(column)), *row)).collect();
    Ok(interleave(&arrays, &indices)?)
}

/// Gathers a numeric column into `pool`'s memory, a whole row at a time. Arrow's own kernels would build an
/// index for every element of a list.
fn gather_numbers<'p>(
    tensor: &TensorType,
    column: usize,
    picks: &[(&'p RowChunk, usize)],
    pool: &OutputPool,
) -> Result<ArrayRef> {
    let size = tensor.row_bytes();
    let mut block = pool.buffer::<u8>(picks.len() * size)?;
    let of_pick = |(chunk, row): &(&'p RowChunk, usize)| {
        &chunk.bytes[column].as_deref().expect("a numeric column")[row * size..][..size]
    };
    let sources: Vec<&[u8]> = picks.iter().map(of_pick).collect();
    let mut copy = |size: usize| {
        // Rows from all over the memory each miss the CPU's cache, so those ahead are fetched meanwhile.
        let ahead = (PREFETCH_BYTES / size.max(64)).max(1);
        for (index, (out, source)) in block.chunks_exact_mut(size).zip(&sources).enumerate() {
            match sources.get(index + ahead) {
                Some(later) if size < PREFETCH_BYTES => prefetch_lines(&later[..size]),
                Some(later) => prefetch(later),
                None => {}
            }
            out.copy_from_slice(&source[..size]);
        }
    };
    // With a constant size, the copy is one instruction and not a call.
    match size {
        4 => copy(4),
        8 => copy(8),
        _ => copy(size),
    }
    Ok(as_tensor(tensor, block))
}
