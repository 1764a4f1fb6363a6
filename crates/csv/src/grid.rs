//! Presents the table's rows of each step as a grid, in which a cell is found by multiplication.
//!
//! In nearly every step the index's separators are such a grid already, and nothing is done for each row but
//! a quick check. Otherwise the rows are examined one by one, and their separators are copied into a grid.

use std::cell::OnceCell;
use std::ops::Range;

use colfeed_tensor::InstructionSet;

use crate::error::Result;
use crate::index::CellIndex;
use crate::{Delimiter, FileLayout, OddLine, OddLineReason, Syntax, TextChunk};

/// With fewer rows in a step, testing each cell of a column costs less than searching all of the step's text.
const MIN_ROWS_TO_SEARCH: usize = 32;

/// The table's rows in one step. Each has a cell for every column.
#[derive(Clone, Copy)]
pub(crate) struct CellGrid<'a> {
    /// The chunk's text with its margins.
    pub text: &'a [u8],
    /// The offsets of the separators. The cell in `row` and `column` lies between entry
    /// `row * stride + column` and the next, after any [`Self::extra_bytes`].
    pub bounds: &'a [u32],
    pub stride: usize,
    pub rows: usize,
    columns: usize,
    pub syntax: Syntax,
    /// The number of the chunk's rows in earlier steps.
    pub rows_before: usize,
    /// See the fields and methods of [`CellIndex`] with these names.
    pub has_quotes: bool,
    pub has_inner_quotes: bool,
    pub has_escapes: bool,
    pub is_all_quoted: bool,
    /// The answer of [`Self::is_all_bare`], which is the same for every column.
    all_bare: &'a OnceCell<bool>,
}

impl<'a> CellGrid<'a> {
    /// A cell as it is written, with any quotes and padding.
    #[inline(always)]
    pub fn cell(&self, row: usize, column: usize) -> &'a [u8] {
        self.joined_cells(row, &(column..column + 1))
    }

    /// See [`Syntax::bare`].
    #[inline(always)]
    pub fn bare_cell(&self, row: usize, column: usize) -> &'a [u8] {
        self.syntax.bare(self.cell(row, column))
    }

    /// How many bytes of a long delimiter stand between the separator before `column` and its cell.
    #[inline(always)]
    pub fn extra_bytes(&self, column: usize) -> u32 {
        if column == 0 { 0 } else { self.syntax.delimiter.extra_bytes() }
    }

    /// Neighbouring cells as they are written, with the delimiters between them.
    #[inline(always)]
    pub fn joined_cells(&self, row: usize, columns: &Range<usize>) -> &'a [u8] {
        let bounds = &self.bounds[row * self.stride..];
        &self.text[(bounds[columns.start] + self.extra_bytes(columns.start)) as usize + 1
            ..bounds[columns.end] as usize]
    }

    /// The cells of all rows as they are written, up to the last row's cell in `last_column`.
    pub fn text_through(&self, last_column: usize) -> &'a [u8] {
        let Some(last_row) = self.rows.checked_sub(1) else {
            return &[];
        };
        &self.text
            [self.bounds[0] as usize + 1..self.bounds[last_row * self.stride + last_column + 1] as usize]
    }

    /// True only if no cell has quotes or padding, so that each is exactly the text between its separators.
    pub fn is_all_bare(&self) -> bool {
        *self.all_bare.get_or_init(|| {
            // These are the bytes that `trim_ascii` takes off. A line end is in a cell only within quotes.
            let has_blank = |text| match self.syntax.delimiter {
                Delimiter::Byte(b'\t') => memchr::memchr2(b' ', b'\x0c', text).is_some(),
                _ => memchr::memchr3(b' ', b'\x0c', b'\t', text).is_some(),
            };
            self.rows >= MIN_ROWS_TO_SEARCH
                && !self.has_quotes
                && !self.has_escapes
                && self.syntax.delimiter != Delimiter::None
                && !has_blank(self.text_through(self.columns - 1))
        })
    }

    /// For each row, the offsets of the bytes just before and just after its cell in `column`.
    #[inline(always)]
    pub fn column(&self, column: usize) -> impl Iterator<Item = (u32, u32)> + use<'a> {
        self.column_from(0, column)
    }

    /// Like [`Self::column`], from `first_row` on.
    #[inline(always)]
    pub fn column_from(&self, first_row: usize, column: usize) -> impl Iterator<Item = (u32, u32)> + use<'a> {
        let Self { bounds, stride, rows, .. } = *self;
        // The slice ends with the last cell, so that one comparison both ends the loop and checks the bounds.
        let bounds = &bounds[..rows.checked_sub(1).map_or(0, |last| last * stride + column + 2)];
        let (befores, afters) = (bounds, bounds.get(1..).unwrap_or_default());
        let (mut at, extra) = (first_row * stride + column, self.extra_bytes(column));
        std::iter::from_fn(move || {
            let after = *afters.get(at)?;
            let before = befores[at] + extra;
            at += stride;
            Some((before, after))
        })
    }

    /// The range of the text that a cell stands for, if that is the whole cell or all but its enclosing
    /// quotes. For any other cell this is `None`, and `Syntax::unquote` has to read it.
    #[inline(always)]
    pub fn simple_text(&self, (before, after): (u32, u32)) -> Option<Range<usize>> {
        let (start, end) = (before as usize + 1, after as usize);
        let (first, last) = (self.text[start], self.text[end - 1]);
        // Empty and quoted cells come at random, so these tests do not branch. All padding is before `!` in
        // ASCII.
        let opens = u16::from(first) == self.syntax.quote.map_or(u16::MAX, u16::from);
        let is_bare = (start == end) | (first > b' ') & (last > b' ') & !opens & !self.has_escapes;
        let is_quoted =
            opens & (last == first) & (end - start >= 2) & !(self.has_inner_quotes | self.has_escapes);
        (is_bare | is_quoted).then(|| start + usize::from(is_quoted)..end - usize::from(is_quoted))
    }
}

