//! Parses a set of columns, for the rows of one step, into row-major numbers.

use std::ops::Range;

use colfeed_tensor::{CellValue, Dtype, Element, InstructionSet, round_to_half};

use crate::grid::CellGrid;
use crate::simd::{CellSpans, Kernels, Unparsed, set_bits};
use crate::{Delimiter, Dialect, cell};

/// The positions of the file's columns that make up one output, in the order of the output's elements.
#[derive(Clone, Debug)]
pub(crate) struct ColumnSelection {
    pub columns: Vec<usize>,
    /// The same columns as runs: ranges of columns that are next to each other in the file.
    pub runs: Vec<Range<usize>>,
}

impl ColumnSelection {
    pub fn new(columns: Vec<usize>) -> Self {
        let runs = columns.chunk_by(|left, right| left + 1 == *right);
        let runs = runs.map(|run| run[0]..run[0] + run.len()).collect();
        Self { columns, runs }
    }
}

/// From this mean length of a run on, calling the kernels once for each run costs less than copying the
/// bounds of all cells into one list.
const LONG_RUN: usize = 128;

/// The bounds of a run of up to this many cells are copied as exactly this many, with no call of `memcpy`.
const COPIED_AT_ONCE: usize = 4;

/// Below this mean length of several runs, bounds are copied a column at a time, which also saves those calls.
const SHORT_RUN: usize = 6;

/// Calls the number kernels, and holds their scratch buffers.
pub(crate) struct KernelParser {
    instruction_set: InstructionSet,
    /// The decimal mark.
    point: u8,
    doubles: Vec<f64>,
    /// What the latest call of a kernel left over.
    unparsed: Unparsed,
}

/// Parses selected columns of a step in bulk. All the outputs of a chunk share one, to reuse its buffers.
pub(crate) struct NumberParser<'d> {
    parser: KernelParser,
    dialect: &'d Dialect,
    /// The cell bounds that `gather` has collected, and whether each cell is in quotes, as in [`CellSpans`].
    before: Vec<u32>,
    after: Vec<u32>,
    quoted: bool,
    /// The positions in `out` that the latest call of `parse` declined, in order.
    pub declined: Vec<u32>,
    /// Whether that call may have met an empty cell.
    pub has_gaps: bool,
}

impl<'d> NumberParser<'d> {
    pub fn new(dialect: &'d Dialect, instruction_set: InstructionSet) -> Self {
        Self {
            parser: KernelParser {
                instruction_set,
                point: dialect.decimal,
                doubles: Vec::new(),
                unparsed: Unparsed::default(),
            },
            dialect,
            before: Vec::new(),
            after: Vec::new(),
            quoted: false,
            declined: Vec::new(),
            has_gaps: false,
        }
    }

