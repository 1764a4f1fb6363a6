//! Parses a set of columns, for the rows of one step, into row-major numbers.

use std::ops::Range;

use colfeed_tensor::{CellValue, Dtype, Element, InstructionSet, parse_number, round_to_half};

use crate::index::CellIndex;
use crate::simd::{CellSpans, Kernels};
use crate::{Delimiter, Dialect};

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

/// Calls the number kernels, and holds their scratch buffers.
pub(crate) struct KernelParser {
    instruction_set: InstructionSet,
    /// The decimal mark.
    point: u8,
    doubles: Vec<f64>,
    /// The positions that the latest call of a kernel declined, in order.
    declined: Vec<u32>,
}

/// Parses selected columns of a step in bulk. All the outputs of a chunk share one, to reuse its buffers.
pub(crate) struct NumberParser {
    parser: KernelParser,
    /// Whether runs of spaces separate the cells, so that any cell may start with spaces.
    space_delimited: bool,
    /// The cell bounds that `gather` has collected, as in [`CellSpans`].
    before: Vec<u32>,
    after: Vec<u32>,
    /// The positions in `out` that the latest call of `parse` declined, in order.
    pub declined: Vec<u32>,
}

impl NumberParser {
    pub fn new(dialect: &Dialect, instruction_set: InstructionSet) -> Self {
        // The kernels would take a null spelling such as -999 for a number. The portable ones decline every
        // cell, and so leave it to the slow path.
        let numeric_null = (dialect.nulls.iter().flatten()).any(|null| {
            parse_number::<f64>(null.replace(',', ".").as_bytes()) != CellValue::NotANumber
                && null.contains(|c: char| c.is_ascii_digit())
        });
        let instruction_set = if numeric_null { InstructionSet::Portable } else { instruction_set };
        Self {
            parser: KernelParser {
                instruction_set,
                point: dialect.decimal,
                doubles: Vec::new(),
                declined: Vec::new(),
            },
            space_delimited: dialect.delimiter == Delimiter::Spaces,
            before: Vec::new(),
            after: Vec::new(),
            declined: Vec::new(),
        }
    }

    /// Parses the selected cells of the current step into `out`, row by row. The positions that it lists in
    /// `self.declined` hold arbitrary values, and the caller must fill them by the slow path.
    pub fn parse<T: ParseInBulk>(&mut self, index: &CellIndex, selection: &ColumnSelection, out: &mut [T]) {
        self.declined.clear();
        let Some((row, column)) = index.rows.last().zip(selection.columns.last()) else {
            return;
        };
        let (text, padded) =
            (index.text(), self.space_delimited || index.cell(row, *column).starts_with(b" "));
        // `quoted` must be certain, since the kernels then skip each cell's first and last bytes unchecked.
        let quoted = index.is_all_quoted() && !padded;
        // `some_quoted` is a guess from one row. The kernels decline a cell with a quote in it, so a wrong
        // guess only costs time.
        let has_quote = |run: &Range<usize>| memchr::memchr(b'"', index.joined_cells(row, run)).is_some();
        let some_quoted = !quoted && index.has_quotes && selection.runs.iter().any(has_quote);
        if padded || some_quoted || selection.columns.len() < LONG_RUN * selection.runs.len() {
            self.gather(index, selection, padded, some_quoted);
            let cells = CellSpans { text, before: &self.before, after: &self.after, quoted };
            return self.parser.parse(cells, out, 0, &mut self.declined);
        }
        let mut done = 0;
        for bounds in index.rows.iter().map(|row| index.bounds(row)) {
            for run in &selection.runs {
                let cells = CellSpans {
                    text,
                    before: &bounds[run.clone()],
                    after: &bounds[run.start + 1..=run.end],
                    quoted,
                };
                self.parser.parse(cells, &mut out[done..][..run.len()], done, &mut self.declined);
                done += run.len();
            }
        }
    }

