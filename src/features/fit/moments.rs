//! Counts, means, variances and ranges, which can be computed in blocks of rows and then merged.

use colfeed_tensor::{Element, InstructionSet};

/// Statistics of each element of a row. NaN is a missing value, and is not counted.
#[derive(Clone, Default)]
pub(super) struct Moments {
    /// How many rows there were, with or without values.
    rows: f64,
    pub count: Vec<f64>,
    /// The mean is `origin + shift`. Apart, they keep digits that a large mean would lose.
    origin: Vec<f64>,
    shift: Vec<f64>,
    /// The sum of squared deviations from the mean.
    pub squares: Vec<f64>,
    pub min: Vec<f64>,
    pub max: Vec<f64>,
}

/// The sums of one block of rows. They are of deviations from each element's first value, and not of the
/// values themselves, which keeps the variance precise when the mean is large.
pub(super) struct BlockSums {
    rows: usize,
    origin: Vec<f64>,
    /// The elements that have had no value yet, and so have no origin.
    unseen: Vec<usize>,
    count: Vec<f64>,
    sum: Vec<f64>,
    squares: Vec<f64>,
    min: Vec<f64>,
    max: Vec<f64>,
}

impl BlockSums {
    pub fn new(width: usize) -> Self {
        let zeros = || vec![0.0; width];
        Self {
            rows: 0,
            origin: zeros(),
            unseen: (0..width).collect(),
            count: zeros(),
            sum: zeros(),
            squares: zeros(),
            min: vec![f64::INFINITY; width],
            max: vec![f64::NEG_INFINITY; width],
        }
    }

    /// Adds `rows` of the row-major `values`.
    pub fn add<T: Element>(&mut self, values: &[T], rows: &[usize], track_extremes: bool) {
        let width = self.origin.len();
        self.rows += rows.len();
        InstructionSet::best().vectorise(
            #[inline(always)]
            || {
                for row in rows.iter().map(|row| &values[row * width..][..width]) {
                    if !self.unseen.is_empty() {
                        self.find_origins(row);
                    }
                    add_row(row, &self.origin, &mut self.count, &mut self.sum, &mut self.squares);
                    if track_extremes {
                        widen_ranges(row, &mut self.min, &mut self.max);
                    }
                }
            },
        );
    }

    fn find_origins<T: Element>(&mut self, row: &[T]) {
        self.unseen.retain(|at| {
            self.origin[*at] = row[*at].to_f64();
            self.origin[*at].is_nan()
        });
    }

    pub fn finish(self) -> Moments {
        let Self { rows, mut origin, count, sum, mut squares, min, max, unseen } = self;
        unseen.into_iter().for_each(|at| origin[at] = 0.0);
        let shift: Vec<f64> = sum.iter().zip(&count).map(|(sum, count)| sum / count.max(1.0)).collect();
        for at in 0..count.len() {
            squares[at] = (squares[at] - sum[at] * shift[at]).abs();
        }
        Moments { rows: rows as f64, count, origin, shift, squares, min, max }
    }
}

/// The slices are separate arguments, which tells the compiler that they do not overlap.
#[inline(always)]
fn add_row<T: Element>(row: &[T], origin: &[f64], count: &mut [f64], sum: &mut [f64], squares: &mut [f64]) {
    let totals = count.iter_mut().zip(sum).zip(squares);
    for ((value, origin), ((count, sum), squares)) in row.iter().zip(origin).zip(totals) {
        let is_missing = value.to_f64().is_nan();
        let deviation = if is_missing { 0.0 } else { value.to_f64() - origin };
        *count += if is_missing { 0.0 } else { 1.0 };
        *sum += deviation;
        *squares += deviation * deviation;
    }
}

#[inline(always)]
fn widen_ranges<T: Element>(row: &[T], min: &mut [f64], max: &mut [f64]) {
    for (value, (min, max)) in row.iter().map(|value| value.to_f64()).zip(min.iter_mut().zip(max)) {
        *min = if value < *min { value } else { *min };
        *max = if value > *max { value } else { *max };
    }
}

impl Moments {
    /// An element that has had no value gets 0.
    pub fn means(&self) -> Vec<f64> {
        self.origin.iter().zip(&self.shift).map(|(origin, shift)| origin + shift).collect()
    }

    /// Adds the statistics of more rows, by Chan's formula.
    pub fn merge(&mut self, later: Self) {
        if self.count.is_empty() {
            *self = later;
            return;
        }
        self.rows += later.rows;
        for at in (0..later.count.len()).filter(|at| later.count[*at] > 0.0) {
            let share = later.count[at] / (self.count[at] + later.count[at]);
            if self.count[at] == 0.0 {
                self.origin[at] = later.origin[at];
            }
            let difference = (later.origin[at] - self.origin[at]) + (later.shift[at] - self.shift[at]);
            self.shift[at] += difference * share;
            self.squares[at] += later.squares[at] + difference * (difference * self.count[at] * share);
            self.count[at] += later.count[at];
            self.min[at] = self.min[at].min(later.min[at]);
            self.max[at] = self.max[at].max(later.max[at]);
        }
    }

    /// The statistics that the same rows have once each missing value is replaced by its element's `fill`.
    pub fn filled_with(&self, fill: Vec<f64>) -> Self {
        let mut filled = self.clone();
        filled.merge(Self {
            rows: 0.0,
            count: self.count.iter().map(|count| self.rows - count).collect(),
            squares: vec![0.0; fill.len()],
            min: fill.clone(),
            max: fill.clone(),
            shift: vec![0.0; fill.len()],
            origin: fill,
        });
        filled
    }
}
