//! Learns quantiles, from all the training rows or from a sample of them.
//!
//! Each row has a *level*: the number of trailing zeros in a hash of its position among the training rows. So
//! each level has half the rows of the one below. The sample is the rows from the lowest level on at which
//! they are few enough, and depends on nothing but the rows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{Float32Type, Float64Type};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::learn::{Merge, Study, infinite_element};
use super::{FitMethod, Learned};
use crate::error::Result;
use crate::exec::random::combine;
use crate::features::floats_of;

/// The sample has at most this many values, unless that would leave it fewer than `MIN_ROWS` rows.
const MAX_VALUES: usize = 1 << 24;
const MIN_ROWS: usize = 10_000;
const MAX_ROWS: usize = 1_000_000;

/// The sampled rows of one piece of a block.
struct SampledRows {
    levels: Vec<u32>,
    /// One element after another, each with its value in every row.
    values: Vec<f64>,
    width: usize,
}

impl SampledRows {
    fn element(&self, at: usize) -> &[f64] {
        &self.values[at * self.levels.len()..][..self.levels.len()]
    }

    fn thin(&mut self, lowest: u32) {
        let kept: Vec<usize> = (0..self.levels.len()).filter(|row| self.levels[*row] >= lowest).collect();
        if kept.len() < self.levels.len() {
            let mut values = Vec::with_capacity(kept.len() * self.width);
            for element in (0..self.width).map(|at| self.element(at)) {
                values.extend(kept.iter().map(|row| element[*row]));
            }
            self.values = values;
            self.levels.retain(|level| *level >= lowest);
        }
    }
}

pub(super) struct RowSample {
    method: FitMethod,
    /// The lowest level that is kept so far. It only rises, so a lesson that sees an old one merely keeps too
    /// much.
    lowest_level: AtomicU32,
    /// The pieces, and how many rows they have.
    kept: Mutex<(Vec<SampledRows>, usize)>,
}

impl RowSample {
    pub fn new(method: FitMethod) -> Self {
        Self { method, lowest_level: AtomicU32::new(0), kept: Mutex::default() }
    }

    fn sample_of(&self, piece: &ArrayRef, first_row: u64) -> Result<SampledRows> {
        let lowest = self.lowest_level.load(Ordering::Relaxed);
        let with_level = |row: usize| (row, combine(0, first_row + row as u64).trailing_zeros());
        // A null tensor stays null. A null number is a missing value, as NaN is.
        let null_rows = piece.as_fixed_size_list_opt().and_then(Array::nulls);
        let is_kept = |(row, level): &(usize, u32)| {
            *level >= lowest && null_rows.is_none_or(|nulls| nulls.is_valid(*row))
        };
        let (rows, levels): (Vec<usize>, Vec<u32>) = (0..piece.len()).map(with_level).filter(is_kept).unzip();
        let (floats, width) = floats_of(piece)?;
        let mut values = Vec::with_capacity(rows.len() * width);
        for at in 0..width {
            match floats.as_primitive_opt::<Float32Type>().map(|own| own.values()) {
                Some(floats) => values.extend(rows.iter().map(|row| f64::from(floats[row * width + at]))),
                None => {
                    let floats = floats.as_primitive::<Float64Type>().values();
                    values.extend(rows.iter().map(|row| floats[row * width + at]));
                }
            }
        }
        Ok(SampledRows { levels, values, width })
    }

    fn add(&self, mut piece: SampledRows) {
        let (pieces, rows) = &mut *self.kept.lock();
        let max_rows = (MAX_VALUES / piece.width).clamp(MIN_ROWS, MAX_ROWS);
        piece.thin(self.lowest_level.load(Ordering::Relaxed));
        *rows += piece.levels.len();
        if pieces.is_empty() || !piece.levels.is_empty() {
            pieces.push(piece);
        }
        while *rows > max_rows {
            let lowest = self.lowest_level.fetch_add(1, Ordering::Relaxed) + 1;
            pieces.iter_mut().for_each(|piece| piece.thin(lowest));
            *rows = pieces.iter().map(|piece| piece.levels.len()).sum();
        }
    }
}

impl Study for RowSample {
    fn study(self: Arc<Self>, pieces: Vec<ArrayRef>, mut first_row: u64) -> Result<Merge> {
        let mut samples = Vec::new();
        for piece in pieces {
            samples.push(self.sample_of(&piece, first_row)?);
            first_row += piece.len() as u64;
        }
        Ok(Box::new(move || {
            samples.into_iter().for_each(|sample| self.add(sample));
            Ok(())
        }))
    }

