//! Learns statistics and vocabularies from rows.
//!
//! Rows are accumulated strictly in order, so the result is the same to the last bit whatever the number of
//! threads, wherever batches end, and whatever rows of other splits lie between.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use colfeed_tensor::Element;

use super::Learned;
use crate::error::{Error, Result};
use crate::features::{Texts, floats_of};

/// What a fitted call has to learn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FitMethod {
    /// The center is the mean, and the scale is the standard deviation.
    Standardize,
    /// The center is the mean, and the scale is the range.
    StandardizeByRange,
    /// The center is the minimum, and the scale is the range.
    MinMax,
    /// The mean, to replace missing values with.
    Impute,
    /// The texts that occur at least `min_count` times, or the `max_size` most frequent of them.
    Vocabulary { min_count: u64, max_size: Option<usize> },
}

/// Accumulates the input of one call during a fit pass.
pub(crate) struct Learner {
    method: FitMethod,
    /// How many rows it has been given.
    pub rows: u64,
    moments: Moments,
    /// How often each text has occurred. A vocabulary uses this, and the other methods use `moments`.
    counts: HashMap<String, u64>,
}

impl Learner {
    pub fn new(method: FitMethod) -> Self {
        Self { method, rows: 0, moments: Moments::default(), counts: HashMap::new() }
    }

    /// Learns from one batch. `rows` are the positions in `column` to learn from.
    pub fn add(&mut self, column: &ArrayRef, rows: &[usize]) -> Result<()> {
        self.rows += rows.len() as u64;
        if let FitMethod::Vocabulary { .. } = self.method {
            let texts = Texts::of(column)?;
            for text in rows.iter().flat_map(|row| texts.in_row(*row)).flatten() {
                match self.counts.get_mut(text) {
                    Some(count) => *count += 1,
                    None => {
                        self.counts.insert(text.to_owned(), 1);
                    }
                }
            }
            return Ok(());
        }
        let (values, width) = floats_of(column)?;
        let rows = rows.iter().copied().filter(|row| column.is_valid(*row));
        let track_extremes = match self.method {
            FitMethod::StandardizeByRange | FitMethod::MinMax => true,
            FitMethod::Standardize | FitMethod::Impute | FitMethod::Vocabulary { .. } => false,
        };
        match values.data_type() {
            DataType::Float32 => {
                self.moments.add(values.as_primitive::<Float32Type>().values(), width, rows, track_extremes)
            }
            _ => self.moments.add(values.as_primitive::<Float64Type>().values(), width, rows, track_extremes),
        }
        Ok(())
    }

    /// Fails if a statistic is not finite. An element that never had a value gets the center 0 and the
    /// scale 1.
    pub fn finish(mut self) -> Result<Learned> {
        if let FitMethod::Vocabulary { min_count, max_size } = self.method {
            let mut kept: Vec<(String, u64)> =
                self.counts.into_iter().filter(|(_, count)| *count >= min_count).collect();
            // Keep the most frequent texts, with ties broken by text. Then give out the ids in text order.
            kept.sort_unstable_by(|one, other| other.1.cmp(&one.1).then_with(|| one.0.cmp(&other.0)));
            kept.truncate(max_size.unwrap_or(usize::MAX));
            kept.sort_unstable();
            return Ok(Learned::Vocabulary(kept.into_iter().map(|(text, _)| text).collect()));
        }
        self.moments.close_block();
        let Moments { count, mean, squares, min, max, .. } = self.moments;
        let elements = 0..count.len();
        let deviations = || elements.clone().map(|at| (squares[at] / count[at]).sqrt()).collect();
        let ranges = || elements.clone().map(|at| max[at] - min[at]).collect();
        let (centers, spreads): (&[f64], Option<Vec<f64>>) = match self.method {
            FitMethod::Standardize => (&mean, Some(deviations())),
            FitMethod::StandardizeByRange => (&mean, Some(ranges())),
            FitMethod::MinMax => (&min, Some(ranges())),
            FitMethod::Impute => (&mean, None),
            FitMethod::Vocabulary { .. } => unreachable!("a vocabulary was returned above"),
        };
        let seen = |at: usize| count[at] > 0.0;
        let finite = |at: usize| {
            mean[at].is_finite() && spreads.as_ref().is_none_or(|spreads| spreads[at].is_finite())
        };
        if let Some(at) = (0..count.len()).find(|at| seen(*at) && !finite(*at)) {
            return Err(Error::data(format!(
                "element {} is infinite in some row. Drop such rows with WHERE, or bound it with least() and greatest()",
                at + 1
            )));
        }
        let center = elements.clone().map(|at| if seen(at) { centers[at] } else { 0.0 }).collect();
        let Some(spreads) = spreads else {
            return Ok(Learned::Fill(center));
        };
        // As in scikit-learn, a constant is only shifted, which makes it 0.
        let scale =
            elements.map(|at| if seen(at) && spreads[at].is_normal() { spreads[at] } else { 1.0 }).collect();
        Ok(Learned::Scaling { center, scale })
    }
}

