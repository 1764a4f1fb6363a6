//! Arithmetic on tensors, element by element.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Float64Type};
use colfeed_tensor::{
    Dtype, Element, InstructionSet, Packing, RowNote, TensorType, elements_of, pack, primitive,
};
use datafusion::common::DFSchema;
use datafusion::functions::{core, math};
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable, cast};

use super::broadcast::{Broadcast, common_shape};
use super::inverse::{Step, UndoArguments, Undoing, then};
use super::{ElementOrigin, FunctionKernel, ListWidths, MAX_ELEMENTS, Timing, call};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;

/// An operator or a function that works on tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
    Least,
    Greatest,
    Negate,
    Abs,
    Ln,
    Log1p,
    Exp,
    Sqrt,
}

use Operation::*;

impl Operation {
    /// The operation that a SQL function stands for. Operators are not found by name.
    pub fn named(function: &str) -> Option<Self> {
        [Least, Greatest, Abs, Ln, Log1p, Exp, Sqrt]
            .into_iter()
            .find(|operation| operation.name() == function)
    }

    fn name(self) -> &'static str {
        match self {
            Add => "add",
            Subtract => "subtract",
            Multiply => "multiply",
            Divide => "divide",
            Least => "least",
            Greatest => "greatest",
            Negate => "negate",
            Abs => "abs",
            Ln => "ln",
            Log1p => "log1p",
            Exp => "exp",
            Sqrt => "sqrt",
        }
    }

    /// See [`FunctionKernel::undo`]. An operation on two arguments can be undone only if one is a constant.
    pub fn undo(self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        let linear = |factor: f64, shift: f64| Step::Linear { factor, shift };
        let (input, step) = match (self, args.constant(0), args.constant(1)) {
            (Negate, ..) => (0, linear(-1.0, 0.0)),
            (Ln, ..) => (0, Step::Function(f64::exp)),
            (Log1p, ..) => (0, Step::Function(f64::exp_m1)),
            (Exp, ..) => (0, Step::Function(f64::ln)),
            (Sqrt, ..) => (0, Step::Function(|root| if root < 0.0 { 0.0 } else { root * root })),
            // A bound leaves the units as they are.
            (Least | Greatest, _, Some(_)) => return Some(args.undoings(0)),
            (Least | Greatest, Some(_), _) => return Some(args.undoings(1)),
            (Multiply | Divide, Some(0.0), _) | (Multiply | Divide, _, Some(0.0)) => return None,
            (Add, _, Some(constant)) => (0, linear(1.0, -constant)),
            (Add, Some(constant), _) => (1, linear(1.0, -constant)),
            (Subtract, _, Some(constant)) => (0, linear(1.0, constant)),
            (Subtract, Some(constant), _) => (1, linear(-1.0, constant)),
            (Multiply, _, Some(constant)) => (0, linear(constant.recip(), 0.0)),
            (Multiply, Some(constant), _) => (1, linear(constant.recip(), 0.0)),
            (Divide, _, Some(constant)) => (0, linear(constant, 0.0)),
            _ => return None,
        };
        Some(then(args.undoings(input), |_| step.clone()))
    }

    /// DataFusion's own form of the operation, for a call with no tensor among its arguments.
    pub fn on_scalars(self, mut args: Vec<Expr>) -> Expr {
        match self {
            Negate => -args.remove(0),
            Least => core::least().call(args),
            Greatest => core::greatest().call(args),
            Abs => math::abs().call(args),
            Ln => math::ln().call(args),
            Log1p => {
                let doubles = args.into_iter().map(|arg| cast(arg, DataType::Float64)).collect();
                call("log1p".to_owned(), DataType::Float64, PlainLog1p, doubles)
            }
            Exp => math::exp().call(args),
            Sqrt => math::sqrt().call(args),
            Add | Subtract | Multiply | Divide => unreachable!("operators on scalars are left to DataFusion"),
        }
    }
}

