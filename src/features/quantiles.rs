//! Applies what `quantile_transform` and `bucketize` have learned. Both look each value up among its
//! element's sorted ones.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use colfeed_tensor::{Dtype, Element, InstructionSet, TensorType, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::inverse::{Step, UndoArguments, Undoing, spread, then};
use super::normal::{normal_quantile, share_below};
use super::{ElementOrigin, FunctionKernel, IdSpace, Timing, call, floats_of};
use crate::error::{Error, Result};
use crate::exec::RunContext;

/// This many searches take their steps together, so that the CPU can work on them all at once.
const SEARCHES: usize = 16;
/// As in scikit-learn, a normal output stays within the quantiles of this probability, which are about 5.2
/// either way.
const LEAST_PROBABILITY: f64 = 1e-7;

/// Computes `result(element, value, count)` for each value of `input`, where `count` of the element's
/// `sorted` values are not above it. `sorted` has an entry for each element.
fn map_ranks<T: Element>(
    input: &ArrayRef,
    sorted: impl Fn(usize) -> Option<Arc<[f64]>>,
    run: &RunContext,
    result: impl Fn(usize, f64, usize) -> T,
) -> Result<ArrayRef> {
    let (floats, width) = floats_of(input)?;
    let (singles, doubles) =
        (floats.as_primitive_opt::<Float32Type>(), floats.as_primitive_opt::<Float64Type>());
    let (singles, doubles) =
        (singles.map(|own| &own.values()[..]), doubles.map_or(&[][..], |own| own.values()));
    let mut out = run.pool.buffer::<T>(floats.len())?;
    for element in 0..width {
        let sorted = sorted(element)
            .ok_or_else(|| Error::data(format!("the fit has fewer values a row than its input's {width}")))?;
        InstructionSet::best().vectorise(
            #[inline(always)]
            || {
                for first in (0..input.len()).step_by(SEARCHES) {
                    let place = |search: usize| (first + search).min(input.len() - 1) * width + element;
                    let values: [f64; SEARCHES] = std::array::from_fn(|search| match singles {
                        Some(singles) => singles[place(search)].into(),
                        None => doubles[place(search)],
                    });
                    for (search, count) in counts_not_above(&sorted, &values).into_iter().enumerate() {
                        out[place(search)] = result(element, values[search], count);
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
    let knots = knots.iter().map(|own| own[..].into()).collect();
    call(name, tensor.data_type(), QuantileTransform { knots, is_normal, tensor }, vec![input])
}

impl QuantileTransform {
    #[inline(always)]
    fn transform(&self, element: usize, value: f64, count: usize) -> f64 {
        let knots = &self.knots[element][..];
        let margin = if self.is_normal { LEAST_PROBABILITY } else { 0.0 };
        let level = if value.is_nan() {
            return value;
        } else if value <= knots[0] || value - margin < knots[0] {
            0.0
        } else if count == knots.len() || value + margin > knots[knots.len() - 1] {
            1.0
        } else if value > knots[count - 1] {
            let between = (value - knots[count - 1]) / (knots[count] - knots[count - 1]);
            ((count - 1) as f64 + between) / (knots.len() - 1) as f64
        } else {
            // A value that several knots have gets the level halfway between the first and the last of them.
            let first = if knots[count - 2] < value {
                count - 1
            } else {
                knots.partition_point(|knot| *knot < value)
            };
            (first + count - 1) as f64 / (2 * (knots.len() - 1)) as f64
        };
        if self.is_normal {
            normal_quantile(level.clamp(LEAST_PROBABILITY, 1.0 - LEAST_PROBABILITY))
        } else {
            level
        }
    }
}

impl FunctionKernel for QuantileTransform {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let knots = |element: usize| self.knots.get(element).filter(|own| !own.is_empty()).cloned();
        let values = match self.tensor.dtype {
            Dtype::Float32 => {
                map_ranks(&input, knots, run, |at, value, count| self.transform(at, value, count) as f32)?
            }
            _ => map_ranks(&input, knots, run, |at, value, count| self.transform(at, value, count))?,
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

impl FunctionKernel for Bucketize {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let bin = |element: usize, value: f64, count: usize| match value.is_nan() {
            true => self.bins_of(element).map_or(0, |bins| bins.size() as i64 - 1),
            false => count as i64,
        };
        let bins = map_ranks(&input, |element| self.bins_of(element)?.edges.clone(), run, bin)?;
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
