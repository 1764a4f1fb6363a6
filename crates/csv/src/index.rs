//! Finds where every cell of a chunk begins and ends, one step at a time.

use std::ops::Range;

use colfeed_tensor::InstructionSet;

use crate::blocks::{BlockScanner, ends_line};
use crate::cut::SHORT_ROW_BYTES;
use crate::simd::{Kernels, SCRATCH, Simd, TextPass, set_bits};
use crate::text::PaddedText;
use crate::{Delimiter, MAX_COLUMNS, Syntax, TextChunk};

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

/// A step in which each line is a row, and all rows have the same number of cells. Row `n` then has its
/// first separator at `n * stride`, so the rows need not be listed.
#[derive(Clone, Copy)]
pub(crate) struct RegularRows {
    pub rows: usize,
    cells: usize,
    /// One more than `cells` if lines end in CRLF, because both of those bytes are separators.
    pub stride: usize,
    pub first_line: u64,
}

impl RegularRows {
    #[inline]
    pub fn row(&self, at: usize) -> RowSpan {
        let line = self.first_line + at as u64;
        RowSpan { first: at * self.stride, cells: self.cells, line, last_line: line }
    }
}

/// A block that has a CR or an LF.
#[derive(Clone, Copy, Default)]
struct LineEndBlock {
    start: u32,
    /// The index in `CellIndex::separators` of the block's first separator.
    first: u32,
    line_ends: u64,
    separators: u64,
}

/// A cursor over a chunk, which holds the rows and cell boundaries of the current step. A [`RowSpan`] is
/// valid only until the next step.
///
/// [`Self::step`] lists every row. Where that would cost too much, call [`Self::scan`], and then either
/// [`Self::list_rows`] or [`Self::pass_over`].
pub(crate) struct CellIndex<'a> {
    text: &'a PaddedText,
    pub syntax: Syntax,
    instruction_set: InstructionSet,
    blocks: BlockScanner,
    /// The offsets in the text of the delimiters and line ends that end a cell. Only the first `found` are
    /// valid. Entry 0 is the line end before the first row, which for a new chunk is before its text.
    separators: Vec<u32>,
    found: usize,
    /// Each block's separators. Collecting the masks first, and turning them into offsets in a second loop,
    /// is faster than doing both in one.
    masks: Vec<u64>,
    has_short_rows: bool,
    /// Only the first `blocks_with_ends` are of the current step.
    line_end_blocks: Vec<LineEndBlock>,
    blocks_with_ends: usize,
    /// How many CRs and LFs the current step has, and how many of them are outside quotes.
    line_ends: usize,
    unquoted_line_ends: usize,
    /// The row that has begun and not yet ended, and the offset of its first byte.
    open: RowSpan,
    open_start: usize,
    /// The rows of the current step.
    pub rows: Vec<RowSpan>,
    /// Whether any quoted cell has been seen in the chunk so far.
    pub has_quotes: bool,
    /// Whether some cell so far may have a quote between its first byte and its closing quote.
    pub has_inner_quotes: bool,
    /// Whether some cell so far may have an escape byte that is not part of its text.
    pub has_escapes: bool,
    /// Whether some cell so far may go on after its closing quote.
    pub has_loose_quotes: bool,
    /// An upper bound on the number of cells so far that do not end with a closing quote.
    unquoted_cells: usize,
}

impl<'a> CellIndex<'a> {
    pub fn new(chunk: &'a TextChunk, syntax: Syntax, instruction_set: InstructionSet) -> Self {
        Self {
            text: &chunk.text,
            syntax,
            instruction_set,
            blocks: BlockScanner::new(syntax, chunk.text.start()),
            separators: vec![chunk.text.start() as u32 - 1],
            found: 1,
            masks: vec![0; BLOCKS_PER_STEP],
            has_short_rows: chunk.bytes() < SHORT_ROW_BYTES * chunk.rows,
            line_end_blocks: Vec::new(),
            blocks_with_ends: 0,
            line_ends: 0,
            unquoted_line_ends: 0,
            open_start: chunk.text.start(),
            open: RowSpan { first: 0, cells: 0, line: chunk.first_line, last_line: chunk.first_line },
            rows: Vec::new(),
            has_quotes: false,
            has_inner_quotes: false,
            has_escapes: false,
            has_loose_quotes: false,
            unquoted_cells: 0,
        }
    }

    /// Replaces `rows` with those of the next step that has any. Returns false when there are no more.
    pub fn step(&mut self) -> bool {
        while self.scan() {
            self.list_rows();
            if !self.rows.is_empty() {
                return true;
            }
        }
        false
    }