/// Plans `operation` on `args`, at least one of which must be a tensor. The tensors' shapes must
/// broadcast, and a plain number applies to every element of its row.
pub(crate) fn elementwise(
    operation: Operation,
    args: Vec<Expr>,
    schema: &DFSchema,
    widths: &ListWidths,
) -> Result<Expr> {
    let name = operation.name();
    if matches!(operation, Negate | Abs | Ln | Log1p | Exp | Sqrt) && args.len() != 1 {
        return Err(Error::sql(format!("{name}() takes one argument")));
    }
    let mut result: Option<TensorType> = None;
    let mut shapes = Vec::new();
    let mut needs_floats = matches!(operation, Divide | Ln | Log1p | Exp | Sqrt);
    for arg in &args {
        let data_type = arg.get_type(schema)?;
        shapes.push(TensorType::of(&data_type).map(|tensor| tensor.shape));
        match (TensorType::of(&data_type), &mut result) {
            (Some(tensor), Some(result)) => {
                result.dtype = result.dtype.max(tensor.dtype);
                let (one, other) = (&result.shape, &tensor.shape);
                match common_shape(one, other) {
                    Some(shape)
                        if shape.iter().product::<usize>()
                            <= MAX_ELEMENTS.max(result.width()).max(tensor.width()) =>
                    {
                        result.shape = shape
                    }
                    _ if widths.has_guessed() => {}
                    Some(_) => {
                        return Err(Error::sql(format!(
                            "arithmetic on {one:?} and {other:?} would give more than the limit of {MAX_ELEMENTS} values a row"
                        )));
                    }
                    None => {
                        return Err(Error::sql(format!(
                            "arithmetic needs tensors of one shape, not {one:?} and {other:?}, or shapes that \
                             broadcast: counted from the last, their sides must be equal or 1"
                        )));
                    }
                }
            }
            (Some(tensor), None) => result = Some(tensor),
            (None, _) if data_type.is_numeric() || data_type.is_null() => {
                needs_floats |= data_type.is_floating() || data_type.is_decimal()
            }
            (None, _) => {
                return Err(Error::sql(format!(
                    "arithmetic on a tensor takes numbers and tensors, not {}",
                    type_name(&data_type)
                )));
            }
        }
    }
    let mut tensor = result.expect("the caller found a tensor");
    if needs_floats && !tensor.dtype.is_float() {
        tensor.dtype = Dtype::Float32;
    }
    let spread = |shape: Option<Vec<usize>>| {
        let fits =
            |shape: &Vec<usize>| common_shape(shape, &tensor.shape).is_some_and(|both| both == tensor.shape);
        let is_smaller = |shape: &Vec<usize>| shape.iter().product::<usize>() < tensor.width();
        shape.filter(fits).filter(is_smaller).map(|shape| Broadcast::new(&shape, &tensor.shape))
    };
    let broadcasts = shapes.into_iter().map(spread).collect();
    Ok(call(
        format!("{name}<{tensor}>"),
        tensor.data_type(),
        Elementwise { operation, tensor, broadcasts },
        args,
    ))
}

/// The kernel of `log1p()` of a plain number, which DataFusion lacks.
struct PlainLog1p;

impl FunctionKernel for PlainLog1p {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let [input] = args else {
            return Err(Error::sql("log1p() takes one argument"));
        };
        Ok(Arc::new(input.to_array(rows)?.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::ln_1p)))
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        Log1p.undo(args)
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0).into_iter().map(ElementOrigin::computed).collect()
    }
}

/// The kernel of every [`Operation`], with the type of its result.
pub(super) struct Elementwise {
    operation: Operation,
    tensor: TensorType,
    /// For each argument, how it is spread if it is a tensor that is smaller than the result.
    broadcasts: Vec<Option<Broadcast>>,
}

/// An argument, cast to the type that the arithmetic is done in.
struct Operand<'b, T: Element> {
    /// One value for each element of a tensor, one for each row of a plain number, or just one for a
    /// constant.
    values: ScalarBuffer<T>,
    broadcast: Option<&'b Broadcast>,
}

