//! The builder of a text column.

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

impl ColumnBuilder for TextColumn {
    fn append(
        &mut self,
        grid: &CellGrid,
        dialect: &Dialect,
        _: &mut NumberParser,
    ) -> Result<(), TypeMismatch> {
        let first = self.bytes.len();
        let written: usize =
            grid.column(self.column).map(|(before, after)| (after - before - 1) as usize).sum();
        self.bytes.resize(first + written + SHORT_BYTES, 0);
        let bytes = &mut self.bytes[..];
        let is_simple = dialect.nulls.is_none() && !(self.keeps_empty && grid.has_quotes);
        let mut length = first;
        self.offsets.extend(grid.column(self.column).enumerate().map(|(row, bounds)| {
            match grid.simple_text(bounds) {
                Some(text) if is_simple && text.len() <= SHORT_BYTES => {
                    bytes[length..][..SHORT_BYTES].copy_from_slice(&grid.text[text.start..][..SHORT_BYTES]);
                    length += text.len();
                }
                _ => {
                    let written = grid.cell(row, self.column);
                    let text = unquote(written);
                    if !dialect.is_named_null(&text) {
                        bytes[length..][..text.len()].copy_from_slice(&text);
                        length += text.len();
                        if text.is_empty() && self.keeps_empty && written.contains(&b'"') {
                            self.empty_texts.push(grid.rows_before + row);
                        }
                    }
                }
            }
            length as i32
        }));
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