    /// Finds the separators of the next step, and empties `rows`. Returns false at the end of the chunk.
    pub fn scan(&mut self) -> bool {
        // Keep only the separators of the unfinished row.
        self.separators.copy_within(self.open.first..self.found, 0);
        self.found -= self.open.first;
        self.open.first = 0;
        self.rows.clear();
        (self.blocks_with_ends, self.line_ends, self.unquoted_line_ends) = (0, 0, 0);
        let has_text = self.blocks.next < self.text.end();
        while self.unquoted_line_ends == 0 && self.blocks.next < self.text.end() && !self.is_too_wide() {
            self.instruction_set.run(&mut *self);
        }
        has_text
    }

    fn is_too_wide(&self) -> bool {
        self.found - 1 - self.open.first > MAX_COLUMNS
    }

    /// Fills `rows` for the step that has been scanned.
    ///
    /// A row with more than `MAX_COLUMNS` cells is cut short just past that, and is the last.
    pub fn list_rows(&mut self) {
        let open = &mut self.open;
        for block in &self.line_end_blocks[..self.blocks_with_ends] {
            for bit in set_bits(block.line_ends) {
                let at = block.start as usize + bit;
                let next_line = open.last_line + u64::from(ends_line(self.text.padded(), at));
                if block.separators >> bit & 1 == 1 {
                    let last = (block.first + (block.separators & ((1 << bit) - 1)).count_ones()) as usize;
                    // The LF of a CRLF looks like an empty line here.
                    if at > self.open_start {
                        self.rows.push(RowSpan { cells: last - open.first, ..*open });
                    }
                    (open.first, open.line, self.open_start) = (last, next_line, at + 1);
                }
                open.last_line = next_line;
            }
        }
        if self.is_too_wide() {
            self.rows.push(RowSpan { cells: self.found - 1 - self.open.first, ..self.open });
            self.blocks.next = self.text.end();
        }
    }

    /// The rows of the step that has been scanned, if each of its lines has `cells` cells, and `accepts` that
    /// row. `accepts` is asked only about a row whose first byte is not marked in `usual_starts`.
    #[inline]
    pub fn regular_rows(
        &self,
        cells: usize,
        usual_starts: &[bool; 256],
        accepts: impl Fn(&RowSpan) -> bool,
    ) -> Option<RegularRows> {
        let (text, separators) = (self.text(), self.separators());
        let has_crlf = text[*separators.get(cells)? as usize] == b'\r';
        let stride = cells + usize::from(has_crlf);
        let rows = self.line_ends >> usize::from(has_crlf);
        let are_all_row_ends = self.unquoted_line_ends == self.line_ends
            && rows << usize::from(has_crlf) == self.line_ends
            && self.open.line == self.open.last_line;
        if rows == 0 || !are_all_row_ends || rows * stride >= separators.len() {
            return None;
        }
        // If each row ends where it should, all of the step's line ends are accounted for, and so no row
        // has another in its middle.
        let (mut all_fit, mut all_usual) = (true, true);
        let mut before = separators[0] as usize;
        for row in separators[1..=rows * stride].chunks_exact(stride) {
            let end = row[stride - 1] as usize;
            all_fit &= (text[end] == b'\n') & (!has_crlf | (text[end - 1] == b'\r'));
            all_usual &= usual_starts[usize::from(text[before + 1])];
            before = end;
        }
        let regular = RegularRows { rows, cells, stride, first_line: self.open.line };
        let is_accepted = |at: usize| {
            let first_byte = text[separators[at * stride] as usize + 1];
            usual_starts[usize::from(first_byte)]
                || !matches!(first_byte, b'\r' | b'\n') && accepts(&regular.row(at))
        };
        (all_fit && (all_usual || (0..rows).all(is_accepted))).then_some(regular)
    }

    /// Ends a step whose rows are regular, without listing them.
    pub fn pass_over(&mut self, regular: RegularRows) {
        self.open = regular.row(regular.rows);
        self.open_start = self.separators[self.open.first] as usize + 1;
    }

    /// The offsets of all the separators of the current step.
    #[inline]
    pub fn separators(&self) -> &[u32] {
        &self.separators[..self.found]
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
        self.joined_cells(row, &(column..column + 1))
    }

