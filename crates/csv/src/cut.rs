//! Finds where a chunk ends, by counting rows and lines a block at a time.
//!
//! A search can be given *marks*: row starts that another thread has found in the same text, on the
//! assumption that its own first line did not begin inside quotes. Everything after the start of a row is
//! read in the same way, whatever came before it. So once the search itself reaches a row start that is also
//! a mark, all later marks are true, and it jumps to the last one before the cut. Marks from a wrong
//! assumption are never reached, and cost nothing but the time that they would have saved.

use std::iter::repeat;

use colfeed_tensor::InstructionSet;

use crate::Syntax;
use crate::blocks::{BlockScanner, ByteBlock, LOOKAHEAD};
use crate::simd::{Kernels, Simd, TextPass, set_bits};
use crate::text::PaddedText;

/// Rows shorter than this leave too few blocks with no line end for a loop over such blocks to pay.
pub(crate) const SHORT_ROW_BYTES: usize = 1 << 10;
/// The least distance between marks. A search scans about this much text at each end of a chunk.
const MARK_SPACING: usize = 2 << 10;

/// The rule for ending a chunk. A chunk ends at the first row end where it has reached `bytes` or `rows`
/// and the row count fits `row_multiple`, or where it has reached `max_bytes`.
#[derive(Clone, Copy, Debug)]
pub struct ChunkSize {
    pub bytes: usize,
    pub rows: usize,
    /// The number of rows up to the cut, with those of earlier chunks, should be a multiple of this.
    pub row_multiple: usize,
    /// From this size on, `row_multiple` is ignored.
    pub max_bytes: usize,
}

impl ChunkSize {
    /// The default sizes, with the given `row_multiple`.
    pub fn at_multiples_of(row_multiple: usize) -> Self {
        Self { bytes: 512 << 10, rows: 32 << 10, row_multiple, max_bytes: 4 << 20 }
    }

    /// Ends every chunk after `rows` rows, if that is sooner than it would end otherwise.
    pub fn at_most(self, rows: usize) -> Self {
        if rows < self.rows { Self { rows, row_multiple: 1, ..self } } else { self }
    }

    /// The same size for rows of about `row_bytes`, stated in rows if there is a `row_multiple`. By bytes,
    /// chunks would have now one multiple more and now one less, and their starts could not be foreseen.
    pub fn for_rows_of(self, row_bytes: f64) -> Self {
        if self.row_multiple == 1 {
            return self;
        }
        // If no chunk can hold that many rows, the size is free. This one is handed on between threads seldom,
        // and is still in the CPU's cache when it is parsed.
        if self.row_multiple as f64 * row_bytes > self.max_bytes as f64 {
            return Self { row_multiple: 1, bytes: self.max_bytes / 2, ..self };
        }
        let rows = self.rows.min((self.bytes as f64 / row_bytes).ceil() as usize);
        Self { rows, bytes: self.max_bytes / 2, ..self }
    }

    /// About how long a chunk is, if its rows have about `row_bytes`.
    pub fn likely_bytes(self, row_bytes: f64) -> f64 {
        let rows = self.rows.min((self.bytes as f64 / row_bytes).ceil() as usize);
        let rows = rows.div_ceil(self.row_multiple) as f64 * self.row_multiple as f64;
        (rows * row_bytes).min(self.max_bytes as f64 + row_bytes)
    }
}

/// The offset just after a line end outside quotes, with the rows and lines before it.
#[derive(Clone, Copy)]
pub(crate) struct RowStart {
    pub offset: usize,
    pub rows: usize,
    pub lines: u64,
}

/// A block scanner that counts the rows and lines that it has passed.
#[derive(Clone, Copy)]
struct RowCounter {
    blocks: BlockScanner,
    rows: usize,
    lines: u64,
}

/// A block, and the counts at its start.
struct CountedBlock {
    block: ByteBlock,
    rows: usize,
    lines: u64,
}

