//! Finds the place of each value of a tensor among its element's sorted values, for quantiles and bins.
//!
//! Each step is a loop of its own with no branch that depends on a value, because the CPU cannot foresee those.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{Float32Type, Float64Type};
use colfeed_tensor::{Element, InstructionSet, primitive};

use super::floats_of;
use crate::error::{Error, Result};
use crate::exec::RunContext;

/// This many searches take their steps together, so that the CPU can work on them all at once.
const SEARCHES: usize = 8;
/// An element is done in blocks of this many rows, which stay in the CPU's nearest cache from step to step.
const BLOCK_ROWS: usize = 512;

/// Gives each value a bucket, which never falls as the value rises. It takes the leading bits of a float, so it
/// is like the logarithm of the value's distance from `least`, plus `offset`. A large offset makes it nearly linear.
#[derive(Clone, Copy)]
struct Buckets {
    least: f64,
    offset: f32,
    dropped_bits: u32,
    last: u32,
}

impl Buckets {
    #[inline(always)]
    fn of(self, value: f64) -> u32 {
        let distance = (value - self.least) as f32;
        let shifted = if distance > 0.0 { distance + self.offset } else { self.offset };
        ((shifted.to_bits() - self.offset.to_bits()) >> self.dropped_bits).min(self.last)
    }
}

/// Rising values, with a table that spares a binary search most of its steps.
pub(super) struct SortedValues {
    pub values: Arc<[f64]>,
    buckets: Buckets,
    /// For each bucket, where a search starts. It then has to look at no more than `window` values.
    starts: Vec<u32>,
    window: usize,
}

impl SortedValues {
    /// Tries scales from the linear to the logarithmic, and keeps the one whose fullest bucket is smallest.
    pub fn new(values: Arc<[f64]>) -> Self {
        let (least, greatest) =
            values.first().zip(values.last()).map_or((0.0, 0.0), |(one, other)| (*one, *other));
        let with_offset = |halvings: i32| {
            let offset = (((greatest - least) * 0.5f64.powi(halvings)) as f32).max(f32::MIN_POSITIVE);
            let finest = Buckets { least, offset, dropped_bits: 0, last: u32::MAX };
            let dropped_bits = (finest.of(greatest) / (values.len() as u32 + 1) + 1).ilog2();
            let buckets = Buckets { dropped_bits, last: finest.of(greatest) >> dropped_bits, ..finest };
            let together = values.chunk_by(|one, next| buckets.of(*one) == buckets.of(*next));
            (together.map(<[f64]>::len).max().unwrap_or(0), buckets)
        };
        let (window, buckets) =
            [0, 6, 12, 18].map(with_offset).into_iter().min_by_key(|own| own.0).expect("four");
        let mut starts = Vec::with_capacity(buckets.last as usize + 1);
        for (at, value) in values.iter().enumerate() {
            starts.resize(
                starts.len().max(buckets.of(*value) as usize + 1),
                at.min(values.len() - window) as u32,
            );
        }
        starts.resize(buckets.last as usize + 1, 0);
        Self { values, buckets, starts, window }
    }

    /// For each of `sought`, how many of the values are not above it.
    #[inline(always)]
    fn counts_not_above(&self, sought: &[f64; SEARCHES]) -> [u32; SEARCHES] {
        let (values, starts) = (&self.values[..], &self.starts[..]);
        let mut counts = [0; SEARCHES];
        for (count, value) in counts.iter_mut().zip(sought) {
            *count = starts[self.buckets.of(*value) as usize] as usize;
        }
        let mut size = self.window;
        while size > 0 {
            let half = size.div_ceil(2);
            for (count, value) in counts.iter_mut().zip(sought) {
                *count = select_unpredictable(values[*count + half - 1] <= *value, *count + half, *count);
            }
            size -= half;
        }
        counts.map(|count| count as u32)
    }
}

/// What to make of each value of a tensor, once its place is known.
pub(super) trait RankMap {
    fn sorted(&self, element: usize) -> Option<&SortedValues>;
    /// The result for NaN.
    fn missing(&self, element: usize) -> f64;
    /// Replaces each of `values` by its result. `counts` says how many sorted values are not above each.
    fn apply(&self, element: usize, values: &mut [f64], counts: &[u32]);
}

