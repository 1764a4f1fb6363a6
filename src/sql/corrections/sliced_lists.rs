//! Keeps sliced lists away from casts and functions.
//!
//! `OFFSET`, sorts, joins and aggregates all hand on slices of their batches. Arrow's cast to a fixed
//! length reads a sliced list's items from the wrong place, and any other kernel could make the same
//! mistake. So every list is [rebased](crate::tensor::rebased) on its way into one.

use colfeed_tensor::has_offsets;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable};

use super::same_values::{is_same_values, same_values};
use crate::features::is_own_call;

pub(super) fn rebase_arguments(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    // Our own functions rebase what they need, and a wide `tensor()` has thousands of arguments to type.
    if is_own_call(&expr) || is_same_values(&expr) {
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
            && !is_same_values(argument)
            && argument.get_type(schema).is_ok_and(|data_type| has_offsets(&data_type));
        if may_be_sliced {
            *argument = same_values(std::mem::take(argument));
            changed = true;
        }
    }
    Ok(Transformed::new_transformed(expr, changed))
}
