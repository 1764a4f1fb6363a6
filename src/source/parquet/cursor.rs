//! Reads some columns of a row group in order, with the parquet crate's reader, for jobs that come in any order.

use std::collections::BTreeMap;
use std::ops::Range;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::errors::Result;

use super::bytes::ByteSource;
use super::{Footer, damaged, too_few_rows};

/// A position in a row group, from which consecutive pieces are read. Rows are numbered from the group's first.
pub(super) struct Cursor {
    /// The file's top-level columns, sorted.
    pub columns: Vec<usize>,
    batch_rows: usize,
    /// It is made by the first job. `Err` stands for one that has failed, and so has lost its place.
    reader: Option<Result<ParquetRecordBatchReader, String>>,
    next_row: usize,
    /// The rows that have been decoded for jobs that have not come yet, by their first row.
    waiting: BTreeMap<usize, RecordBatch>,
}

impl Cursor {
    pub fn new(columns: Vec<usize>, first_row: usize, batch_rows: usize) -> Self {
        Self { columns, batch_rows, reader: None, next_row: first_row, waiting: BTreeMap::new() }
    }

    /// Returns `rows`, which no other call may ask for.
    pub fn take(
        &mut self,
        rows: &Range<usize>,
        footer: &Footer,
        group: usize,
        source: &ByteSource,
    ) -> Result<RecordBatch> {
        while self.next_row < rows.end {
            let mut reader = match self.reader.replace(Err("the decoder has failed".to_owned())) {
                Some(reader) => reader.map_err(|cause| damaged(&cause))?,
                None => self.open(footer, group, source)?,
            };
            let batch = reader.next().transpose()?.ok_or_else(too_few_rows)?;
            self.reader = Some(Ok(reader));
            let first_row = self.next_row;
            self.next_row += batch.num_rows();
            self.waiting.insert(first_row, batch);
        }
        self.cut_at(rows.start);
        self.cut_at(rows.end);
        let mut own: Vec<RecordBatch> =
            self.waiting.extract_if(rows.clone(), |_, _| true).map(|(_, batch)| batch).collect();
        Ok(if own.len() == 1 { own.remove(0) } else { concat_batches(own[0].schema_ref(), &own)? })
    }

    fn open(&self, footer: &Footer, group: usize, source: &ByteSource) -> Result<ParquetRecordBatchReader> {
        let leaves = self.columns.iter().flat_map(|column| footer.leaves(*column));
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(source.clone(), footer.metadata.clone())
                .with_projection(ProjectionMask::leaves(footer.metadata.parquet_schema(), leaves))
                .with_row_groups(vec![group])
                .with_batch_size(self.batch_rows);
        if self.next_row > 0 { builder.with_offset(self.next_row) } else { builder }.build()
    }

    /// Makes sure that no waiting batch has rows on both sides of the start of `row`.
    fn cut_at(&mut self, row: usize) {
        if let Some((first, batch)) = self.waiting.range_mut(..row).next_back()
            && first + batch.num_rows() > row
        {
            let before = row - first;
            let rest = batch.slice(before, batch.num_rows() - before);
            *batch = batch.slice(0, before);
            self.waiting.insert(row, rest);
        }
    }
}
