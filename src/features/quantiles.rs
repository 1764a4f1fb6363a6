//! Applies what `quantile_transform` and `bucketize` have learned. Both look each value up among its
//! element's sorted ones.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use colfeed_tensor::{Dtype, Element, InstructionSet, TensorType, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::inverse::{Step, UndoArguments, Undoing, spread, then};
use super::normal::{share_below, to_normal_quantiles};
use super::{ElementOrigin, FunctionKernel, IdSpace, Timing, call, floats_of};
use crate::error::{Error, Result};
use crate::exec::RunContext;

/// This many searches take their steps together, so that the CPU can work on them all at once.
const SEARCHES: usize = 8;
/// As in scikit-learn, a normal output stays within the quantiles of this probability, which are about 5.2
/// either way.
const LEAST_PROBABILITY: f64 = 1e-7;

/// How many values get their knots looked up at a time.
const LANES: usize = 64;
/// An element is done in blocks of this many rows, which stay in the CPU's nearest cache from step to step.
const BLOCK_ROWS: usize = 512;

/// What to make of each value of a tensor, once its place among its element's sorted values is known.
trait RankMap {
    fn sorted(&self, element: usize) -> Option<&[f64]>;
    /// The result for NaN.
    fn missing(&self, element: usize) -> f64;
    /// Replaces each of `values` by its result. `counts` says how many sorted values are not above each.
    fn apply(&self, element: usize, values: &mut [f64], counts: &[u32]);
}

/// Applies `map` to each value of `input`. Each step is a loop of its own with no branch that depends on a value,
/// because the CPU cannot foresee which are missing.
fn map_ranks<T: Element>(
    input: &ArrayRef,
    map: &impl RankMap,
    run: &RunContext,
    convert: impl Fn(f64) -> T,
) -> Result<ArrayRef> {
    let (floats, width) = floats_of(input)?;
    let (singles, doubles) =
        (floats.as_primitive_opt::<Float32Type>(), floats.as_primitive_opt::<Float64Type>());
    let (singles, doubles) =
        (singles.map(|own| &own.values()[..]), doubles.map_or(&[][..], |own| own.values()));
    let mut out = run.pool.buffer::<T>(floats.len())?;
    let (mut places, mut values, mut counts) = ([0; BLOCK_ROWS], [0.0; BLOCK_ROWS], [0; BLOCK_ROWS]);
    for element in 0..width {
        let sorted = map
            .sorted(element)
            .ok_or_else(|| Error::data(format!("the fit has fewer values a row than its input's {width}")))?;
        let missing = convert(map.missing(element));
        InstructionSet::best().vectorise(
            #[inline(always)]
            || {
                for first in (0..input.len()).step_by(BLOCK_ROWS) {
                    let mut present = 0;
                    for place in (first..input.len().min(first + BLOCK_ROWS)).map(|row| row * width + element)
                    {
                        let value = singles.map_or_else(|| doubles[place], |own| own[place].into());
                        (places[present], values[present], out[place]) = (place, value, missing);
                        present += usize::from(!value.is_nan());
                    }
                    let groups = values.as_chunks().0.iter().zip(counts.as_chunks_mut().0);
                    for (values, counts) in groups.take(present.div_ceil(SEARCHES)) {
                        *counts = counts_not_above(sorted, values).map(|count| count as u32);
                    }
                    map.apply(element, &mut values[..present], &counts[..present]);
                    for (place, result) in places.iter().zip(&values[..present]) {
                        out[*place] = convert(*result);
                    }
                }
            },
        );
    }
    Ok(primitive(out.freeze(floats.len())))
}

#[inline(always)]
fn counts_not_above(sorted: &[f64], values: &[f64; SEARCHES]) -> [usize; SEARCHES] {
    let (mut counts, mut size) = ([0; SEARCHES], sorted.len());
    while size > 0 {
        let half = size.div_ceil(2);
        for (count, value) in counts.iter_mut().zip(values) {
            *count = select_unpredictable(sorted[*count + half - 1] <= *value, *count + half, *count);
        }
        size -= half;
    }
    counts
}

/// The kernel of `quantile_transform()`.
pub(crate) struct QuantileTransform {
    knots: Vec<Arc<[f64]>>,
    /// For each knot, the position halfway between it and the first that is equal to it. A value that several
    /// knots have gets that of the last.
    middles: Vec<Vec<f32>>,
    is_normal: bool,
    tensor: TensorType,
}

/// `name` must differ from that of any call with other knots.
pub(crate) fn quantile_transform(
    name: String,
    input: Expr,
    tensor: TensorType,
    knots: &[Vec<f64>],
    is_normal: bool,
) -> Expr {
    let middles_of = |knots: &Vec<f64>| {
        let middle = |(at, knot): (usize, &f64)| (knots.partition_point(|own| own < knot) + at) as f32 / 2.0;
        knots.iter().enumerate().map(middle).collect()
    };
    let middles = knots.iter().map(middles_of).collect();
    let knots = knots.iter().map(|own| own[..].into()).collect();
    call(name, tensor.data_type(), QuantileTransform { knots, middles, is_normal, tensor }, vec![input])
}

impl RankMap for QuantileTransform {
    fn sorted(&self, element: usize) -> Option<&[f64]> {
        self.knots.get(element).map(|own| &own[..]).filter(|own| !own.is_empty())
    }

    fn missing(&self, _: usize) -> f64 {
        f64::NAN
    }

