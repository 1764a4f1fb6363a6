//! `is_missing`, which marks nulls and NaN.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float32Type};
use colfeed_tensor::{Dtype, TensorType, elements_of, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::{ElementOrigin, FunctionKernel, Timing, call};
use crate::error::Result;
use crate::exec::RunContext;

/// The kernel, with the type of its result: float32 in the shape of a tensor, and otherwise one int64.
struct IsMissing(TensorType);

pub(crate) fn is_missing(input: Expr, input_type: &DataType) -> Expr {
    let tensor = match TensorType::of(input_type) {
        Some(tensor) => TensorType { dtype: Dtype::Float32, ..tensor },
        None => TensorType { dtype: Dtype::Int64, shape: Vec::new() },
    };
    call("is_missing".to_owned(), tensor.data_type(), IsMissing(tensor), vec![input])
}

impl FunctionKernel for IsMissing {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let (input, width) = (args[0].to_array(rows)?, self.0.width());
        let elements = if self.0.shape.is_empty() { &input } else { elements_of(&input) };
        let mut marks = run.pool.buffer::<f32>(elements.len())?;
        marks.fill(0.0);
        if elements.data_type().is_floating() {
            // A double that is too large for float32 becomes infinite, and not NaN.
            let floats = cast(elements, &DataType::Float32)?;
            let values = marks.iter_mut().zip(floats.as_primitive::<Float32Type>().values());
            values.for_each(|(mark, value)| *mark = value.is_nan().into());
        }
        for (nulls, size) in [(elements.logical_nulls(), 1), (input.logical_nulls(), width)] {
            let is_null = nulls.map(|nulls| !nulls.inner());
            is_null
                .iter()
                .flat_map(|own| own.set_indices())
                .for_each(|at| marks[at * size..][..size].fill(1.0));
        }
        Ok(self.0.array(cast(&primitive(marks.freeze(elements.len())), &self.0.dtype.data_type())?, None))
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let mark =
            |own: ElementOrigin| ElementOrigin { name: format!("{} is missing", own.name), ..own.computed() };
        args.swap_remove(0).into_iter().map(mark).collect()
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }

    fn nullable_arguments(&self) -> usize {
        0
    }
}
