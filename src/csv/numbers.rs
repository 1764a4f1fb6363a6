//! Parses a set of columns, for the rows of one step, into row-major numbers.

use std::ops::Range;

use super::index::Index;
use super::simd::{Cells, Kernels};
use super::{Delimiter, Dialect};
use crate::tensor::{Dtype, Element, Entry, parse_number, round_to_half};

/// Columns of a file, in the order of their elements.
#[derive(Clone, Debug)]
pub(super) struct Selection {
    pub columns: Vec<usize>,
    runs: Vec<Range<usize>>,
}

impl Selection {
    pub fn new(columns: Vec<usize>) -> Self {
        let runs = columns.chunk_by(|left, right| left + 1 == *right);
        let runs = runs.map(|run| run[0]..run[0] + run.len()).collect();
        Self { columns, runs }
    }
}

/// The kernels' working space. One serves all the outputs of a chunk.
pub(super) struct Numbers {
    kernels: Kernels,
    point: u8,
    skips_a_space: bool,
    before: Vec<u32>,
    after: Vec<u32>,
    doubles: Vec<f64>,
    /// Positions in the last output that the kernels left unparsed, in order.
    pub declined: Vec<u32>,
}

impl Numbers {
    pub fn new(dialect: &Dialect, kernels: Kernels) -> Self {
        // The kernels would take a null spelling such as -999 for a number.
        let numeric_null = (dialect.nulls.iter().flatten()).any(|null| {
            parse_number::<f64>(null.replace(',', ".").as_bytes()) != Entry::NotANumber
                && null.contains(|c: char| c.is_ascii_digit())
        });
        Self {
            kernels: if numeric_null { Kernels::Portable } else { kernels },
            point: dialect.decimal,
            skips_a_space: dialect.delimiter == Delimiter::Spaces,
            before: Vec::new(),
            after: Vec::new(),
            doubles: Vec::new(),
            declined: Vec::new(),
        }
    }

    /// Fills `out`, but for the positions that it lists in `declined`.
    pub fn parse<T: Parse>(&mut self, index: &Index, selection: &Selection, out: &mut [T]) {
        self.gather(index, selection);
        self.declined.clear();
        T::parse(self, index.text(), out);
    }

    /// Whether the cell at this position of the last output has nothing in it.
    #[inline]
    pub fn is_empty(&self, at: usize) -> bool {
        self.before[at] + 1 == self.after[at]
    }

    fn gather(&mut self, index: &Index, selection: &Selection) {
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
        let padded = self.before.last().is_some_and(|before| text[*before as usize + 1] == b' ');
        if padded || self.skips_a_space {
            for (before, after) in self.before.iter_mut().zip(&self.after) {
                while *before + 1 < *after && text[*before as usize + 1] == b' ' {
                    *before += 1;
                }
            }
        }
        if index.has_quotes {
            for (before, after) in self.before.iter_mut().zip(&mut self.after) {
                // A cell that opens a quote also closes it, so the two are different bytes.
                let quoted = (text[*before as usize + 1] == b'"') & (text[*after as usize - 1] == b'"');
                *before += u32::from(quoted);
                *after -= u32::from(quoted);
            }
        }
    }

    /// For the types that have no kernel of their own.
    fn through_f64<T: Element>(&mut self, text: &[u8], out: &mut [T], narrow: impl Fn(f64) -> Option<T>) {
        self.doubles.resize(out.len(), 0.0);
        let cells = Cells { text, before: &self.before, after: &self.after };
        let point = T::DTYPE.is_float().then_some(self.point);
        self.kernels.parse_f64(cells, point, &mut self.doubles, &mut self.declined);
        // A declined position holds any double at all. Zero narrows, so it is not listed twice.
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

pub(super) trait Parse: Element {
    fn parse(numbers: &mut Numbers, text: &[u8], out: &mut [Self]) {
        numbers.through_f64(text, out, |double| match Self::from_float(double) {
            // The slow path has the text, which settles a tie and shows a lost integer.
            Entry::Value(_)
                if Self::DTYPE == Dtype::Float16 && (round_to_half(double).1 || double.abs() > 2048.0) =>
            {
                None
            }
            Entry::Value(value) => Some(value),
            _ => None,
        });
    }
}

impl Parse for u8 {}
impl Parse for i32 {}
impl Parse for i64 {}
impl Parse for half::f16 {}

impl Parse for f32 {
    fn parse(numbers: &mut Numbers, text: &[u8], out: &mut [Self]) {
        let Numbers { kernels, point, before, after, declined, .. } = numbers;
        kernels.parse_f32(Cells { text, before, after }, *point, out, declined);
    }
}

impl Parse for f64 {
    fn parse(numbers: &mut Numbers, text: &[u8], out: &mut [Self]) {
        let Numbers { kernels, point, before, after, declined, .. } = numbers;
        kernels.parse_f64(Cells { text, before, after }, Some(*point), out, declined);
    }
}
