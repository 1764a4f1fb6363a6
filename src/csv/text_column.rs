//! The builder of a text column.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullBufferBuilder, StringArray};
use arrow::buffer::OffsetBuffer;

use super::cell::unquote;
use super::columns::{Builder, Step};
use super::numbers::Numbers;

/// A copy of a fixed size is one instruction and not a call. The text's margin allows for it.
const SHORT: usize = 16;

pub(super) struct TextColumn {
    column: usize,
    /// Whether `""` is the empty text. Otherwise it is missing, so that a file whose every cell
    /// is quoted reads like one with no quotes.
    keeps_empty: bool,
    bytes: Vec<u8>,
    /// A chunk is far below 2 GiB.
    offsets: Vec<i32>,
    nulls: NullBufferBuilder,
}

impl TextColumn {
    pub fn new(column: usize, keeps_empty: bool, rows: usize) -> Self {
        let (bytes, mut offsets) = (Vec::with_capacity(8 * rows + SHORT), Vec::with_capacity(rows + 1));
        offsets.push(0);
        Self { column, keeps_empty, bytes, offsets, nulls: NullBufferBuilder::new(rows) }
    }

    fn append_any(&mut self, written: &[u8], step: &Step) {
        let text = unquote(written);
        let empty = text.is_empty() && !(self.keeps_empty && written.contains(&b'"'));
        if empty || step.dialect.is_named_null(&text) {
            self.nulls.append_n_non_nulls(self.offsets.len() - 1 - self.nulls.len());
            self.nulls.append_null();
        } else {
            self.bytes.extend_from_slice(&text);
        }
    }
}

impl Builder for TextColumn {
    fn append(&mut self, step: &Step, _: &mut Numbers) -> Result<(), usize> {
        let (text, first, has_named_nulls) =
            (step.index.text(), self.bytes.len(), step.dialect.nulls.is_some());
        for row in &step.index.rows {
            let bounds = step.index.bounds(row);
            let (start, end) = (bounds[self.column] as usize + 1, bounds[self.column + 1] as usize);
            // Spaces, tabs and the quote all come no later than the quote in ASCII.
            let is_bare = (1..=SHORT).contains(&(end - start)) && text[start].min(text[end - 1]) > b'"';
            if is_bare && !has_named_nulls {
                self.bytes.extend_from_slice(&text[start..][..SHORT]);
                self.bytes.truncate(self.bytes.len() - SHORT + (end - start));
            } else {
                self.append_any(&text[start..end], step);
            }
            self.offsets.push(self.bytes.len() as i32);
        }
        if self.bytes[first..].is_ascii() {
            return Ok(());
        }
        let is_invalid =
            |ends: &[i32]| str::from_utf8(&self.bytes[ends[0] as usize..ends[1] as usize]).is_err();
        self.offsets[step.rows_before..].windows(2).position(is_invalid).map_or(Ok(()), Err)
    }

    fn finish(mut self: Box<Self>, rows: usize) -> ArrayRef {
        self.nulls.append_n_non_nulls(rows - self.nulls.len());
        Arc::new(StringArray::new(
            OffsetBuffer::new(self.offsets.into()),
            self.bytes.into(),
            self.nulls.finish(),
        ))
    }
}
