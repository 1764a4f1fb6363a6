//! Finds where every cell of a chunk begins and ends, one step at a time.

use std::ops::Range;

use colfeed_tensor::InstructionSet;

use crate::blocks::{BlockScanner, ends_line};
use crate::simd::{Kernels, SCRATCH, Simd, TextPass, set_bits};
use crate::text::{MARGIN, PaddedText};
use crate::{Delimiter, MAX_COLUMNS, TextChunk};

/// The blocks of 64 bytes that are scanned at a time. They are few enough that the offsets, and the text
/// that they point to, stay in the first two levels of cache.
const BLOCKS_PER_STEP: usize = 512;

/// Where a row's cells are in a [`CellIndex`]. An empty line is not a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowSpan {
    /// The index in `CellIndex::separators` of the separator before the first cell.
    pub first: usize,
    /// The number of cells.
    pub cells: usize,
    /// The row's first and last line numbers, which differ if a quoted cell spans lines.
    pub line: u64,
    pub last_line: u64,
}

/// A cursor over a chunk, which holds the rows and cell boundaries of the current step. A [`RowSpan`] is
/// valid only until the next call of [`Self::step`].
pub(crate) struct CellIndex<'a> {
    text: &'a PaddedText,
    instruction_set: InstructionSet,
    blocks: BlockScanner,
    /// The offsets in the text of the delimiters and line ends that end a cell. Only the first `found` are
    /// valid. Entry 0 is the line end before the first row, which for a new chunk is in the margin.
    separators: Vec<u32>,
    found: usize,
    /// Each block's separators. Collecting the masks first, and turning them into offsets in a second loop,
    /// is faster than doing both in one.
    masks: Vec<u64>,
    /// The row that has begun and not yet ended, and the offset of its first byte.
    open: RowSpan,
    open_start: usize,
    /// The rows of the current step.
    pub rows: Vec<RowSpan>,
    /// Whether any quoted cell has been seen in the chunk so far.
    pub has_quotes: bool,
    /// An upper bound on the number of cells so far that do not end with a closing quote.
    unquoted_cells: usize,
}

impl<'a> CellIndex<'a> {
    pub fn new(chunk: &'a TextChunk, delimiter: Delimiter, instruction_set: InstructionSet) -> Self {
        Self {
            text: &chunk.text,
            instruction_set,
            blocks: BlockScanner::new(delimiter),
            separators: vec![MARGIN as u32 - 1],
            found: 1,
            masks: vec![0; BLOCKS_PER_STEP],
            open_start: MARGIN,
            open: RowSpan { first: 0, cells: 0, line: chunk.first_line, last_line: chunk.first_line },
            rows: Vec::new(),
            has_quotes: false,
            unquoted_cells: 0,
        }
    }

    /// Replaces `rows` with those of the next step. Returns false when there are no more.
    ///
    /// A row with more than `MAX_COLUMNS` cells is cut short just past that, and is the last.
    pub fn step(&mut self) -> bool {
        // Keep only the separators of the unfinished row.
        self.separators.copy_within(self.open.first..self.found, 0);
        self.found -= self.open.first;
        self.open.first = 0;
        self.rows.clear();
        while self.rows.is_empty() && self.blocks.next < self.text.end() {
            self.instruction_set.run(&mut *self);
            let cells = self.found - 1 - self.open.first;
            if cells > MAX_COLUMNS {
                self.rows.push(RowSpan { cells, ..self.open });
                self.blocks.next = self.text.end();
            }
        }
        !self.rows.is_empty()
    }

    /// True only if each cell so far has both an opening and a closing quote.
    pub fn is_all_quoted(&self) -> bool {
        self.unquoted_cells == 0
    }

    /// The text with its margins, which is what all offsets refer to.
    #[inline]
    pub fn text(&self) -> &'a [u8] {
        self.text.padded()
    }

    /// The offsets of the separators around the row's cells: one more than there are cells.
    #[inline]
    pub fn bounds(&self, row: &RowSpan) -> &[u32] {
        &self.separators[row.first..=row.first + row.cells]
    }

    /// A cell as it is written, with any quotes and padding.
    #[inline(always)]
    pub fn cell(&self, row: &RowSpan, column: usize) -> &'a [u8] {
        &self.text()[self.span(row, column)]
    }

    /// The range of [`Self::cell`] in the text.
    #[inline]
    pub fn span(&self, row: &RowSpan, column: usize) -> Range<usize> {
        let bounds = self.bounds(row);
        bounds[column] as usize + 1..bounds[column + 1] as usize
    }

    pub fn cells(&self, row: &RowSpan) -> impl Iterator<Item = &'a [u8]> {
        (0..row.cells).map(move |column| self.cell(row, column))
    }

    /// Neighbouring cells as they are written, with the delimiters between them.
    #[inline]
    pub fn joined_cells(&self, row: &RowSpan, columns: &Range<usize>) -> &'a [u8] {
        let bounds = self.bounds(row);
        &self.text()[bounds[columns.start] as usize + 1..bounds[columns.end] as usize]
    }

    /// The whole row as it is written.
    #[inline]
    pub fn line(&self, row: &RowSpan) -> &'a [u8] {
        self.joined_cells(row, &(0..row.cells))
    }
}

/// Scans up to `BLOCKS_PER_STEP` more blocks, and appends their separators and the rows that end in them.
impl TextPass for &mut CellIndex<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, simd: impl Simd) {
        let (text, mut masks) = (self.text, &mut self.masks[..]);
        let (mut blocks, mut found, mut open) = (self.blocks, self.found, self.open);
        let start = blocks.next;
        let limit = text.end().min(start + 64 * BLOCKS_PER_STEP);
        let (mut expect_plain, mut has_quotes, mut quoted_cells, mut empty_lines) = (true, false, 0, 0);
        loop {
            if expect_plain {
                let (before, slots) = (blocks.next, masks.iter_mut());
                blocks.advance_while_plain(simd, text, limit, slots, |slot, bits| {
                    *slot = bits;
                    found += bits.count_ones() as usize;
                });
                masks = &mut masks[(blocks.next - before) / 64..];
            }
            if blocks.next >= limit {
                break;
            }
            let block = blocks.advance(simd, text);
            *masks.split_off_first_mut().expect("`limit` leaves room") = block.separators;
            (expect_plain, has_quotes) = (!block.has_quote, has_quotes | block.has_quote);
            quoted_cells += (block.separators & block.after_quotes).count_ones() as usize;
            for bit in set_bits(block.line_ends) {
                let at = block.start + bit;
                let next_line = open.last_line + u64::from(ends_line(text.padded(), at));
                if block.separators >> bit & 1 == 1 {
                    let last = found + (block.separators & ((1 << bit) - 1)).count_ones() as usize;
                    // The LF of a CRLF also counts as an empty line here.
                    match at > self.open_start {
                        true => self.rows.push(RowSpan { cells: last - open.first, ..open }),
                        false => empty_lines += 1,
                    }
                    (open.first, open.line, self.open_start) = (last, next_line, at + 1);
                }
                open.last_line = next_line;
            }
            found += block.separators.count_ones() as usize;
        }
        if self.separators.len() < found + SCRATCH {
            self.separators.resize(found + SCRATCH, 0);
        }
        let masks = &self.masks[..(blocks.next - start) / 64];
        simd.positions(masks, start as u32, &mut self.separators[self.found..found + SCRATCH]);
        self.unquoted_cells += found - self.found - empty_lines - quoted_cells;
        (self.blocks, self.found, self.open) = (blocks, found, open);
        self.has_quotes |= has_quotes;
    }
}