    /// Parses the selected cells of `grid` into `out`, row by row. An empty cell gets `gap` or is declined,
    /// and with no `gap` it is always declined. The positions in `self.declined` hold arbitrary values, and
    /// the caller must fill them by the slow path.
    pub fn parse<T: ParseInBulk>(
        &mut self,
        grid: &CellGrid,
        selection: &ColumnSelection,
        gap: Option<T>,
        out: &mut [T],
    ) {
        self.declined.clear();
        self.has_gaps = false;
        self.parser.unparsed.outgrown_kernels = 0;
        let Some((row, column)) = grid.rows.checked_sub(1).zip(selection.columns.last()) else {
            return;
        };
        let text = grid.text;
        let padded = grid.syntax.delimiter == Delimiter::Spaces || grid.cell(row, *column).starts_with(b" ");
        // `quoted` must be certain, since the kernels then skip each cell's first and last bytes unchecked.
        let quoted = grid.is_all_quoted && !padded;
        self.quoted = quoted;
        // `some_quoted` is a guess from one row. The kernels decline a cell with a quote in it, so a wrong
        // guess only costs time.
        let quote = grid.syntax.sought_quote();
        let has_quote = |run: &Range<usize>| memchr::memchr(quote, grid.joined_cells(row, run)).is_some();
        let some_quoted = !quoted && grid.has_quotes && selection.runs.iter().any(has_quote);
        let is_long = grid.syntax.delimiter.extra_bytes() > 0;
        if padded || some_quoted || is_long || selection.columns.len() < LONG_RUN * selection.runs.len() {
            self.gather(grid, selection, padded, some_quoted);
            let (before, after) = (&self.before[..out.len()], &self.after[..out.len()]);
            let cells = CellSpans { text, before, after, quoted };
            self.has_gaps = self.parser.parse(cells, gap, out, 0, &mut self.declined);
        } else {
            let mut done = 0;
            for bounds in (0..grid.rows).map(|row| &grid.bounds[row * grid.stride..]) {
                for run in &selection.runs {
                    if selection.runs.len() > 1 {
                        self.parser.unparsed.outgrown_kernels = 0;
                    }
                    let (before, after) = (&bounds[run.clone()], &bounds[run.start + 1..=run.end]);
                    let (cells, out) =
                        (CellSpans { text, before, after, quoted }, &mut out[done..][..run.len()]);
                    self.has_gaps |= self.parser.parse(cells, gap, out, done, &mut self.declined);
                    done += run.len();
                }
            }
        }
        self.decline_numeric_nulls(out);
        if !self.declined.is_sorted_by(|one, other| one < other) {
            self.declined.sort();
            self.declined.dedup();
        }
    }

    /// Whether the cell in `row` was empty, after a call of `parse` for a single column.
    #[inline]
    pub fn is_gap(&self, row: usize) -> bool {
        self.after[row] - self.before[row] == empty_span(self.quoted)
    }

    /// The kernels take a null spelling such as -999 for a number. So each cell that has the value of such a
    /// spelling is declined, and the slow path compares its text.
    fn decline_numeric_nulls<T: Element>(&mut self, out: &[T]) {
        let Some(nulls) = &self.dialect.nulls else {
            return;
        };
        let without_nulls = Dialect { nulls: Some(Vec::new()), comment: None, ..*self.dialect };
        for null in nulls {
            if let CellValue::Value(value) | CellValue::Rounded(value) =
                cell::number::<T>(null.as_bytes(), &without_nulls)
            {
                self.parser.instruction_set.vectorise(
                    #[inline(always)]
                    || list_equal(out, value, &mut self.declined),
                );
            }
        }
    }

    /// Copies the bounds of the selected cells into `before` and `after`. The bounds are moved inward past
    /// leading spaces if `padded`, and past enclosing quotes if `some_quoted`.
    fn gather(&mut self, grid: &CellGrid, selection: &ColumnSelection, padded: bool, some_quoted: bool) {
        let width = selection.columns.len();
        // The buffers never shrink, so that they are cleared only once.
        let cells = grid.rows * width;
        if self.before.len() < cells + COPIED_AT_ONCE {
            self.before.resize(cells + COPIED_AT_ONCE, 0);
            self.after.resize(cells + COPIED_AT_ONCE, 0);
        }
        let (before, after) = (&mut self.before[..], &mut self.after[..]);
        // Only `CellGrid::column` allows for the rest of a long delimiter.
        let is_long = grid.syntax.delimiter.extra_bytes() > 0;
        if let [run] = &selection.runs[..]
            && width <= COPIED_AT_ONCE
            && !is_long
        {
            copy_short_run(grid, run, before, after);
        } else if is_long || width < SHORT_RUN * selection.runs.len() {
            for (element, column) in selection.columns.iter().enumerate() {
                let slots = before[element..].chunks_mut(width).zip(after[element..].chunks_mut(width));
                for ((before, after), bounds) in slots.zip(grid.column(*column)) {
                    (before[0], after[0]) = bounds;
                }
            }
        } else {
            let mut done = 0;
            for bounds in (0..grid.rows).map(|row| &grid.bounds[row * grid.stride..]) {
                for run in &selection.runs {
                    before[done..][..run.len()].copy_from_slice(&bounds[run.clone()]);
                    after[done..][..run.len()].copy_from_slice(&bounds[run.start + 1..=run.end]);
                    done += run.len();
                }
            }
        }
        let (before, after) = (&mut before[..cells], &mut after[..cells]);
        let text = grid.text;
        if padded {
            for (before, after) in before.iter_mut().zip(&*after) {
                while *before + 1 < *after && text[*before as usize + 1] == b' ' {
                    *before += 1;
                }
            }
        }
        if some_quoted {
            let quote = grid.syntax.sought_quote();
            for (before, after) in before.iter_mut().zip(after) {
                // A cell that opens a quote also closes it, so the two are different bytes.
                let quoted = (text[*before as usize + 1] == quote) & (text[*after as usize - 1] == quote);
                *before += u32::from(quoted);
                *after -= u32::from(quoted);
            }
        }
    }
}

