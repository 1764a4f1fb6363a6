//! Finds where every cell of a chunk begins and ends, a few rows at a time.

use super::blocks::{Blocks, ends_line};
use super::simd::{Kernels, Pass, Simd, set_bits};
use super::text::{MARGIN, Text};
use super::{Chunk, Delimiter, MOST_COLUMNS};

/// Keeps the offsets, and the text that they point to, in the first two levels of cache.
const CELLS_A_STEP: usize = 4096;

/// A row that is not empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// The index in `separators` of the one before the row's first cell.
    pub first: usize,
    pub cells: usize,
    pub line: u64,
    pub last_line: u64,
}

pub(super) struct Index<'a> {
    text: &'a Text,
    kernels: Kernels,
    blocks: Blocks,
    /// Offsets into the text. Only the first `found` mean anything.
    separators: Vec<u32>,
    found: usize,
    /// The row that has begun and not yet ended.
    open: Row,
    /// The rows of the current step.
    pub rows: Vec<Row>,
    /// Whether the chunk has shown a quote so far.
    pub has_quotes: bool,
}

impl<'a> Index<'a> {
    pub fn new(chunk: &'a Chunk, delimiter: Delimiter, kernels: Kernels) -> Self {
        Self {
            text: &chunk.text,
            kernels,
            blocks: Blocks::new(delimiter),
            separators: vec![MARGIN as u32 - 1],
            found: 1,
            open: Row { first: 0, cells: 0, line: chunk.first_line, last_line: chunk.first_line },
            rows: Vec::new(),
            has_quotes: false,
        }
    }

    /// Replaces `rows` with the next few. Returns false when there are no more.
    ///
    /// A row with more than `MOST_COLUMNS` cells is cut short just past that, and is the last.
    pub fn step(&mut self) -> bool {
        self.separators.copy_within(self.open.first..self.found, 0);
        self.found -= self.open.first;
        self.open.first = 0;
        self.rows.clear();
        while self.rows.is_empty() && self.blocks.next < self.text.end() {
            let room = self.found + CELLS_A_STEP + 72;
            if self.separators.len() < room {
                self.separators.resize(room, 0);
            }
            self.kernels.run(&mut *self);
            let cells = self.found - 1 - self.open.first;
            if cells > MOST_COLUMNS {
                self.rows.push(Row { cells, ..self.open });
                self.blocks.next = self.text.end();
            }
        }
        !self.rows.is_empty()
    }

    #[inline]
    pub fn text(&self) -> &'a [u8] {
        self.text.padded()
    }

    /// The offsets around the row's cells: one more than there are cells.
    #[inline]
    pub fn bounds(&self, row: &Row) -> &[u32] {
        &self.separators[row.first..=row.first + row.cells]
    }

    /// A cell as it is written, with any quotes and padding.
    #[inline(always)]
    pub fn cell(&self, row: &Row, column: usize) -> &'a [u8] {
        &self.text()[self.span(row, column)]
    }

    /// Where in the text that cell is.
    #[inline]
    pub fn span(&self, row: &Row, column: usize) -> std::ops::Range<usize> {
        let bounds = self.bounds(row);
        bounds[column] as usize + 1..bounds[column + 1] as usize
    }

    pub fn cells(&self, row: &Row) -> impl Iterator<Item = &'a [u8]> {
        (0..row.cells).map(move |column| self.cell(row, column))
    }

    /// The whole row as it is written.
    #[inline]
    pub fn line(&self, row: &Row) -> &'a [u8] {
        let bounds = self.bounds(row);
        &self.text()[bounds[0] as usize + 1..bounds[row.cells] as usize]
    }
}

impl Pass for &mut Index<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, simd: impl Simd) {
        const ROOM: &str = "`step` made room";
        let text = self.text;
        let separators = &mut self.separators[..];
        let (mut blocks, mut found, mut open) = (self.blocks, self.found, self.open);
        let mut has_quotes = false;
        let enough = found + CELLS_A_STEP;
        let mut expect_plain = true;
        while found < enough {
            if expect_plain {
                blocks.advance_while_plain(
                    simd,
                    text,
                    text.end(),
                    #[inline(always)]
                    |start, bits| {
                        simd.positions(
                            bits,
                            start as u32,
                            separators[found..].first_chunk_mut().expect(ROOM),
                        );
                        found += bits.count_ones() as usize;
                        found < enough
                    },
                );
            }
            if found >= enough || blocks.next >= text.end() {
                break;
            }
            let block = blocks.advance(simd, text);
            expect_plain = !block.has_quote;
            let out = separators[found..].first_chunk_mut().expect(ROOM);
            simd.positions(block.separators, block.start as u32, out);
            has_quotes |= block.has_quote;
            for bit in set_bits(block.line_ends) {
                let at = block.start + bit;
                let next_line = open.last_line + u64::from(ends_line(text.padded(), at));
                if block.separators >> bit & 1 == 1 {
                    let last = found + (block.separators & ((1 << bit) - 1)).count_ones() as usize;
                    if at > separators[open.first] as usize + 1 {
                        let cells = last - open.first;
                        self.rows.push(Row { cells, ..open });
                    }
                    (open.first, open.line) = (last, next_line);
                }
                open.last_line = next_line;
            }
            found += block.separators.count_ones() as usize;
        }
        (self.blocks, self.found, self.open) = (blocks, found, open);
        self.has_quotes |= has_quotes;
    }
}