/// Applies `map` to each value of `input`, and returns the elements of the result.
pub(super) fn map_ranks<T: Element>(
    input: &ArrayRef,
    map: &impl RankMap,
    run: &RunContext,
    convert: impl Fn(f64) -> T + Copy,
) -> Result<ArrayRef> {
    let (floats, width) = floats_of(input)?;
    if (0..width).any(|element| map.sorted(element).is_none()) {
        return Err(Error::data(format!("the fit has fewer values a row than its input's {width}")));
    }
    let mut out = run.pool.buffer::<T>(floats.len())?;
    match floats.as_primitive_opt::<Float32Type>() {
        Some(singles) => map_rows(singles.values(), width, map, &mut out, convert),
        None => map_rows(floats.as_primitive::<Float64Type>().values(), width, map, &mut out, convert),
    }
    Ok(primitive(out.freeze(floats.len())))
}

fn map_rows<F: Copy + Default + Into<f64>, T: Copy>(
    input: &[F],
    width: usize,
    map: &impl RankMap,
    out: &mut [T],
    convert: impl Fn(f64) -> T,
) {
    let (mut column, mut results) = ([F::default(); BLOCK_ROWS], [convert(0.0); BLOCK_ROWS]);
    let (mut rows, mut values, mut counts) = ([0u16; BLOCK_ROWS], [0.0; BLOCK_ROWS], [0; BLOCK_ROWS]);
    InstructionSet::best().vectorise(
        #[inline(always)]
        || {
            for (input, out) in input.chunks(BLOCK_ROWS * width).zip(out.chunks_mut(BLOCK_ROWS * width)) {
                let length = input.len() / width;
                for element in 0..width {
                    let sorted = map.sorted(element).expect("the caller has checked that");
                    column
                        .iter_mut()
                        .zip(input.chunks_exact(width))
                        .for_each(|(own, row)| *own = row[element]);
                    // A NaN is written too, and then written over.
                    let mut present = 0;
                    for (row, value) in column[..length].iter().map(|own| (*own).into()).enumerate() {
                        (rows[present % BLOCK_ROWS], values[present % BLOCK_ROWS]) = (row as u16, value);
                        present += usize::from(!f64::is_nan(value));
                    }
                    let groups = values.as_chunks().0.iter().zip(counts.as_chunks_mut().0);
                    for (values, counts) in groups.take(present.div_ceil(SEARCHES)) {
                        *counts = sorted.counts_not_above(values);
                    }
                    map.apply(element, &mut values[..present], &counts[..present]);
                    results[..length].fill(convert(map.missing(element)));
                    for (row, result) in rows.iter().zip(&values[..present]) {
                        results[usize::from(*row) % BLOCK_ROWS] = convert(*result);
                    }
                    out.chunks_exact_mut(width).zip(&results).for_each(|(row, own)| row[element] = *own);
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn numbers() -> impl Strategy<Value = f64> + Clone {
        let any = (0..=u64::MAX).prop_map(f64::from_bits).prop_filter("finite", |own| own.is_finite());
        prop_oneof![any, -3.0..3.0, (-3..3).prop_map(f64::from), Just(-0.0)]
    }

    proptest! {
        #[test]
        fn the_table_finds_what_a_plain_search_does(
            mut values in prop::collection::vec(numbers(), 0..60),
            bound in prop_oneof![Just(5.0), Just(f64::MAX)],
            others in prop::collection::vec(numbers(), 20),
        ) {
            values.retain(|value| value.abs() <= bound);
            values.sort_by(f64::total_cmp);
            let sorted = SortedValues::new(values.clone().into());
            for sought in values.iter().chain(&others).chain(&[f64::INFINITY, f64::NEG_INFINITY]) {
                let expected = values.partition_point(|value| value <= sought) as u32;
                prop_assert_eq!(sorted.counts_not_above(&[*sought; SEARCHES]), [expected; SEARCHES]);
            }
        }
    }
}
