//! The builder of a text column.

use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray};
use arrow_buffer::{NullBufferBuilder, OffsetBuffer};

use crate::cell::{has_no_wrapping, unquote};
use crate::columns::{ColumnBuilder, IndexedRows, TypeMismatch};
use crate::index::{CellIndex, RowSpan};
use crate::numbers::NumberParser;

/// A cell up to this long is copied as exactly this many bytes, which takes one instruction and no call of
/// `memcpy`. The text's margin makes it safe to read past the cell.
const SHORT_BYTES: usize = 16;
/// How many short cells are collected on the stack before they are appended.
const CELLS_PER_BATCH: usize = 32;

/// Builds a `StringArray`. A cell that is not UTF-8 is a mismatch.
pub(crate) struct TextColumn {
    column: usize,
    /// Whether `""` is the empty text. Otherwise it is missing, so that a file whose every cell
    /// is quoted reads like one with no quotes.
    keeps_empty: bool,
    bytes: Vec<u8>,
    /// Offsets of 32 bits are enough, because a chunk is far below 2 GiB.
    offsets: Vec<i32>,
    /// This lags behind `offsets`: valid cells are added only at the next null, and in `finish`.
    nulls: NullBufferBuilder,
}

impl TextColumn {
    pub fn new(column: usize, keeps_empty: bool, rows: usize) -> Self {
        let (bytes, mut offsets) = (Vec::with_capacity(8 * rows), Vec::with_capacity(rows + 1));
        offsets.push(0);
        Self { column, keeps_empty, bytes, offsets, nulls: NullBufferBuilder::new(rows) }
    }

    /// Appends one cell of any kind: padded, quoted, long or missing.
    fn append_cell(&mut self, written: &[u8], step: &IndexedRows) {
        let text = unquote(written);
        let empty = text.is_empty() && !(self.keeps_empty && written.contains(&b'"'));
        if empty || step.dialect.is_named_null(&text) {
            self.nulls.append_n_non_nulls(self.offsets.len() - 1 - self.nulls.len());
            self.nulls.append_null();
        } else {
            self.bytes.extend_from_slice(&text);
        }
        self.offsets.push(self.bytes.len() as i32);
    }

    /// Appends up to `CELLS_PER_BATCH` cells from the start of `rows`, for as long as they are short and
    /// have no quotes or padding. Returns how many it appended.
    fn append_plain(&mut self, index: &CellIndex, rows: &[RowSpan]) -> usize {
        let (mut bytes, mut ends) = ([0; SHORT_BYTES * CELLS_PER_BATCH], [0; CELLS_PER_BATCH]);
        let (text, before, mut length, mut taken) = (index.text(), self.bytes.len(), 0, 0);
        for (row, end) in rows.iter().zip(&mut ends) {
            let cell = index.span(row, self.column);
            let short: &[u8; SHORT_BYTES] = text[cell.start..].first_chunk().expect("the margin is longer");
            if !short.get(..cell.len()).is_some_and(has_no_wrapping) {
                break;
            }
            bytes[length..][..SHORT_BYTES].copy_from_slice(short);
            (length, taken) = (length + cell.len(), taken + 1);
            *end = (before + length) as i32;
        }
        self.bytes.extend_from_slice(&bytes[..length]);
        self.offsets.extend_from_slice(&ends[..taken]);
        taken
    }
}

impl ColumnBuilder for TextColumn {
    fn append(&mut self, step: &IndexedRows, _: &mut NumberParser) -> Result<(), TypeMismatch> {
        let (first, mut rows) = (self.bytes.len(), &step.index.rows[..]);
        while let Some((row, rest)) = rows.split_first() {
            let written = step.index.cell(row, self.column);
            let may_be_plain =
                step.dialect.nulls.is_none() && written.len() <= SHORT_BYTES && has_no_wrapping(written);
            let taken = if may_be_plain { self.append_plain(step.index, rows) } else { 0 };
            rows = match taken {
                0 => {
                    self.append_cell(written, step);
                    rest
                }
                _ => &rows[taken..],
            };
        }
        if self.bytes[first..].is_ascii() {
            return Ok(());
        }
        let is_invalid =
            |ends: &[i32]| str::from_utf8(&self.bytes[ends[0] as usize..ends[1] as usize]).is_err();
        let invalid = self.offsets[step.rows_before..].windows(2).position(is_invalid);
        invalid.map_or(Ok(()), |row| Err(TypeMismatch { row, column: self.column }))
    }

    fn finish(mut self: Box<Self>, rows: usize) -> ArrayRef {
        self.nulls.append_n_non_nulls(rows - self.nulls.len());
        assert_eq!(self.offsets.len(), rows + 1);
        // SAFETY: each offset is the length that `bytes` had, from 0 on, and `append` has checked that
        // each cell is UTF-8. After a cell that is not, the decoder fails and does not finish.
        Arc::new(unsafe {
            let offsets = OffsetBuffer::new_unchecked(self.offsets.into());
            StringArray::new_unchecked(offsets, self.bytes.into(), self.nulls.finish())
        })
    }
}