    #[inline(always)]
    fn apply(&self, element: usize, values: &mut [f64], counts: &[u32]) {
        let (knots, middles) = (&self.knots[element][..], &self.middles[element][..]);
        let (last, margin) = (knots.len() - 1, if self.is_normal { LEAST_PROBABILITY } else { 0.0 });
        let (least, greatest) = (knots[0], knots[last]);
        for (values, counts) in values.chunks_mut(LANES).zip(counts.chunks(LANES)) {
            // The look-ups come first, so that the arithmetic can be done with vector instructions.
            let [mut ranks, mut middle, mut below, mut above] = [[0.0; LANES]; 4];
            for (at, count) in counts.iter().enumerate() {
                let rank = count.saturating_sub(1);
                (ranks[at], middle[at]) = (rank.into(), middles[rank as usize].into());
                (below[at], above[at]) = (knots[rank as usize], knots[last.min(*count as usize)]);
            }
            for (at, slot) in values.iter_mut().enumerate() {
                let value = *slot;
                let between = ranks[at] + (value - below[at]) / (above[at] - below[at]);
                let level = select_unpredictable(value > below[at], between, middle[at]) / last as f64;
                let level =
                    select_unpredictable((value >= greatest) | (value + margin > greatest), 1.0, level);
                let level = select_unpredictable((value <= least) | (value - margin < least), 0.0, level);
                *slot = level.clamp(margin, 1.0 - margin);
            }
        }
        if self.is_normal {
            to_normal_quantiles(values);
        }
    }
}

impl FunctionKernel for QuantileTransform {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let values = match self.tensor.dtype {
            Dtype::Float32 => map_ranks(&input, self, run, |value| value as f32)?,
            _ => map_ranks(&input, self, run, |value| value)?,
        };
        Ok(match self.tensor.shape.is_empty() {
            true => Arc::new(PrimitiveArray::<Float64Type>::new(
                values.as_primitive::<Float64Type>().values().clone(),
                input.logical_nulls(),
            )),
            false => self.tensor.array(values, input.logical_nulls()),
        })
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        let input = spread(args.undoings(0), self.knots.len());
        Some(then(input, |at| Step::Quantiles { knots: self.knots[at].clone(), is_normal: self.is_normal }))
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0).into_iter().map(ElementOrigin::computed).collect()
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }
}

/// The value that `quantile_transform()` turns into `transformed`. It stays between the first and the last knot.
pub(super) fn value_at(knots: &[f64], is_normal: bool, transformed: f64) -> f64 {
    let (Some(last), false) = (knots.len().checked_sub(1), transformed.is_nan()) else {
        return f64::NAN;
    };
    let level = match if is_normal { share_below(transformed) } else { transformed } {
        // The extremes were moved to the least probability, and may have been rounded since.
        level if is_normal && level < 1.001 * LEAST_PROBABILITY => 0.0,
        level if is_normal && level > 1.0 - 1.001 * LEAST_PROBABILITY => 1.0,
        level => level.clamp(0.0, 1.0),
    };
    let position = level * last as f64;
    let (below, above) = (knots[position as usize], knots[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

/// The kernel of `bucketize()`. A value's bin is the number of edges that are not above it.
pub(crate) struct Bucketize {
    /// The bins of each element, or the same for all.
    bins: Vec<Arc<IdSpace>>,
    tensor: TensorType,
}

/// The type of the bins for `scaled`, which is what `scaled_type` gives for the input.
pub(crate) fn bins_type(scaled: &TensorType) -> TensorType {
    TensorType { dtype: Dtype::Int64, shape: scaled.shape.clone() }
}

/// `name` must differ from that of any call with other edges.
pub(crate) fn bucketize(name: String, input: Expr, scaled: &TensorType, edges: &[Vec<f64>]) -> Expr {
    let (bins, tensor) = (edges.iter().map(|own| IdSpace::of_bins(own)).collect(), bins_type(scaled));
    call(name, tensor.data_type(), Bucketize { bins, tensor }, vec![input])
}

/// Given edges as they are compared with `input`. Beside float32 they are rounded, so that 0.7 is not below
/// the edge 0.7.
pub(crate) fn edges_for(input: &DataType, edges: &[f64]) -> Vec<f64> {
    let is_single = TensorType::of_any_rank(input).is_some_and(|own| own.dtype == Dtype::Float32);
    edges.iter().map(|edge| if is_single { f64::from(*edge as f32) } else { *edge }).collect()
}

impl Bucketize {
    fn bins_of(&self, element: usize) -> Option<&Arc<IdSpace>> {
        self.bins.get(if self.bins.len() == 1 { 0 } else { element })
    }
}

impl RankMap for Bucketize {
    fn sorted(&self, element: usize) -> Option<&[f64]> {
        self.bins_of(element)?.edges.as_deref()
    }

    fn missing(&self, element: usize) -> f64 {
        self.bins_of(element).map_or(0.0, |bins| (bins.size() - 1) as f64)
    }

    #[inline(always)]
    fn apply(&self, _: usize, values: &mut [f64], counts: &[u32]) {
        values.iter_mut().zip(counts).for_each(|(value, count)| *value = (*count).into());
    }
}

impl FunctionKernel for Bucketize {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let bins = map_ranks(&input, self, run, |bin| bin as i64)?;
        Ok(self.tensor.array(bins, input.logical_nulls()))
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let elements = ElementOrigin::spread(args.swap_remove(0), self.tensor.width());
        elements
            .into_iter()
            .zip(self.bins.iter().cycle())
            .map(|(element, bins)| element.with_ids(bins))
            .collect()
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }
}