    fn finish(&self) -> Result<Learned> {
        let (pieces, rows) = std::mem::take(&mut *self.kept.lock());
        let summary_of = |at: usize| {
            let sorted = sorted_without_nan(pieces.iter().flat_map(|piece| piece.element(at)), rows);
            match sorted.first().into_iter().chain(sorted.last()).all(|value| value.is_finite()) {
                true => Ok(summary(&self.method, &sorted, rows)),
                false => Err(infinite_element(at)),
            }
        };
        let summaries: Vec<Result<Vec<f64>>> = (0..pieces[0].width).into_par_iter().map(summary_of).collect();
        let summaries: Vec<Vec<f64>> = summaries.into_iter().collect::<Result<_>>()?;
        let each = |at: usize| summaries.iter().map(|own| own[at]).collect();
        Ok(match self.method {
            FitMethod::ImputeMedian => Learned::Fill(each(0)),
            FitMethod::StandardizeByQuartiles => Learned::Scaling { center: each(0), scale: each(1) },
            FitMethod::Bins(_) => Learned::Edges(summaries),
            _ => Learned::Quantiles(summaries),
        })
    }
}

/// Integers sort about twice as fast as floats do, so each value is sorted as one that has its order.
fn sorted_without_nan<'v>(values: impl Iterator<Item = &'v f64>, count: usize) -> Vec<f64> {
    let flip = |bits: i64| bits ^ ((bits >> 63).cast_unsigned() >> 1).cast_signed();
    let (mut keys, mut present) = (vec![0; count], 0);
    // A NaN is written too, and then written over, because a branch on it could not be foreseen.
    values.for_each(|value| {
        keys[present] = flip(value.to_bits().cast_signed());
        present += usize::from(!value.is_nan());
    });
    keys.truncate(present);
    keys.sort_unstable();
    keys.into_iter().map(|key| f64::from_bits(flip(key).cast_unsigned())).collect()
}

/// What `method` keeps of one element, which has the `sorted` values in `rows` rows. One with no value counts
/// as a constant 0.
fn summary(method: &FitMethod, sorted: &[f64], rows: usize) -> Vec<f64> {
    let sorted = if sorted.is_empty() { &[0.0] } else { sorted };
    match method {
        FitMethod::Bins(bins) => inner_edges(sorted, *bins),
        FitMethod::Quantiles { knots, .. } => {
            let knots = rows.clamp(1, *knots);
            // scikit-learn goes through percentages. Their rounding decides whether a knot equals a value
            // that repeats.
            (0..knots).map(|knot| quantile(sorted, knot_level(knot, knots) * 100.0 / 100.0)).collect()
        }
        _ => {
            let spread = quantile(sorted, 0.75) - quantile(sorted, 0.25);
            vec![quantile(sorted, 0.5), if spread.is_normal() { spread } else { 1.0 }]
        }
    }
}

/// The share of the values that lies below this knot, as numpy's `linspace` gives it.
fn knot_level(knot: usize, knots: usize) -> f64 {
    if knot + 1 == knots { 1.0 } else { knot as f64 * (1.0 / (knots - 1) as f64) }
}

/// Interpolates between the two nearest values, from the nearer of them, as numpy does by default.
fn quantile(sorted: &[f64], level: f64) -> f64 {
    let position = (sorted.len() - 1) as f64 * level;
    let (below, above, weight) =
        (sorted[position as usize], sorted[position.ceil() as usize], position.fract());
    if weight < 0.5 { below + (above - below) * weight } else { above - (above - below) * (1.0 - weight) }
}

/// The edges between bins of equal counts, as `KBinsDiscretizer` chooses them. A bin of no width is left out.
fn inner_edges(sorted: &[f64], bins: usize) -> Vec<f64> {
    let edge = |bin: usize| {
        let (rank, last) = (sorted.len() * bin / bins, sorted.len() - 1);
        match (sorted.len() * bin).is_multiple_of(bins) {
            true => sorted[rank.saturating_sub(1)].midpoint(sorted[rank.min(last)]),
            false => sorted[rank],
        }
    };
    let mut edges: Vec<f64> = (0..=bins).map(edge).collect();
    edges.dedup();
    edges.get(1..edges.len() - 1).unwrap_or_default().to_vec()
}
