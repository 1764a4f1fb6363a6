//! Applies what `quantile_transform` and `bucketize` have learned. Both look each value up among its
//! element's sorted ones.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{DataType, Float64Type};
use colfeed_tensor::{Dtype, TensorType};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::inverse::{Step, UndoArguments, Undoing, spread, then};
use super::normal::{share_below, to_normal_quantiles};
use super::ranks::{RankMap, SortedValues, map_ranks};
use super::{ElementOrigin, FunctionKernel, IdSpace, Timing, call};
use crate::error::Result;
use crate::exec::RunContext;

/// As in scikit-learn, a normal output stays within the quantiles of this probability, which are about 5.2
/// either way.
const LEAST_PROBABILITY: f64 = 1e-7;

/// How many values get their knots looked up at a time.
const LANES: usize = 64;

/// The kernel of `quantile_transform()`.
pub(crate) struct QuantileTransform {
    knots: Vec<SortedValues>,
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
    let knots = knots.iter().map(|own| SortedValues::new(own[..].into())).collect();
    call(name, tensor.data_type(), QuantileTransform { knots, middles, is_normal, tensor }, vec![input])
}

impl RankMap for QuantileTransform {
    fn sorted(&self, element: usize) -> Option<&SortedValues> {
        self.knots.get(element).filter(|own| !own.values.is_empty())
    }

    fn missing(&self, _: usize) -> f64 {
        f64::NAN
    }

    #[inline(always)]
    fn apply(&self, element: usize, values: &mut [f64], counts: &[u32]) {
        let (knots, middles) = (&self.knots[element].values[..], &self.middles[element][..]);
        let (last, margin) = (knots.len() - 1, if self.is_normal { LEAST_PROBABILITY } else { 0.0 });
        let (least, greatest) = (knots[0], knots[last]);
        for (values, counts) in values.chunks_mut(LANES).zip(counts.chunks(LANES)) {
            // The look-ups come first, so that the arithmetic can be done with vector instructions.
            let (mut middle, [mut below, mut above]) = ([0.0; LANES], [[0.0; LANES]; 2]);
            for (at, count) in counts.iter().enumerate() {
                let rank = count.saturating_sub(1);
                middle[at] = middles[rank as usize];
                (below[at], above[at]) = (knots[rank as usize], knots[last.min(*count as usize)]);
            }
            for (at, (slot, count)) in values.iter_mut().zip(counts).enumerate() {
                let value = *slot;
                let between =
                    f64::from(count.cast_signed() - 1) + (value - below[at]) / (above[at] - below[at]);
                let level = select_unpredictable(value > below[at], between, middle[at].into()) / last as f64;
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
        Some(then(input, |at| Step::Quantiles {
            knots: self.knots[at].values.clone(),
            is_normal: self.is_normal,
        }))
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
    /// The edges of each of `bins`.
    edges: Vec<SortedValues>,
    tensor: TensorType,
}

/// The type of the bins for `scaled`, which is what `scaled_type` gives for the input.
pub(crate) fn bins_type(scaled: &TensorType) -> TensorType {
    TensorType { dtype: Dtype::Int64, shape: scaled.shape.clone() }
}

/// `name` must differ from that of any call with other edges.
pub(crate) fn bucketize(name: String, input: Expr, scaled: &TensorType, edges: &[Vec<f64>]) -> Expr {
    let (bins, tensor) = (edges.iter().map(|own| IdSpace::of_bins(own)).collect(), bins_type(scaled));
    let edges = edges.iter().map(|own| SortedValues::new(own[..].into())).collect();
    call(name, tensor.data_type(), Bucketize { bins, edges, tensor }, vec![input])
}

/// Given edges as they are compared with `input`. Beside float32 they are rounded, so that 0.7 is not below
/// the edge 0.7.
pub(crate) fn edges_for(input: &DataType, edges: &[f64]) -> Vec<f64> {
    let is_single = TensorType::of_any_rank(input).is_some_and(|own| own.dtype == Dtype::Float32);
    edges.iter().map(|edge| if is_single { f64::from(*edge as f32) } else { *edge }).collect()
}

impl RankMap for Bucketize {
    fn sorted(&self, element: usize) -> Option<&SortedValues> {
        self.edges.get(if self.edges.len() == 1 { 0 } else { element })
    }

    fn missing(&self, element: usize) -> f64 {
        self.sorted(element).map_or(0.0, |edges| (edges.values.len() + 1) as f64)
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
