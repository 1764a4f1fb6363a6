//! The builder of a text column.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray};
use arrow_buffer::{BooleanBuffer, MutableBuffer, NullBuffer, OffsetBuffer, bit_util};

use crate::Dialect;
use crate::cell::unquote;
use crate::columns::{ColumnBuilder, TypeMismatch};
use crate::grid::CellGrid;
use crate::numbers::NumberParser;

/// A cell up to this long is copied as exactly this many bytes, which takes two instructions and no call of
/// `memcpy`. The text's margin makes it safe to read past the cell.
const SHORT_BYTES: usize = 32;

/// Builds a `StringArray`. A cell that is not UTF-8 is a mismatch.
pub(crate) struct TextColumn {
    column: usize,
    /// Whether `""` is the empty text. Otherwise it is missing, so that a file whose every cell
    /// is quoted reads like one with no quotes.
    keeps_empty: bool,
    bytes: Vec<u8>,
    /// Offsets of 32 bits are enough, because a chunk is far below 2 GiB.
    offsets: Vec<i32>,
    /// The rows that have the empty text. Every other row with no bytes is null.
    empty_texts: Vec<usize>,
}

impl TextColumn {
    pub fn new(column: usize, keeps_empty: bool, rows: usize) -> Self {
        let (bytes, mut offsets) = (Vec::with_capacity(8 * rows), Vec::with_capacity(rows + 1));
        offsets.push(0);
        Self { column, keeps_empty, bytes, offsets, empty_texts: Vec::new() }
    }

    /// Writes the step's cells to `bytes` from `length` on, and their ends to `offsets`. Returns the last end.
    /// `texts` has the range of each cell's text, or `None` where the slow path must read the cell.
    #[inline(always)]
    fn copy_cells(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        mut length: usize,
        texts: impl Iterator<Item = Option<Range<usize>>>,
    ) -> usize {
        let (source, bytes) = (grid.text, &mut self.bytes[..]);
        for (row, (end, text)) in self.offsets[grid.rows_before + 1..].iter_mut().zip(texts).enumerate() {
            match text {
                Some(text) if text.end - text.start <= SHORT_BYTES => {
                    let copied = &source[text.start..text.start + SHORT_BYTES];
                    bytes[length..length + SHORT_BYTES].copy_from_slice(copied);
                    length += text.end - text.start;
                }
                _ => {
                    let written = grid.cell(row, self.column);
                    let copied = copy_any_cell(written, dialect, &mut bytes[length..]);
                    length += copied.unwrap_or(0);
                    if copied == Some(0) && self.keeps_empty && written.contains(&b'"') {
                        self.empty_texts.push(grid.rows_before + row);
                    }
                }
            }
            *end = length as i32;
        }
        length
    }

    fn nulls(&self, rows: usize) -> Option<NullBuffer> {
        let (starts, ends) = (&self.offsets[..rows], &self.offsets[1..=rows]);
        let mut present = MutableBuffer::collect_bool(rows, |row| ends[row] > starts[row]);
        for row in &self.empty_texts {
            bit_util::set_bit(&mut present, *row);
        }
        Some(NullBuffer::new(BooleanBuffer::new(present.into(), 0, rows)))
            .filter(|nulls| nulls.null_count() > 0)
    }
}

/// Writes a cell's text to `out` and returns its length, unless the cell is a named null. It is not inlined, so
/// that the loop over the usual cells keeps its values in registers.
#[inline(never)]
fn copy_any_cell(written: &[u8], dialect: &Dialect, out: &mut [u8]) -> Option<usize> {
    let text = unquote(written);
    (!dialect.is_named_null(&text)).then(|| {
        out[..text.len()].copy_from_slice(&text);
        text.len()
    })
}

impl ColumnBuilder for TextColumn {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        _: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        let (first, column) = (self.bytes.len(), self.column);
        let written: usize = grid.bare_texts(column).map(|cell| cell.end - cell.start).sum();
        self.bytes.resize(first + written + SHORT_BYTES, 0);
        self.offsets.resize(grid.rows_before + 1 + grid.rows, 0);
        let is_simple = dialect.nulls.is_none() && !(self.keeps_empty && grid.has_quotes);
        let length = if is_simple && grid.is_all_bare(dialect.delimiter) {
            self.copy_cells(grid, dialect, first, grid.bare_texts(column).map(Some))
        } else {
            let texts = grid.column(column).map(|bounds| grid.simple_text(bounds).filter(|_| is_simple));
            self.copy_cells(grid, dialect, first, texts)
        };
        self.bytes.truncate(length);
        if self.bytes[first..].is_ascii() {
            return Ok(());
        }
        let is_invalid =
            |ends: &[i32]| str::from_utf8(&self.bytes[ends[0] as usize..ends[1] as usize]).is_err();
        let invalid = self.offsets[grid.rows_before..].windows(2).position(is_invalid);
        invalid.map_or(Ok(()), |row| Err(TypeMismatch { row, column: self.column }))
    }

    fn finish(self: Box<Self>, rows: usize) -> ArrayRef {
        assert_eq!(self.offsets.len(), rows + 1);
        let nulls = self.nulls(rows);
        // SAFETY: each offset is the length that `bytes` had, from 0 on, and `append` has checked that
        // each cell is UTF-8. After a cell that is not, the decoder fails and does not finish.
        Arc::new(unsafe {
            let offsets = OffsetBuffer::new_unchecked(self.offsets.into());
            StringArray::new_unchecked(offsets, self.bytes.into(), nulls)
        })
    }
}