impl RowCounter {
    fn at(start: RowStart, syntax: Syntax) -> Self {
        Self { blocks: BlockScanner::new(syntax, start.offset), rows: start.rows, lines: start.lines }
    }

    /// Returns the next block that may have a line end, unless it would start at `limit` or later.
    #[inline(always)]
    fn next(&mut self, simd: impl Simd, text: &PaddedText, limit: usize) -> Option<CountedBlock> {
        if self.blocks.next - text.start() >= SHORT_ROW_BYTES * self.rows {
            self.blocks.advance_while_plain(simd, text, limit, repeat(()), |(), _| {});
        }
        if self.blocks.next >= limit {
            return None;
        }
        let counted =
            CountedBlock { block: self.blocks.advance(simd, text), rows: self.rows, lines: self.lines };
        self.rows += counted.block.row_terminators.count_ones() as usize;
        self.lines += u64::from(counted.block.line_breaks.count_ones());
        Some(counted)
    }
}

impl CountedBlock {
    /// The bytes after which a row may start.
    #[inline(always)]
    fn row_ends(&self) -> u64 {
        self.block.line_breaks & self.block.separators
    }

    /// `bit` is one of [`Self::row_ends`].
    #[inline(always)]
    fn row_start_after(&self, bit: usize) -> RowStart {
        let through_bit = u64::MAX >> (63 - bit);
        RowStart {
            offset: self.block.start + bit + 1,
            rows: self.rows + (self.block.row_terminators & through_bit).count_ones() as usize,
            lines: self.lines + u64::from((self.block.line_breaks & through_bit).count_ones()),
        }
    }

    #[inline(always)]
    fn last_row_start(&self) -> Option<RowStart> {
        Some(self.row_start_after(self.row_ends().checked_ilog2()? as usize))
    }
}

/// Finds the marks of `text`, which may start anywhere in a file. Their counts have an arbitrary origin.
pub(crate) fn find_marks(text: &PaddedText, syntax: Syntax, kernels: InstructionSet) -> Vec<RowStart> {
    kernels.run(FindMarks { text, syntax })
}

struct FindMarks<'a> {
    text: &'a PaddedText,
    syntax: Syntax,
}

impl TextPass for FindMarks<'_> {
    type Output = Vec<RowStart>;

    #[inline(always)]
    fn run(self, simd: impl Simd) -> Vec<RowStart> {
        let Self { text, syntax } = self;
        let Some(line_end) = memchr::memchr2(b'\r', b'\n', text.content()) else {
            return Vec::new();
        };
        let first = RowStart { offset: text.start() + line_end + 1, rows: 0, lines: 0 };
        let mut counter = RowCounter::at(first, syntax);
        let mut marks = Vec::with_capacity(text.content().len() / MARK_SPACING + 1);
        let mut due = first.offset;
        let limit = text.end().saturating_sub(LOOKAHEAD);
        while let Some(counted) = counter.next(simd, text, limit) {
            if counted.block.start >= due
                && let Some(mark) = counted.last_row_start()
            {
                marks.push(mark);
                due = mark.offset + MARK_SPACING;
                let passed = counter.blocks.count_while_unquoted(simd, text, due.min(limit));
                counter.rows += passed.rows;
                counter.lines += passed.lines;
            }
        }
        marks
    }
}

/// How far the search for the end of one chunk has come.
#[derive(Clone, Copy)]
pub(crate) struct CutSearch<'m> {
    syntax: Syntax,
    size: ChunkSize,
    /// The offset of the chunk's first byte.
    start: usize,
    /// The rows of earlier chunks, which count toward [`ChunkSize::row_multiple`].
    rows_before: usize,
    counter: RowCounter,
    /// The marks that have not been passed.
    marks: &'m [RowStart],
    /// The last row start that has been seen. Once the cut is found, it is the cut.
    pub latest: RowStart,
}

