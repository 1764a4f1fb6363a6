//! A call of a fitted function that has not learned anything yet.

use arrow::array::ArrayRef;
use datafusion::logical_expr::ColumnarValue;

use super::Recipe;
use crate::error::{Error, Result};
use crate::exec::Run;
use crate::features::Kernel;

/// Stands in for a call until it is fitted. Its arguments are the input and, if there is one, the split.
#[derive(Clone, Copy)]
pub(crate) struct Unfitted {
    pub call: usize,
    pub recipe: Recipe,
}

impl Kernel for Unfitted {
    fn evaluate(&self, _: &[ColumnarValue], _: usize, _: &Run) -> Result<ArrayRef> {
        Err(Error::sql("a fitted function cannot be evaluated here"))
    }
}