/// Copies the bounds of the cells of `run` in every row. It may write [`COPIED_AT_ONCE`] entries more.
#[inline(never)]
fn copy_short_run(grid: &CellGrid, run: &Range<usize>, before: &mut [u32], after: &mut [u32]) {
    let (width, after) = (run.len(), &mut after[..before.len()]);
    let (mut from, mut to) = (run.start, 0);
    let cells = grid.rows * width;
    while to < cells
        && let Some(bounds) = grid.bounds.get(from..from + COPIED_AT_ONCE + 1)
    {
        before[to..to + COPIED_AT_ONCE].copy_from_slice(&bounds[..COPIED_AT_ONCE]);
        after[to..to + COPIED_AT_ONCE].copy_from_slice(&bounds[1..]);
        (from, to) = (from + grid.stride, to + width);
    }
    // The last rows have too few bounds after them for that.
    while to < cells {
        before[to..to + width].copy_from_slice(&grid.bounds[from..from + width]);
        after[to..to + width].copy_from_slice(&grid.bounds[from + 1..=from + width]);
        (from, to) = (from + grid.stride, to + width);
    }
}

/// The distance between the separators around an empty cell.
#[inline]
fn empty_span(quoted: bool) -> u32 {
    1 + 2 * u32::from(quoted)
}

/// Appends the positions of `values` that equal `sought`. Matches come at random, so they are collected in
/// a mask first.
#[inline(always)]
fn list_equal<T: Element>(values: &[T], sought: T, positions: &mut Vec<u32>) {
    for (values, first) in values.chunks(32).zip((0..).step_by(32)) {
        let matches =
            values.iter().zip(0..).fold(0, |mask, (value, at)| mask | u32::from(*value == sought) << at);
        positions.extend(set_bits(matches.into()).map(|at| first + at as u32));
    }
}