    /// See [`Syntax::bare`].
    #[inline]
    pub fn bare_cell(&self, row: &RowSpan, column: usize) -> &'a [u8] {
        self.syntax.bare(self.cell(row, column))
    }

    pub fn is_blank(&self, row: &RowSpan) -> bool {
        (0..row.cells).all(|column| self.bare_cell(row, column).is_empty())
    }

    /// The first of the row's cells that goes on after its closing quote.
    pub fn loose_cell(&self, row: &RowSpan) -> Option<usize> {
        let is_loose = |cell| self.syntax.has_text_after_quote(cell);
        if self.has_loose_quotes { self.cells(row).position(is_loose) } else { None }
    }

    /// Whether the row spans lines that would each be a row of `width` cells, if quotes meant nothing.
    pub fn swallows_rows(&self, row: &RowSpan, width: usize) -> bool {
        let has_width = |line: &[u8]| match self.syntax.delimiter {
            Delimiter::Byte(byte) => memchr::memchr_iter(byte, line).count() + 1 == width,
            Delimiter::Long(long) => memchr::memmem::find_iter(line, long.as_bytes()).count() + 1 == width,
            Delimiter::Spaces | Delimiter::None => false,
        };
        let lines = self.line(row).split(|byte| matches!(byte, b'\r' | b'\n'));
        row.line < row.last_line && width > 1 && lines.filter(|line| !line.is_empty()).all(has_width)
    }

    /// The number of lines of the row that has begun inside quotes and not ended, or zero if there is none.
    pub fn unclosed_lines(&self) -> u64 {
        self.open.last_line - self.open.line
    }

    pub fn cells(&self, row: &RowSpan) -> impl Iterator<Item = &'a [u8]> {
        (0..row.cells).map(move |column| self.cell(row, column))
    }

    /// Neighbouring cells as they are written, with the delimiters between them.
    #[inline]
    pub fn joined_cells(&self, row: &RowSpan, columns: &Range<usize>) -> &'a [u8] {
        let bounds = self.bounds(row);
        let extra = if columns.start == 0 { 0 } else { self.syntax.delimiter.extra_bytes() };
        &self.text()[(bounds[columns.start] + extra) as usize + 1..bounds[columns.end] as usize]
    }

    /// The whole row as it is written.
    #[inline]
    pub fn line(&self, row: &RowSpan) -> &'a [u8] {
        self.joined_cells(row, &(0..row.cells))
    }
}

/// Scans up to `BLOCKS_PER_STEP` more blocks, and appends their separators and line ends.
impl TextPass for &mut CellIndex<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, simd: impl Simd) {
        let (text, mut masks) = (self.text, &mut self.masks[..]);
        let (mut blocks, mut found, mut with_ends) = (self.blocks, self.found, self.blocks_with_ends);
        let start = blocks.next;
        let limit = text.end().min(start + 64 * BLOCKS_PER_STEP);
        let most_with_ends = with_ends + (limit - start).div_ceil(64);
        if self.line_end_blocks.len() < most_with_ends {
            self.line_end_blocks.resize(most_with_ends, LineEndBlock::default());
        }
        let line_end_blocks = &mut self.line_end_blocks[..];
        let has_long_rows = !self.has_short_rows;
        let mut expect_plain = has_long_rows;
        let (mut has_quotes, mut has_inner_quotes, mut has_escapes, mut after_closed) =
            (false, false, false, 0);
        let (mut line_ends, mut unquoted_line_ends, mut rows, mut quoted_cells) = (0, 0, 0, 0);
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
            expect_plain = has_long_rows && !block.has_quote;
            has_quotes |= block.has_quote;
            has_inner_quotes |= block.has_inner_quote;
            has_escapes |= block.has_escape;
            after_closed |= block.after_closed;
            quoted_cells += (block.separators & block.after_quotes).count_ones() as usize;
            // Line ends come at random, so every block is written, and only one that has some is kept.
            line_end_blocks[with_ends] = LineEndBlock {
                start: block.start as u32,
                first: found as u32,
                line_ends: block.line_ends,
                separators: block.separators,
            };
            with_ends += usize::from(block.line_ends != 0);
            line_ends += block.line_ends.count_ones() as usize;
            unquoted_line_ends += (block.line_ends & block.separators).count_ones() as usize;
            rows += block.row_terminators.count_ones() as usize;
            found += block.separators.count_ones() as usize;
        }
        if self.separators.len() < found + SCRATCH {
            self.separators.resize(found + SCRATCH, 0);
        }
        let masks = &self.masks[..(blocks.next - start) / 64];
        simd.positions(masks, start as u32, &mut self.separators[self.found..found + SCRATCH]);
        let empty_lines = unquoted_line_ends - rows;
        self.unquoted_cells += found - self.found - empty_lines - quoted_cells;
        (self.blocks, self.found, self.blocks_with_ends) = (blocks, found, with_ends);
        self.line_ends += line_ends;
        self.unquoted_line_ends += unquoted_line_ends;
        self.has_quotes |= has_quotes;
        self.has_inner_quotes |= has_inner_quotes;
        self.has_escapes |= has_escapes;
        self.has_loose_quotes |= after_closed != 0;
    }
}