/// The range of a cell's text, in a grid that [`CellGrid::is_all_bare`].
#[inline(always)]
pub(crate) fn bare_text((before, after): (u32, u32)) -> Range<usize> {
    before as usize + 1..after as usize
}

/// A cursor over the table's rows in a chunk, one step at a time.
pub(crate) struct TableRows<'a> {
    layout: &'a FileLayout,
    index: CellIndex<'a>,
    usual_starts: [bool; 256],
    /// The stride of the index's own separators, or `None` if the current step's grid is in `copied`.
    regular_stride: Option<usize>,
    copied: Vec<u32>,
    all_bare: OnceCell<bool>,
    rows_before: usize,
    /// In a table of one column, the line after the last that is not blank.
    next_line: u64,
    /// The line at which each row starts, up to the end of the current step.
    pub lines: Vec<u64>,
    pub odd_lines: Vec<OddLine>,
}

impl<'a> TableRows<'a> {
    pub fn new(chunk: &'a TextChunk, layout: &'a FileLayout, instruction_set: InstructionSet) -> Self {
        Self {
            layout,
            index: CellIndex::new(chunk, layout.dialect.syntax, instruction_set),
            usual_starts: layout.usual_starts(),
            regular_stride: None,
            copied: Vec::new(),
            all_bare: OnceCell::new(),
            rows_before: 0,
            next_line: chunk.first_line,
            lines: Vec::with_capacity(chunk.rows),
            odd_lines: Vec::new(),
        }
    }

    /// Moves to the next step, or returns `None` at the end of the chunk. With the error for a malformed
    /// row, the step has the rows above that one.
    pub fn step(&mut self) -> Option<Result<()>> {
        if !self.index.scan() {
            return None;
        }
        self.rows_before = self.lines.len();
        self.all_bare.take();
        let Self { layout, index, .. } = self;
        let width = layout.names.len();
        let regular = index.regular_rows(width, &self.usual_starts, |row| layout.is_ordinary(index, row));
        let regular = regular.filter(|_| !(index.has_loose_quotes && layout.has_guessed_quotes));
        self.regular_stride = regular.map(|regular| regular.stride);
        if let Some(regular) = regular {
            index.pass_over(regular);
            if width == 1 {
                let last_line = regular.first_line + regular.rows as u64 - 1;
                note_blank_lines(&mut self.next_line, regular.first_line, last_line, &mut self.odd_lines);
            }
            self.lines.extend(regular.first_line..regular.first_line + regular.rows as u64);
            return Some(Ok(()));
        }
        index.list_rows();
        for row in index.rows.iter().filter(|row| width == 1 && !index.line(row).trim_ascii().is_empty()) {
            note_blank_lines(&mut self.next_line, row.line, row.last_line, &mut self.odd_lines);
        }
        let outcome = layout.retain_table_rows(index, &mut self.odd_lines);
        self.copied.clear();
        for row in &index.rows {
            self.copied.extend_from_slice(&index.bounds(row)[..=width]);
            self.lines.push(row.line);
        }
        Some(outcome)
    }

    #[inline]
    pub fn grid(&self) -> CellGrid<'_> {
        let (bounds, stride) = match self.regular_stride {
            Some(stride) => (self.index.separators(), stride),
            None => (&self.copied[..], self.layout.names.len() + 1),
        };
        CellGrid {
            text: self.index.text(),
            bounds,
            stride,
            rows: self.lines.len() - self.rows_before,
            columns: self.layout.names.len(),
            syntax: self.index.syntax,
            rows_before: self.rows_before,
            has_escapes: self.index.has_escapes,
            has_quotes: self.index.has_quotes,
            has_inner_quotes: self.index.has_inner_quotes,
            is_all_quoted: self.index.is_all_quoted(),
            all_bare: &self.all_bare,
        }
    }

    /// The line at which a row of the current step starts.
    pub fn line(&self, row: usize) -> u64 {
        self.lines[self.rows_before + row]
    }

    /// Removes the rows of the current step for which `is_dropped` has true.
    pub fn drop_rows(&mut self, is_dropped: &[bool]) {
        let grid = self.grid();
        let (mut bounds, mut lines) = (Vec::new(), Vec::new());
        for row in (0..grid.rows).filter(|row| !is_dropped[*row]) {
            bounds.extend_from_slice(&grid.bounds[row * grid.stride..][..=self.layout.names.len()]);
            lines.push(self.line(row));
        }
        self.copied = bounds;
        self.regular_stride = None;
        self.lines.splice(self.rows_before.., lines);
    }
}

/// Reports the blank lines from `next_line` up to text that takes the lines `first` to `last`. In a table of one
/// column they may be missing values. Those at the end of a file have no text after them, and are not reported.
fn note_blank_lines(next_line: &mut u64, first: u64, last: u64, odd_lines: &mut Vec<OddLine>) {
    if first > *next_line {
        odd_lines.push(OddLine { line: *next_line, reason: OddLineReason::Blank(first - *next_line) });
    }
    *next_line = last + 1;
}