impl KernelParser {
    /// Parses `cells` into `out`, and appends `first` plus the position of each declined cell to `declined`,
    /// in any order. `gap` is as for [`NumberParser::parse`]. Returns whether it may have been used.
    fn parse<T: ParseInBulk>(
        &mut self,
        cells: CellSpans,
        gap: Option<T>,
        out: &mut [T],
        first: usize,
        declined: &mut Vec<u32>,
    ) -> bool {
        // The kernels take eight cells at a time. Any remainder is parsed in a second call, on the last
        // eight cells, and only the results from `new_from` on are used.
        let grouped = if out.len() < 8 { out.len() } else { out.len() / 8 * 8 };
        let last = (grouped < out.len()).then(|| (out.len() - 8..out.len(), grouped));
        self.unparsed.has_gaps = false;
        for (range, new_from) in [(0..grouped, 0)].into_iter().chain(last) {
            self.unparsed.declined.clear();
            let spans = CellSpans {
                before: &cells.before[range.clone()],
                after: &cells.after[range.clone()],
                ..cells
            };
            if range.start == 0 {
                T::parse(self, spans, &mut out[range.clone()]);
            } else {
                let mut last_group = [T::default(); 8];
                // What these cells need says nothing about the first cells of the next row.
                let outgrown_kernels = self.unparsed.outgrown_kernels;
                T::parse(self, spans, &mut last_group);
                self.unparsed.outgrown_kernels = outgrown_kernels;
                out[new_from..].copy_from_slice(&last_group[new_from - range.start..]);
            }
            let positions = self.unparsed.declined.iter().map(|at| range.start + *at as usize);
            declined.extend(positions.filter(|at| *at >= new_from).map(|at| (first + at) as u32));
        }
        if !self.unparsed.has_gaps {
            return false;
        }
        let empty = empty_span(cells.quoted);
        let are_empty =
            cells.before.iter().zip(cells.after).map(move |(before, after)| after - before == empty);
        match gap {
            Some(gap) => self.instruction_set.vectorise(
                #[inline(always)]
                || {
                    for (slot, is_empty) in out.iter_mut().zip(are_empty) {
                        *slot = std::hint::select_unpredictable(is_empty, gap, *slot);
                    }
                },
            ),
            None => declined.extend((first as u32..).zip(are_empty).filter(|cell| cell.1).map(|cell| cell.0)),
        }
        true
    }

    /// Parses as float64 and converts with `narrow`, for the types that have no kernel of their own. A
    /// value for which `narrow` returns `None` is declined.
    fn through_f64<T: Element>(
        &mut self,
        cells: CellSpans,
        out: &mut [T],
        narrow: impl Fn(f64) -> Option<T>,
    ) {
        self.doubles.resize(out.len(), 0.0);
        let point = T::DTYPE.is_float().then_some(self.point);
        self.instruction_set.parse_f64(cells, point, &mut self.doubles, &mut self.unparsed);
        // A declined or empty cell has an arbitrary double. At worst, it is declined here once more.
        for (at, (slot, double)) in out.iter_mut().zip(&self.doubles).enumerate() {
            match narrow(*double) {
                Some(value) => *slot = value,
                None => self.unparsed.declined.push(at as u32),
            }
        }
    }
}

/// An element type that the number kernels can produce.
pub(crate) trait ParseInBulk: Element {
    /// Parses `cells` into `out`, and records those that it leaves in `parser.unparsed`. Every
    /// other value must be the one that the slow path would give.
    fn parse(parser: &mut KernelParser, cells: CellSpans, out: &mut [Self]) {
        parser.through_f64(cells, out, |double| match Self::from_float(double) {
            // Only the text can tell how to round a double that is halfway between two float16s, or
            // whether a value past 2048 is an integer that lost digits. The slow path has the text.
            CellValue::Value(_)
                if Self::DTYPE == Dtype::Float16 && (round_to_half(double).1 || double.abs() > 2048.0) =>
            {
                None
            }
            CellValue::Value(value) => Some(value),
            _ => None,
        });
    }
}

impl ParseInBulk for u8 {}
impl ParseInBulk for i32 {}
impl ParseInBulk for half::f16 {}

impl ParseInBulk for i64 {
    fn parse(parser: &mut KernelParser, cells: CellSpans, out: &mut [Self]) {
        parser.instruction_set.parse_i64(cells, out, &mut parser.unparsed);
    }
}

impl ParseInBulk for f32 {
    fn parse(parser: &mut KernelParser, cells: CellSpans, out: &mut [Self]) {
        parser.instruction_set.parse_f32(cells, parser.point, out, &mut parser.unparsed);
    }
}

impl ParseInBulk for f64 {
    fn parse(parser: &mut KernelParser, cells: CellSpans, out: &mut [Self]) {
        parser.instruction_set.parse_f64(cells, Some(parser.point), out, &mut parser.unparsed);
    }
}
