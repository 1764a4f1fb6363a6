//! Copies the rows of a sort out of its input, in another order.
//!
//! Each value that is fetched from a large table misses the CPU's caches, and that is most of what a sort
//! costs. So the plain numbers of a row are first laid side by side, where one miss fetches them all.

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{FieldRef, SchemaRef};
use colfeed_tensor::{OutputPool, RowPicker, bytes_of, prefetch_lines};
use rayon::prelude::*;

use crate::error::Result;
use crate::exec::{BatchStarts, batch_of};

/// How many rows ahead of its copying a job asks for memory.
const PREFETCH_ROWS: usize = 24;

/// Where the values of one column are.
enum Column {
    /// At this position among each row's words.
    Word(usize),
    Apart(RowPicker),
}

pub(super) struct UnsortedRows {
    schema: SchemaRef,
    starts: BatchStarts,
    columns: Vec<Column>,
    /// Row after row, the values of the columns that have 8 bytes and no nulls.
    words: ScalarBuffer<u64>,
    words_per_row: usize,
    pool: OutputPool,
}

impl UnsortedRows {
    /// Call it on a worker. There must be at least one batch. `pool` is for its own use, and for the rows
    /// that it gives.
    pub fn new(batches: &[RecordBatch], pool: OutputPool) -> Result<Self> {
        let schema = batches[0].schema();
        let starts = BatchStarts::new(batches.iter().map(|batch| batch.num_rows() as u64));
        let is_word = |at: &usize| {
            schema.field(*at).data_type().primitive_width() == Some(8)
                && batches.iter().all(|batch| batch.column(*at).null_count() == 0)
        };
        let word_columns: Vec<usize> = (0..schema.fields().len()).filter(is_word).collect();
        let words_per_row = word_columns.len();
        let mut words = pool.buffer::<u64>(starts.rows() as usize * words_per_row)?;
        let mut rest = &mut words[..];
        let places: Vec<_> = batches
            .iter()
            .filter_map(|batch| rest.split_off_mut(..batch.num_rows() * words_per_row))
            .collect();
        places.into_par_iter().zip(batches).for_each(|(place, batch)| {
            for (word, at) in word_columns.iter().enumerate() {
                let values = bytes_of(batch.column(*at));
                place
                    .chunks_exact_mut(words_per_row)
                    .zip(values.typed_data())
                    .for_each(|(row, value)| row[word] = *value);
            }
        });
        let column = |at: usize| match word_columns.binary_search(&at) {
            Ok(word) => Column::Word(word),
            Err(_) => {
                Column::Apart(RowPicker::new(batches.iter().map(|batch| batch.column(at).clone()).collect()))
            }
        };
        let columns = (0..schema.fields().len()).into_par_iter().map(column).collect();
        let words = words.freeze(starts.rows() as usize * words_per_row);
        Ok(Self { schema, starts, columns, words, words_per_row, pool })
    }

    /// `rows` count over all the batches.
    pub fn copy(&self, rows: &[u32]) -> Result<RecordBatch> {
        let (width, bytes) = (self.words_per_row, self.words.inner());
        let mut by_word: Vec<_> =
            (0..width).map(|_| self.pool.buffer::<u64>(rows.len())).collect::<Result<_, _>>()?;
        let mut outs: Vec<&mut [u64]> = by_word.iter_mut().map(|buffer| &mut buffer[..]).collect();
        for (at, row) in rows.iter().enumerate() {
            if let Some(later) = rows.get(at + PREFETCH_ROWS) {
                prefetch_lines(&bytes[*later as usize * width * 8..][..width * 8]);
            }
            outs.iter_mut().zip(&self.words[*row as usize * width..]).for_each(|(out, word)| out[at] = *word);
        }
        let by_word: Vec<_> =
            by_word.into_iter().map(|buffer| buffer.freeze(rows.len()).into_inner()).collect();

        let mut picks = Vec::new();
        if width < self.columns.len() {
            picks.extend(rows.iter().map(|row| self.starts.locate((*row).into())));
        }
        let column = |(column, field): (&Column, &FieldRef)| -> Result<ArrayRef> {
            Ok(match column {
                Column::Word(word) => {
                    let values = ArrayData::builder(field.data_type().clone())
                        .len(rows.len())
                        .add_buffer(by_word[*word].clone());
                    make_array(values.build()?)
                }
                Column::Apart(picker) => picker.pick(&picks, &self.pool)?,
            })
        };
        batch_of(
            &self.schema,
            self.columns.iter().zip(self.schema.fields()).map(column).collect::<Result<_>>()?,
            rows.len(),
        )
    }
}