impl FunctionKernel for Elementwise {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        // A constant number is given one row, and not one for each row of the batch.
        let length_of = |arg: &ColumnarValue| match arg {
            ColumnarValue::Scalar(value) if !value.is_null() && value.data_type().is_numeric() => rows.min(1),
            _ => rows,
        };
        let args: Vec<ArrayRef> =
            args.iter().map(|arg| arg.to_array(length_of(arg))).collect::<Result<_, _>>()?;
        let nulls = args
            .iter()
            .fold(None, |nulls, arg| NullBuffer::union(nulls.as_ref(), arg.logical_nulls().as_ref()));
        let dtype = self.tensor.dtype;
        let computed = match dtype {
            Dtype::Float64 => self.compute::<f64>(&args, rows, run)?,
            Dtype::Float32 | Dtype::Float16 => self.compute::<f32>(&args, rows, run)?,
            _integers => self.compute::<i64>(&args, rows, run)?,
        };
        if *computed.data_type() == dtype.data_type() {
            return Ok(self.tensor.array(computed, nulls));
        }
        // The arithmetic was done in a wider type, so narrow the result, and check that it fits.
        let packed =
            pack(&[(computed, self.tensor.width())], rows, &Packing { dtype, fill: None }, &run.pool)?;
        for (row, note) in packed.notes.iter().enumerate() {
            // What lies under a null row is no value, so it need not fit.
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
                && let Some(note) = note
                && let Some((_, message)) = RowNote::from_bytes(note).fault
            {
                return Err(Error::data(format!("in arithmetic on a tensor, {message}")));
            }
        }
        Ok(self.tensor.array(packed.elements, nulls))
    }

    /// The result is named after the widest argument. A tie goes to one that comes from a table column, and
    /// then to the first.
    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let rank = |arg: &Vec<ElementOrigin>| (arg.len(), arg[0].column.is_some());
        let chosen = args.into_iter().rev().max_by_key(rank).unwrap_or_default();
        chosen.into_iter().map(ElementOrigin::computed).collect()
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        self.operation.undo(args).filter(|_| self.broadcasts.len() <= 2)
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }
}

impl Elementwise {
    /// Folds the arguments into one buffer of elements, from left to right.
    fn compute<T: Arithmetic>(&self, args: &[ArrayRef], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let width = self.tensor.width();
        let mut out = run.pool.buffer::<T>(rows * width)?;
        let mut fits = true;
        for (at, arg) in args.iter().enumerate() {
            let operand = Operand::<T>::new(arg, width, self.broadcasts[at].as_ref())?;
            fits &= match self.operation {
                Negate => operand.apply(&mut out, |_, value| value.negate()),
                Abs => operand.apply(&mut out, |_, value| value.magnitude()),
                Ln => operand.apply(&mut out, |_, value| value.function(Ln)),
                Log1p => operand.apply(&mut out, |_, value| value.function(Log1p)),
                Exp => operand.apply(&mut out, |_, value| value.function(Exp)),
                Sqrt => operand.apply(&mut out, |_, value| value.function(Sqrt)),
                _ if at == 0 => operand.apply(&mut out, |_, value| Some(value)),
                Add => operand.apply(&mut out, T::add),
                Subtract => operand.apply(&mut out, T::subtract),
                Multiply => operand.apply(&mut out, T::multiply),
                Divide => operand.apply(&mut out, T::divide),
                // A NaN is a missing cell, and stays one.
                Least => operand.apply(&mut out, |old, new| {
                    Some(if new < old || new.to_f64().is_nan() { new } else { old })
                }),
                Greatest => operand.apply(&mut out, |old, new| {
                    Some(if new > old || new.to_f64().is_nan() { new } else { old })
                }),
            };
        }
        match fits {
            true => Ok(primitive(out.freeze(rows * width))),
            false => Err(Error::data("arithmetic on a tensor went past int64. Use a float dtype")),
        }
    }
}

impl<'b, T: Element> Operand<'b, T> {
    fn new(arg: &ArrayRef, width: usize, broadcast: Option<&'b Broadcast>) -> Result<Self> {
        let width = broadcast.map_or(width, |own| own.width);
        let per_row = arg.as_fixed_size_list_opt().map_or(1, |tensor| tensor.value_length() as usize);
        if per_row != width && arg.as_fixed_size_list_opt().is_some() {
            return Err(Error::data(format!("arithmetic on tensors of {per_row} and {width} values a row")));
        }
        let exact = CastOptions { safe: false, ..CastOptions::default() };
        let values = cast_with_options(elements_of(arg), &T::DTYPE.data_type(), &exact)?;
        let values = values.as_primitive::<T::Arrow>();
        let in_null_row = |at: usize| arg.logical_nulls().is_some_and(|nulls| nulls.is_null(at / per_row));
        let values = match (values.null_count(), T::NAN) {
            (0, _) => values.values().clone(),
            (_, None) if !(0..values.len()).all(|at| values.is_valid(at) || in_null_row(at)) => {
                return Err(Error::data(
                    "a list of integers has a missing item. Give it a value with tensor(..., fill => 0)",
                ));
            }
            (_, nan) => values.iter().map(|value| value.or(nan).unwrap_or_default()).collect(),
        };
        Ok(Self { values, broadcast })
    }