impl<'m> CutSearch<'m> {
    pub fn new(
        text: &PaddedText,
        syntax: Syntax,
        size: ChunkSize,
        rows_before: usize,
        marks: &'m [RowStart],
    ) -> Self {
        let latest = RowStart { offset: text.start(), rows: 0, lines: 0 };
        let counter = RowCounter::at(latest, syntax);
        Self { syntax, size, start: text.start(), rows_before, counter, marks, latest }
    }

    pub fn in_quotes(&self) -> bool {
        self.counter.blocks.in_quotes()
    }

    /// Searches the text that has been added since the last call, and returns whether it holds the cut.
    /// `is_complete` says that no more text will follow.
    pub fn run(&mut self, text: &PaddedText, is_complete: bool, kernels: InstructionSet) -> bool {
        let limit = text.end().saturating_sub(if is_complete { 0 } else { LOOKAHEAD });
        kernels.run(FindCut { search: self, text, limit })
    }

    #[inline(always)]
    fn is_full(&self, at: RowStart) -> bool {
        at.offset - self.start >= self.size.bytes || at.rows >= self.size.rows
    }

    /// False only if no row start from `first` to `last` is the cut. If they are one, it is exact.
    #[inline(always)]
    fn may_end_within(&self, first: RowStart, last: RowStart) -> bool {
        let passes_multiple = || {
            let multiple = (self.rows_before + first.rows).checked_next_multiple_of(self.size.row_multiple);
            multiple.is_some_and(|multiple| multiple <= self.rows_before + last.rows)
        };
        self.is_full(last) && passes_multiple() || last.offset - self.start >= self.size.max_bytes
    }

    /// If `counted` shows a mark to be true, goes on from the last mark that is surely before the cut.
    #[inline(always)]
    fn jump_from(&mut self, counted: &CountedBlock) {
        let block_start = counted.block.start;
        while self.marks.first().is_some_and(|mark| mark.offset <= block_start) {
            self.marks = &self.marks[1..];
        }
        let Some(&reached) = self.marks.first() else {
            return;
        };
        let bit = reached.offset - 1 - block_start;
        if bit >= 64 || counted.row_ends() >> bit & 1 == 0 {
            return;
        }
        let own = counted.row_start_after(bit);
        let recounted = |mark: &RowStart| RowStart {
            offset: mark.offset,
            rows: own.rows + (mark.rows - reached.rows),
            lines: own.lines + (mark.lines - reached.lines),
        };
        let is_short = |mark: &RowStart| {
            !self.is_full(recounted(mark)) && mark.offset - self.start < self.size.max_bytes
        };
        let mut last = self.marks.partition_point(is_short).saturating_sub(1);
        while let [mark, next, ..] = &self.marks[last..]
            && !self.may_end_within(recounted(mark), recounted(next))
        {
            last += 1;
        }
        if last > 0 {
            self.latest = recounted(&self.marks[last]);
            self.counter = RowCounter::at(self.latest, self.syntax);
        }
        self.marks = &self.marks[last + 1..];
    }
}

struct FindCut<'a, 'm> {
    search: &'a mut CutSearch<'m>,
    text: &'a PaddedText,
    limit: usize,
}

impl TextPass for FindCut<'_, '_> {
    type Output = bool;

    #[inline(always)]
    fn run(self, simd: impl Simd) -> bool {
        // A local copy can stay in registers.
        let mut search = *self.search;
        while let Some(counted) = search.counter.next(simd, self.text, self.limit) {
            let Some(last) = counted.last_row_start() else {
                continue;
            };
            if search.may_end_within(search.latest, last) {
                let mut row_starts = set_bits(counted.row_ends()).map(|bit| counted.row_start_after(bit));
                if let Some(cut) = row_starts.find(|at| search.may_end_within(*at, *at)) {
                    self.search.latest = cut;
                    return true;
                }
            }
            search.latest = last;
            search.jump_from(&counted);
        }
        *self.search = search;
        false
    }
}
