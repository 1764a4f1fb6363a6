//! Applies what `standardize`, `minmax` and `impute` have learned.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, PrimitiveArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use colfeed_tensor::{Dtype, Element, InstructionSet, TensorType, elements_of};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::fit::Learned;
use super::inverse::{Step, UndoArguments, Undoing, spread, then};
use super::{ElementOrigin, FunctionKernel, Timing, call};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;

/// The result type for an input of the type `input`. A float64 tensor stays float64, any other tensor
/// becomes float32, and a plain number becomes a double.
pub(crate) fn scaled_type(function: &str, input: &DataType) -> Result<TensorType> {
    match TensorType::of(input) {
        Some(tensor) => Ok(TensorType { dtype: tensor.dtype.max(Dtype::Float32), ..tensor }),
        None if input.is_numeric() || input.is_null() => {
            Ok(TensorType { dtype: Dtype::Float64, shape: Vec::new() })
        }
        None => Err(Error::sql(format!(
            "{function}() takes a tensor or a number, not {}. Wrap it in tensor()",
            type_name(input)
        ))),
    }
}

/// A column's elements as float32 or float64 with NaN for null, and how many each row has.
pub(crate) fn floats_of(column: &ArrayRef) -> Result<(ArrayRef, usize)> {
    let width = column.as_fixed_size_list_opt().map_or(1, |tensor| tensor.value_length() as usize);
    let elements = elements_of(column);
    if *elements.data_type() == DataType::Float32 && elements.null_count() == 0 {
        return Ok((elements.clone(), width));
    }
    let doubles = cast(elements, &DataType::Float64)?;
    if doubles.null_count() == 0 {
        return Ok((doubles, width));
    }
    let filled = doubles.as_primitive::<Float64Type>().iter().map(|value| value.unwrap_or(f64::NAN));
    Ok((Arc::new(PrimitiveArray::<Float64Type>::from_iter_values(filled)), width))
}

/// Makes a call that applies `learned` to `input`. Functions are compared by name, so `name` must differ
/// from that of any call with other learned values.
pub(crate) fn scale(name: String, input: Expr, tensor: TensorType, learned: &Learned) -> Result<Expr> {
    let step = match learned {
        Learned::Scaling { center, scale } if center.len() == scale.len() => {
            let factor = scale.iter().map(|scale| scale.recip()).collect();
            ScaleStep::Scale { center: center.clone(), factor }
        }
        Learned::Fill(values) => ScaleStep::Fill(values.clone()),
        _ => return Err(Error::sql("the fit is damaged: a function has values of the wrong kind")),
    };
    Ok(call(name, tensor.data_type(), Scale { step, tensor }, vec![input]))
}

/// What to do to a value. Each list has one entry for each element of a row.
enum ScaleStep {
    /// `(x - center) * factor`.
    Scale { center: Vec<f64>, factor: Vec<f64> },
    /// Replaces NaN.
    Fill(Vec<f64>),
}

/// The kernel of all three functions, with the type of its result.
pub(super) struct Scale {
    step: ScaleStep,
    tensor: TensorType,
}

impl FunctionKernel for Scale {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let (values, width) = floats_of(&input)?;
        let (ScaleStep::Scale { center: fitted, .. } | ScaleStep::Fill(fitted)) = &self.step;
        if fitted.len() != width {
            return Err(Error::data(format!(
                "the fit has {} values a row, and its input now has {width}",
                fitted.len()
            )));
        }
        match (values.data_type(), self.tensor.dtype) {
            (DataType::Float32, Dtype::Float32) => {
                self.apply::<f32, f32>(&input, &values, |value| value as f32, run)
            }
            (DataType::Float32, _) => self.apply::<f32, f64>(&input, &values, |value| value, run),
            (_, Dtype::Float32) => self.apply::<f64, f32>(&input, &values, |value| value as f32, run),
            _ => self.apply::<f64, f64>(&input, &values, |value| value, run),
        }
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0).into_iter().map(ElementOrigin::computed).collect()
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        let input = spread(args.undoings(0), self.tensor.width());
        Some(match &self.step {
            ScaleStep::Scale { center, factor } if center.len() == input.len() => {
                then(input, |at| Step::Linear { factor: factor[at].recip(), shift: center[at] })
            }
            ScaleStep::Scale { .. } => return None,
            ScaleStep::Fill(_) => input,
        })
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }
}

impl Scale {
    /// `values` are the elements of `input`, of the type `S`. The arithmetic is done in `f64`, and `round`
    /// converts each result to `T`.
    fn apply<S: Element, T: Element>(
        &self,
        input: &ArrayRef,
        values: &ArrayRef,
        round: impl Fn(f64) -> T,
        run: &RunContext,
    ) -> Result<ArrayRef> {
        let values = values.as_primitive::<S::Arrow>().values();
        let mut out = run.pool.buffer::<T>(values.len())?;
        let width = self.tensor.width();
        let rows = out.chunks_exact_mut(width).zip(values.chunks_exact(width));
        InstructionSet::best().vectorise(
            #[inline(always)]
            || {
                for (out, row) in rows {
                    let elements = out.iter_mut().zip(row.iter().map(|value| value.to_f64()));
                    match &self.step {
                        ScaleStep::Scale { center, factor } => {
                            for ((out, value), (center, factor)) in elements.zip(center.iter().zip(factor)) {
                                *out = round((value - center) * factor);
                            }
                        }
                        ScaleStep::Fill(fill) => {
                            for ((out, value), fill) in elements.zip(fill) {
                                *out = round(if value.is_nan() { *fill } else { value });
                            }
                        }
                    }
                }
            },
        );
        let out = out.freeze(values.len());
        let nulls = input.logical_nulls();
        Ok(match (self.tensor.shape.is_empty(), &self.step) {
            (true, ScaleStep::Scale { .. }) => Arc::new(PrimitiveArray::<T::Arrow>::new(out, nulls)),
            _ => self.tensor.array(colfeed_tensor::primitive(out), nulls),
        })
    }
}
