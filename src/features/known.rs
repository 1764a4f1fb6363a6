//! `known`, with which a user declares that a value is known when predicting. Only the leak checks take note
//! of it.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, Expr};

use super::inverse::{UndoArguments, Undoing};
use super::{FunctionKernel, Timing, call};
use crate::error::Result;
use crate::exec::RunContext;

/// The kernel of `known()`, which gives its argument as it is.
pub(crate) struct Known;

pub(crate) fn known(input: Expr, input_type: DataType) -> Expr {
    call("known".to_owned(), input_type, Known, vec![input])
}

impl FunctionKernel for Known {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        Ok(args[0].to_array(rows)?)
    }

    fn undo(&self, args: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        Some(args.undoings(0))
    }

    fn timing(&self) -> Timing {
        Timing::WithArguments
    }
}