/// Running statistics for each element of a row. NaN is a missing value, and is not counted.
///
/// Within a block of rows, deviations from the mean of the earlier blocks are summed, which vectorises.
/// Blocks are then merged by Chan's formula. Summing deviations, and not the values themselves, keeps the
/// variance precise when the mean is large.
#[derive(Default)]
struct Moments {
    count: Vec<f64>,
    mean: Vec<f64>,
    /// The sum of squared deviations from `mean`.
    squares: Vec<f64>,
    min: Vec<f64>,
    max: Vec<f64>,
    /// The elements that have had no value yet. The first value of each becomes its initial mean.
    unseen: Vec<usize>,
    /// How many rows the open block has. The fields below are its totals, which `close_block` merges.
    block_rows: usize,
    block_missing: Vec<f64>,
    block_sum: Vec<f64>,
    block_squares: Vec<f64>,
}

impl Moments {
    const BLOCK_ROWS: usize = 1024;

    fn add<T: Element>(
        &mut self,
        values: &[T],
        width: usize,
        rows: impl Iterator<Item = usize>,
        track_extremes: bool,
    ) {
        if self.count.is_empty() {
            for zeros in [
                &mut self.count,
                &mut self.mean,
                &mut self.squares,
                &mut self.block_missing,
                &mut self.block_sum,
                &mut self.block_squares,
            ] {
                *zeros = vec![0.0; width];
            }
            self.min = vec![f64::INFINITY; width];
            self.max = vec![f64::NEG_INFINITY; width];
            self.unseen = (0..width).collect();
        }
        for row in rows.map(|row| &values[row * width..][..width]) {
            self.unseen.retain(|at| {
                let value = row[*at].to_f64();
                self.mean[*at] = if value.is_nan() { 0.0 } else { value };
                value.is_nan()
            });
            let mut any_missing = false;
            let sums = self.block_sum.iter_mut().zip(&mut self.block_squares);
            for ((value, mean), (sum, squares)) in row.iter().zip(&self.mean).zip(sums) {
                let missing = value.to_f64().is_nan();
                let deviation = if missing { 0.0 } else { value.to_f64() - mean };
                *sum += deviation;
                *squares += deviation * deviation;
                any_missing |= missing;
            }
            if any_missing {
                self.block_missing
                    .iter_mut()
                    .zip(row)
                    .for_each(|(count, value)| *count += f64::from(value.to_f64().is_nan()));
            }
            if track_extremes {
                for (value, (min, max)) in
                    row.iter().map(|value| value.to_f64()).zip(self.min.iter_mut().zip(&mut self.max))
                {
                    *min = if value < *min { value } else { *min };
                    *max = if value > *max { value } else { *max };
                }
            }
            self.block_rows += 1;
            if self.block_rows == Self::BLOCK_ROWS {
                self.close_block();
            }
        }
    }

    /// Merges the open block into `count`, `mean` and `squares`, and starts an empty one.
    fn close_block(&mut self) {
        use std::mem::take;
        let rows = take(&mut self.block_rows) as f64;
        for at in 0..self.count.len() {
            self.count[at] += rows - take(&mut self.block_missing[at]);
            let (sum, count) = (take(&mut self.block_sum[at]), self.count[at].max(1.0));
            self.mean[at] += sum / count;
            self.squares[at] += (take(&mut self.block_squares[at]) - sum * sum / count).abs();
        }
    }
}