    /// Copies the bounds of the selected cells into `before` and `after`. The bounds are moved inward past
    /// leading spaces if `padded`, and past enclosing quotes if `some_quoted`.
    fn gather(&mut self, index: &CellIndex, selection: &ColumnSelection, padded: bool, some_quoted: bool) {
        self.before.clear();
        self.after.clear();
        for row in &index.rows {
            let bounds = index.bounds(row);
            for run in &selection.runs {
                if run.len() == 1 {
                    self.before.push(bounds[run.start]);
                    self.after.push(bounds[run.end]);
                } else {
                    self.before.extend_from_slice(&bounds[run.clone()]);
                    self.after.extend_from_slice(&bounds[run.start + 1..=run.end]);
                }
            }
        }
        let text = index.text();
        if padded {
            for (before, after) in self.before.iter_mut().zip(&self.after) {
                while *before + 1 < *after && text[*before as usize + 1] == b' ' {
                    *before += 1;
                }
            }
        }
        if some_quoted {
            for (before, after) in self.before.iter_mut().zip(&mut self.after) {
                // A cell that opens a quote also closes it, so the two are different bytes.
                let quoted = (text[*before as usize + 1] == b'"') & (text[*after as usize - 1] == b'"');
                *before += u32::from(quoted);
                *after -= u32::from(quoted);
            }
        }
    }
}

impl KernelParser {
    /// Parses `cells` into `out`, and appends `first` plus the position of each declined cell to
    /// `declined`.
    fn parse<T: ParseInBulk>(
        &mut self,
        cells: CellSpans,
        out: &mut [T],
        first: usize,
        declined: &mut Vec<u32>,
    ) {
        // The kernels take eight cells at a time. Any remainder is parsed in a second call, on the last
        // eight cells, and only the results from `new_from` on are used.
        let grouped = if out.len() < 8 { out.len() } else { out.len() / 8 * 8 };
        let last = (grouped < out.len()).then(|| (out.len() - 8..out.len(), grouped));
        for (range, new_from) in [(0..grouped, 0)].into_iter().chain(last) {
            self.declined.clear();
            let spans = CellSpans {
                before: &cells.before[range.clone()],
                after: &cells.after[range.clone()],
                ..cells
            };
            if range.start == 0 {
                T::parse(self, spans, &mut out[range.clone()]);
            } else {
                let mut last_group = [T::default(); 8];
                T::parse(self, spans, &mut last_group);
                out[new_from..].copy_from_slice(&last_group[new_from - range.start..]);
            }
            let positions = self.declined.iter().map(|at| range.start + *at as usize);
            declined.extend(positions.filter(|at| *at >= new_from).map(|at| (first + at) as u32));
        }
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
        self.instruction_set.parse_f64(cells, point, &mut self.doubles, &mut self.declined);
        // A declined position holds an arbitrary double. Zero fits every type, so the loop below will not
        // decline the position a second time.
        for at in &self.declined {
            self.doubles[*at as usize] = 0.0;
        }
        let declined_by_kernel = self.declined.len();
        for (at, (slot, double)) in out.iter_mut().zip(&self.doubles).enumerate() {
            match narrow(*double) {
                Some(value) => *slot = value,
                None => self.declined.push(at as u32),
            }
        }
        if self.declined.len() > declined_by_kernel {
            self.declined.sort_unstable();
        }
    }
}

/// An element type that the number kernels can produce.
pub(crate) trait ParseInBulk: Element {
    /// Parses `cells` into `out`, and lists the declined positions in `parser.declined`, in order. Every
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
impl ParseInBulk for i64 {}
impl ParseInBulk for half::f16 {}

impl ParseInBulk for f32 {
    fn parse(parser: &mut KernelParser, cells: CellSpans, out: &mut [Self]) {
        parser.instruction_set.parse_f32(cells, parser.point, out, &mut parser.declined);
    }
}

impl ParseInBulk for f64 {
    fn parse(parser: &mut KernelParser, cells: CellSpans, out: &mut [Self]) {
        parser.instruction_set.parse_f64(cells, Some(parser.point), out, &mut parser.declined);
    }
}
