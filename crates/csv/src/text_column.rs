//! The builder of a text column.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray};
use arrow_buffer::{BooleanBuffer, MutableBuffer, NullBuffer, OffsetBuffer, bit_util};

use crate::Dialect;
use crate::columns::{ColumnBuilder, TypeMismatch};
use crate::grid::{CellGrid, bare_text};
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
    /// The cells, and after the last offset some room for more.
    bytes: Vec<u8>,
    /// Offsets of 32 bits are enough, because a chunk is far below 2 GiB.
    offsets: Vec<i32>,
    /// The rows that have the empty text. Every other row with no bytes is null.
    empty_texts: Vec<usize>,
    /// Room in which to unescape one cell.
    scratch: Vec<u8>,
}

impl TextColumn {
    pub fn new(column: usize, keeps_empty: bool, rows: usize) -> Self {
        // This is enough for short codes, with the room that a step asks for.
        let bytes = Vec::with_capacity(8 * rows + SHORT_BYTES * rows.min(256));
        let mut offsets = Vec::with_capacity(rows + 1);
        offsets.push(0);
        Self { column, keeps_empty, bytes, offsets, empty_texts: Vec::new(), scratch: Vec::new() }
    }

    /// The bytes of the cells before `row`.
    fn length_before(&self, row: usize) -> usize {
        self.offsets[row] as usize
    }

    /// Makes `bytes` at least `length` long.
    fn make_room(&mut self, length: usize) {
        if self.bytes.len() < length {
            self.bytes.resize(length, 0);
        }
    }

    /// Copies the cells of `grid`. `simple_text` gives the range of a cell's text, or `None` if the slow path
    /// must read the cell.
    #[inline(always)]
    fn copy_cells(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        simple_text: impl Fn((u32, u32)) -> Option<Range<usize>>,
    ) {
        let mut row = 0;
        while row < grid.rows {
            let length = self.length_before(grid.rows_before + row);
            self.make_room(length + (grid.rows - row) * SHORT_BYTES);
            let texts = grid.column_from(row, self.column).map(&simple_text);
            let ends = &mut self.offsets[grid.rows_before + row + 1..];
            row += copy_short_cells(grid.text, texts, &mut self.bytes, length, ends);
            if row < grid.rows {
                self.copy_any_cell(grid.cell(row, self.column), dialect, grid.rows_before + row);
                row += 1;
            }
        }
    }

    fn copy_any_cell(&mut self, written: &[u8], dialect: &Dialect, row: usize) {
        let mut length = self.length_before(row);
        // The text is never longer than the cell.
        self.make_room(length + written.len());
        if let Some(text) = dialect.text(written, &mut self.scratch) {
            self.bytes[length..][..text.len()].copy_from_slice(text);
            length += text.len();
            if text.is_empty() && self.keeps_empty && !written.trim_ascii().is_empty() {
                self.empty_texts.push(row);
            }
        }
        self.offsets[row + 1] = length as i32;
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

/// Appends `texts`, which are ranges of `source`, to the first `length` of `bytes`, and writes where each ends.
/// It stops at one that is long or `None`, and returns how many it has copied. With no call in it, the loop
/// keeps its values in registers.
#[inline(never)]
fn copy_short_cells(
    source: &[u8],
    texts: impl Iterator<Item = Option<Range<usize>>>,
    bytes: &mut [u8],
    mut length: usize,
    ends: &mut [i32],
) -> usize {
    let mut copied = 0;
    for text in texts {
        let Some(text) = text.filter(|text| text.end - text.start <= SHORT_BYTES) else {
            break;
        };
        bytes[length..][..SHORT_BYTES].copy_from_slice(&source[text.start..text.start + SHORT_BYTES]);
        length += text.end - text.start;
        ends[copied] = length as i32;
        copied += 1;
    }
    copied
}

impl ColumnBuilder for TextColumn {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        _: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        let rows = grid.rows_before + grid.rows;
        self.offsets.resize(rows + 1, 0);
        let is_simple = dialect.nulls.is_none() && !(self.keeps_empty && grid.has_quotes);
        if is_simple && grid.is_all_bare() {
            self.copy_cells(grid, dialect, |bounds| Some(bare_text(bounds)));
        } else {
            self.copy_cells(grid, dialect, |bounds| grid.simple_text(bounds).filter(|_| is_simple));
        }
        if self.bytes[self.length_before(grid.rows_before)..self.length_before(rows)].is_ascii() {
            return Ok(());
        }
        let is_invalid =
            |ends: &[i32]| str::from_utf8(&self.bytes[ends[0] as usize..ends[1] as usize]).is_err();
        let invalid = self.offsets[grid.rows_before..].windows(2).position(is_invalid);
        invalid.map_or(Ok(()), |row| Err(TypeMismatch { row, column: self.column }))
    }

    fn finish(mut self: Box<Self>, rows: usize) -> ArrayRef {
        assert_eq!(self.offsets.len(), rows + 1);
        let nulls = self.nulls(rows);
        self.bytes.truncate(self.length_before(rows));
        // SAFETY: the offsets rise from 0 to the length of `bytes`, and `append` has checked that
        // each cell is UTF-8. After a cell that is not, the decoder fails and does not finish.
        Arc::new(unsafe {
            let offsets = OffsetBuffer::new_unchecked(self.offsets.into());
            StringArray::new_unchecked(offsets, self.bytes.into(), nulls)
        })
    }
}