    /// Replaces each element of `out` with `step(element, operand)`. Returns false if any step overflowed.
    #[inline]
    fn apply(&self, out: &mut [T], step: impl Fn(T, T) -> Option<T>) -> bool {
        let mut fits = true;
        let mut put = |slot: &mut T, value: T| match step(*slot, value) {
            Some(result) => *slot = result,
            None => fits = false,
        };
        InstructionSet::best().vectorise(
            #[inline(always)]
            || {
                if out.len() == self.values.len() {
                    out.iter_mut().zip(&self.values).for_each(|(slot, value)| put(slot, *value));
                } else if let Some(Broadcast { width, stretch, repeats, starts }) = self.broadcast {
                    let rows =
                        out.chunks_exact_mut(stretch * starts.len()).zip(self.values.chunks_exact(*width));
                    for (row, values) in rows {
                        for (slots, start) in row.chunks_exact_mut(*stretch).zip(starts) {
                            if *repeats {
                                slots.iter_mut().for_each(|slot| put(slot, values[*start]));
                            } else {
                                slots
                                    .iter_mut()
                                    .zip(&values[*start..])
                                    .for_each(|(slot, value)| put(slot, *value));
                            }
                        }
                    }
                } else {
                    let width = out.len() / self.values.len();
                    for (row, value) in out.chunks_exact_mut(width).zip(&self.values) {
                        row.iter_mut().for_each(|slot| put(slot, *value));
                    }
                }
            },
        );
        fits
    }
}

/// A type that the arithmetic is done in. Each method returns `None` on overflow.
trait Arithmetic: Element {
    fn add(self, other: Self) -> Option<Self>;
    fn subtract(self, other: Self) -> Option<Self>;
    fn multiply(self, other: Self) -> Option<Self>;
    fn negate(self) -> Option<Self>;
    fn magnitude(self) -> Option<Self>;

    /// Only floats implement this and `function`, because planning gives those operations a float result.
    fn divide(self, _: Self) -> Option<Self> {
        None
    }

    fn function(self, _: Operation) -> Option<Self> {
        None
    }
}

impl Arithmetic for i64 {
    fn add(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn subtract(self, other: Self) -> Option<Self> {
        self.checked_sub(other)
    }

    fn multiply(self, other: Self) -> Option<Self> {
        self.checked_mul(other)
    }

    fn negate(self) -> Option<Self> {
        self.checked_neg()
    }

    fn magnitude(self) -> Option<Self> {
        self.checked_abs()
    }
}

macro_rules! float_arithmetic {
    ($($float:ty: $ln:path),*) => {$(
        impl Arithmetic for $float {
            fn add(self, other: Self) -> Option<Self> {
                Some(self + other)
            }

            fn subtract(self, other: Self) -> Option<Self> {
                Some(self - other)
            }

            fn multiply(self, other: Self) -> Option<Self> {
                Some(self * other)
            }

            fn negate(self) -> Option<Self> {
                Some(-self)
            }

            fn magnitude(self) -> Option<Self> {
                Some(self.abs())
            }

            fn divide(self, other: Self) -> Option<Self> {
                Some(self / other)
            }

            #[inline(always)]
            fn function(self, operation: Operation) -> Option<Self> {
                Some(match operation {
                    Ln => $ln(self),
                    Log1p => self.ln_1p(),
                    Exp => self.exp(),
                    _ => self.sqrt(),
                })
            }
        }
    )*};
}

float_arithmetic!(f32: colfeed_tensor::natural_log, f64: f64::ln);
