//! Learns quantiles, from all the training rows or from a sample of them.
//!
//! Each row has a *level*: the number of trailing zeros in a hash of its position among the training rows. So
//! each level has half the rows of the one below. The sample is the rows from the lowest level on at which
//! they are few enough, and depends on nothing but the rows.

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{Float32Type, Float64Type};
use colfeed_tensor::prefetch_lines;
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

/// About this many elements lie in one line of the CPU's cache, so they are taken out of the rows together.
const ELEMENTS_AT_ONCE: usize = 16;
/// That skips through memory, so the CPU is told this many rows early what will be read.
const ROWS_AHEAD: usize = 16;

/// The sampled rows of one piece of a block.
struct SampledRows {
    levels: Vec<u32>,
    /// The bytes of one row after another, as floats or as doubles.
    bytes: Vec<u8>,
    is_single: bool,
    width: usize,
}

impl SampledRows {
    fn row_bytes(&self) -> usize {
        self.width * if self.is_single { size_of::<f32>() } else { size_of::<f64>() }
    }

    /// Keeps those of the rows in `bytes` that have a level of at least `lowest`.
    fn keep(&mut self, bytes: &[u8], levels: impl Iterator<Item = Option<u32>> + Clone, lowest: u32) {
        let levels = levels.map(|level| level.filter(|level| *level >= lowest));
        self.levels = levels.clone().flatten().collect();
        self.bytes = Vec::with_capacity(self.levels.len() * self.row_bytes());
        for (row, _) in bytes.chunks_exact(self.row_bytes()).zip(levels).filter(|(_, level)| level.is_some())
        {
            self.bytes.extend_from_slice(row);
        }
    }

    fn thin(&mut self, lowest: u32) {
        if self.levels.iter().any(|level| *level < lowest) {
            let (bytes, levels) = (take(&mut self.bytes), take(&mut self.levels));
            self.keep(&bytes, levels.iter().copied().map(Some), lowest);
        }
    }

    /// Adds each row's values, from the element `first` on, to one of `elements` each.
    fn copy_to(&self, first: usize, elements: &mut [SortKeys]) {
        let (row_bytes, value_bytes) = (self.row_bytes(), self.row_bytes() / self.width);
        for (at, row) in self.bytes.chunks_exact(row_bytes).enumerate() {
            if let Some(ahead) = self.bytes.get((at + ROWS_AHEAD) * row_bytes + first * value_bytes..) {
                prefetch_lines(&ahead[..ahead.len().min(elements.len() * value_bytes)]);
            }
            if self.is_single {
                let values = elements.iter_mut().zip(&row.as_chunks().0[first..]);
                values.for_each(|(keys, value)| keys.add(f32::from_ne_bytes(*value).into()));
            } else {
                let values = elements.iter_mut().zip(&row.as_chunks().0[first..]);
                values.for_each(|(keys, value)| keys.add(f64::from_ne_bytes(*value)));
            }
        }
    }
}

/// One element's values but NaN. Integers sort about twice as fast as floats do, so each is kept as one that has
/// its order.
struct SortKeys {
    keys: Vec<i64>,
    count: usize,
}

impl SortKeys {
    /// It is its own inverse.
    fn flip(bits: i64) -> i64 {
        bits ^ ((bits >> 63).cast_unsigned() >> 1).cast_signed()
    }

    /// A NaN is written too, and then written over, because a branch on it could not be foreseen.
    #[inline]
    fn add(&mut self, value: f64) {
        self.keys[self.count] = Self::flip(value.to_bits().cast_signed());
        self.count += usize::from(!value.is_nan());
    }

    fn sorted(mut self) -> Vec<f64> {
        self.keys.truncate(self.count);
        self.keys.sort_unstable();
        self.keys.into_iter().map(|key| f64::from_bits(Self::flip(key).cast_unsigned())).collect()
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
        // A null tensor stays null. A null number is a missing value, as NaN is.
        let null_rows = piece.as_fixed_size_list_opt().and_then(Array::nulls);
        let level_of = |row: usize| {
            let level = combine(0, first_row + row as u64).trailing_zeros();
            null_rows.is_none_or(|nulls| nulls.is_valid(row)).then_some(level)
        };
        let (floats, width) = floats_of(piece)?;
        let singles = floats.as_primitive_opt::<Float32Type>().map(|own| own.values().inner());
        let bytes = singles.unwrap_or_else(|| floats.as_primitive::<Float64Type>().values().inner());
        let mut sample =
            SampledRows { levels: Vec::new(), bytes: Vec::new(), is_single: singles.is_some(), width };
        sample.keep(bytes, (0..piece.len()).map(level_of), lowest);
        Ok(sample)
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
        let (pieces, rows) = take(&mut *self.kept.lock());
        let summary_of = |(keys, at): (SortKeys, usize)| {
            let sorted = keys.sorted();
            match sorted.first().into_iter().chain(sorted.last()).all(|value| value.is_finite()) {
                true => Ok(summary(&self.method, &sorted, rows)),
                false => Err(infinite_element(at)),
            }
        };
        let width = pieces[0].width;
        let group = (width / (4 * rayon::current_num_threads())).clamp(1, ELEMENTS_AT_ONCE);
        let summaries_from = |first: usize| {
            let no_keys = |_| SortKeys { keys: vec![0; rows], count: 0 };
            let mut elements: Vec<SortKeys> = (first..width.min(first + group)).map(no_keys).collect();
            pieces.iter().for_each(|piece| piece.copy_to(first, &mut elements));
            elements.into_iter().zip(first..).map(summary_of)
        };
        let firsts = (0..width).into_par_iter().step_by(group);
        let summaries: Vec<Result<Vec<f64>>> = firsts.flat_map_iter(summaries_from).collect();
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
