//! The placeholder for a call of a fitted function that has not learned anything yet.

use arrow::array::ArrayRef;
use datafusion::logical_expr::ColumnarValue;

use super::FitMethod;
use crate::error::{Error, Result};
use crate::exec::RunContext;
use crate::features::FunctionKernel;

/// Stands in a plan for a call until the fit pass has fitted it. The call's arguments are the input and, if
/// there is one, the split. The statement is planned again before it runs, so evaluating this is an error.
#[derive(Clone)]
pub(crate) struct Unfitted {
    /// The call's number in the script's [`FitState`](super::FitState).
    pub call: usize,
    pub method: FitMethod,
}

impl FunctionKernel for Unfitted {
    fn evaluate(&self, _: &[ColumnarValue], _: usize, _: &RunContext) -> Result<ArrayRef> {
        Err(Error::sql("a fitted function cannot be evaluated here"))
    }
}
