//! A call of a fitted function that has not learned anything yet.

use arrow::array::ArrayRef;
use datafusion::logical_expr::ColumnarValue;

use super::FitMethod;
use crate::error::{Error, Result};
use crate::exec::RunContext;
use crate::features::FunctionKernel;

/// Stands in for a call until it is fitted. Its arguments are the input and, if there is one, the split.
#[derive(Clone, Copy)]
pub(crate) struct Unfitted {
    pub call: usize,
    pub recipe: FitMethod,
}

impl FunctionKernel for Unfitted {
    fn evaluate(&self, _: &[ColumnarValue], _: usize, _: &RunContext) -> Result<ArrayRef> {
        Err(Error::sql("a fitted function cannot be evaluated here"))
    }
}
