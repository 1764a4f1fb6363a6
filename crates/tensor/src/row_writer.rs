//! Fills a row-major buffer part by part, from left to right.

use crate::error::Result;
use crate::transpose::transpose;
use crate::{Element, InstructionSet, OutputBuffer, OutputPool};

/// How many columns are collected before they are written out together. For float32, that is one cache line of
/// each row.
const COLUMNS_PER_GROUP: usize = 16;
/// The elements that are left free between collected columns. Columns that lie a power of two apart would compete
/// for the same few lines of the CPU's cache.
const COLUMN_PADDING: usize = 16;

// Each thread reuses its own scratch memory, which is then still in its cache.
thread_local!(static SCRATCH: OutputPool = OutputPool::default());

pub struct RowWriter<T> {
    rows: usize,
    width: usize,
    block: OutputBuffer<T>,
    /// How many elements of each row have been handed out.
    taken: usize,
    /// The last `collected` of those are still in `columns`, which is made when it is first needed.
    collected: usize,
    columns: Option<OutputBuffer<T>>,
}

impl<T: Element> RowWriter<T> {
    pub fn new(rows: usize, width: usize, pool: &OutputPool) -> Result<Self> {
        Ok(Self { rows, width, block: pool.buffer(rows * width)?, taken: 0, collected: 0, columns: None })
    }

    /// How many elements of each row have been added.
    pub fn position(&self) -> usize {
        self.taken
    }

    /// Adds the next `own_width` elements of each row. `fill` has to write them all, row after row.
    pub fn add<R>(&mut self, own_width: usize, fill: impl FnOnce(&mut [T]) -> Result<R>) -> Result<R> {
        if own_width != 1 || self.collected == COLUMNS_PER_GROUP {
            self.write_collected();
        }
        let (start, stride) = (self.taken, self.rows + COLUMN_PADDING);
        self.taken += own_width;
        if own_width == self.width {
            return fill(&mut self.block);
        }
        if own_width == 1 {
            let columns = match &mut self.columns {
                Some(columns) => columns,
                None => self
                    .columns
                    .insert(SCRATCH.with(|pool| pool.buffer(stride * COLUMNS_PER_GROUP.min(self.width)))?),
            };
            self.collected += 1;
            return fill(&mut columns[(self.collected - 1) * stride..][..self.rows]);
        }
        let mut part = SCRATCH.with(|pool| pool.buffer(self.rows * own_width))?;
        let result = fill(&mut part)?;
        for (out, row) in self.block.chunks_exact_mut(self.width).zip(part.chunks_exact(own_width.max(1))) {
            out[start..start + own_width].copy_from_slice(row);
        }
        Ok(result)
    }

    fn write_collected(&mut self) {
        let collected = std::mem::take(&mut self.collected);
        if let Some(columns) = self.columns.as_ref().filter(|_| collected > 0 && self.rows > 0) {
            let columns = columns.chunks(self.rows + COLUMN_PADDING).take(collected);
            let columns: Vec<&[T]> = columns.map(|column| &column[..self.rows]).collect();
            transpose(
                &columns,
                &mut self.block[self.taken - collected..],
                self.width,
                InstructionSet::best(),
            );
        }
    }

    /// All the elements of each row must have been added.
    pub fn finish(mut self) -> OutputBuffer<T> {
        assert_eq!(self.taken, self.width, "a buffer from a pool may hold anything where it is not written");
        self.write_collected();
        self.block
    }
}
