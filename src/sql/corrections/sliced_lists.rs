//! Keeps sliced lists away from casts and functions.
//!
//! `OFFSET`, sorts, joins and aggregates all hand on slices of their batches. Arrow's cast to a fixed
//! length reads a sliced list's items from the wrong place, and any other kernel could make the same
//! mistake. So every list is [rebased](crate::tensor::rebased) on its way into one.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};

use crate::sql::functions::is_own_call;
use crate::tensor::{has_offsets, rebased};

static REBASE: LazyLock<Arc<ScalarUDF>> =
    LazyLock::new(|| Arc::new(Rebase(Signature::any(1, Volatility::Immutable)).into()));

pub(super) fn rebase_arguments(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    // Our own functions rebase what they need, and a wide `tensor()` has thousands of arguments to type.
    if is_own_call(&expr) || is_rebase(&expr) {
        return Ok(Transformed::no(expr));
    }
    let arguments = match &mut expr {
        Expr::Cast(cast) => std::slice::from_mut(&mut *cast.expr),
        Expr::TryCast(cast) => std::slice::from_mut(&mut *cast.expr),
        Expr::ScalarFunction(call) if call.name() != "get_field" => &mut call.args,
        Expr::HigherOrderFunction(call) => &mut call.args,
        Expr::AggregateFunction(call) => &mut call.params.args,
        Expr::WindowFunction(call) => &mut call.params.args,
        _ => return Ok(Transformed::no(expr)),
    };
    let mut changed = false;
    for argument in arguments {
        let may_be_sliced = !matches!(argument, Expr::Lambda(_) | Expr::BinaryExpr(_))
            && !is_rebase(argument)
            && argument.get_type(schema).is_ok_and(|data_type| has_offsets(&data_type));
        if may_be_sliced {
            *argument = REBASE.call(vec![std::mem::take(argument)]);
            changed = true;
        }
    }
    Ok(Transformed::new_transformed(expr, changed))
}

fn is_rebase(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.func.inner().is::<Rebase>())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Rebase(Signature);

impl ScalarUDFImpl for Rebase {
    fn name(&self) -> &str {
        "rebase"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(args.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(match &args.args[0] {
            ColumnarValue::Array(lists) => rebased(lists)?.into(),
            // The inner lists of one value can be slices too.
            ColumnarValue::Scalar(list) => {
                ScalarValue::try_from_array(&rebased(&list.to_array()?)?, 0)?.into()
            }
        })
    }
}
