//! What `/` means on and inside a tensor.
//!
//! In SQL `1 / 255` is 0, which nobody means beside a tensor, so there it is floating point. That holds
//! only for the values of elements. The arguments of an aggregate, the keys of `GROUP BY`, and whatever
//! only chooses rows or items keep the meaning that they have outside a tensor.
//!
//! The keys of `hash_bucket`, `vocab` and `split` are the exception. `hash_bucket(age / 10, city, 100)`
//! is a tensor, so it hashes 2.5 where `hash_bucket(age / 10, 100)` hashes 2. Trained models depend on
//! those ids, so they stay, and the query gets a warning.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, ExprSchemable, LogicalPlan, Operator, WindowFunctionDefinition,
};

use super::as_written::as_written;
use crate::exec::RunContext;
use crate::features::fit::Unfitted;
use crate::features::{
    FunctionKernel, Image, Negatives, OneHot, call, is_tensor_call, kernel_of, key_function,
};

/// Turns the left side of an integer division into a double. It is not a `CAST`, so that it can be
/// told from one that the user wrote.
struct FloatDividend;

impl FunctionKernel for FloatDividend {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> crate::Result<ArrayRef> {
        Ok(arrow::compute::cast(&args[0].to_array(rows)?, &DataType::Float64)?)
    }
}

/// The operand as the user wrote it, if `expr` is one that [`divide_as_floats`] has converted.
pub(crate) fn dividend_in(expr: &Expr) -> Option<&Expr> {
    match expr {
        Expr::ScalarFunction(call) if kernel_of::<FloatDividend>(expr).is_some() => call.args.first(),
        _ => None,
    }
}

/// Makes the integer divisions in the arguments of a tensor call floating point, by the rules above.
pub(super) fn divide_as_floats(args: Vec<Expr>, schema: &DFSchema) -> Result<Vec<Expr>> {
    args.into_iter().map(|arg| with_float_division(arg, schema)).collect()
}

fn with_float_division(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    // A fraction is no id, so `one_hot(age / 10, 10)` can only mean the whole number.
    let is_id = kernel_of::<OneHot>(&expr).is_some() || kernel_of::<Negatives>(&expr).is_some();
    // An unfitted call's second argument is the split, which must be the same as in the query's own column.
    let is_unfitted = kernel_of::<Unfitted>(&expr).is_some();
    // The arguments of an inner tensor call were converted when that call was planned.
    // Those of `image()` are no elements at all.
    let is_done = is_tensor_call(&expr) || kernel_of::<Image>(&expr).is_some();
    // These kinds of expression have only some operands, or none, that are the values of elements.
    let values = match &mut expr {
        _ if is_done => &mut [],
        Expr::AggregateFunction(_) => &mut [],
        Expr::WindowFunction(call) => match call.fun {
            WindowFunctionDefinition::AggregateUDF(_) => &mut [],
            // Functions such as `lag` pass a value on from another row.
            WindowFunctionDefinition::WindowUDF(_) => call.params.args.get_mut(..1).unwrap_or_default(),
        },
        Expr::ScalarFunction(call) if is_id && is_plain_arithmetic(&call.args[0]) => &mut [],
        Expr::ScalarFunction(call)
            if is_unfitted || matches!(call.name(), "array_element" | "array_slice") =>
        {
            &mut call.args[..1]
        }
        _ => {
            let inside = expr.map_children(|child| with_float_division(child, schema).map(Transformed::yes));
            return Ok(with_float_dividend(inside.data()?, schema));
        }
    };
    for value in values {
        *value = with_float_division(std::mem::take(value), schema)?;
    }
    Ok(expr)
}

fn is_plain_arithmetic(expr: &Expr) -> bool {
    match expr {
        Expr::BinaryExpr(binary) => is_plain_arithmetic(&binary.left) && is_plain_arithmetic(&binary.right),
        other => matches!(other, Expr::Column(_) | Expr::Literal(..)),
    }
}

/// Converts the dividend to a double, if `expr` itself divides two integers. Nested divisions are left alone.
fn with_float_dividend(mut expr: Expr, schema: &DFSchema) -> Expr {
    let is_integer = |expr: &Expr| expr.get_type(schema).is_ok_and(|data_type| data_type.is_integer());
    if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Divide, right }) = &mut expr
        && is_integer(right)
        && is_integer(left)
    {
        **left = call("as_double".to_owned(), DataType::Float64, FloatDividend, vec![std::mem::take(left)]);
    }
    expr
}

/// Puts the keys of `GROUP BY` back as they were written, wherever a tensor in `item` has changed them.
pub(super) fn restore_group_keys(item: Expr, keys: &[Expr], schema: &DFSchema) -> Result<Expr> {
    let changed = divide_as_floats(keys.to_vec(), schema)?;
    restore(item, keys, &changed, schema).data()
}

/// Replaces each `changed[i]` in `expr` by `keys[i]`, except inside aggregates.
fn restore(expr: Expr, keys: &[Expr], changed: &[Expr], schema: &DFSchema) -> Result<Transformed<Expr>> {
    if keys.contains(&expr) || matches!(expr, Expr::AggregateFunction(_)) {
        return Ok(Transformed::no(expr));
    }
    if let Some(at) = changed.iter().position(|key| *key == expr) {
        return Ok(Transformed::yes(keys[at].clone()));
    }
    // A key that is an integer again may itself be divided, and that division is the tensor's.
    let restored = expr.map_children(|child| restore(child, keys, changed, schema))?;
    Ok(if restored.transformed {
        restored.update_data(|expr| with_float_dividend(expr, schema))
    } else {
        restored
    })
}

/// A warning for each key that is divided as a float only because it stands in a tensor.
pub(crate) fn key_warnings(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|expr| {
                if let (Some(function), Expr::ScalarFunction(call)) = (key_function(expr), expr) {
                    let divisions = call.args.iter().filter_map(unrounded_division);
                    warnings.extend(divisions.map(|division| key_warning(function, division)));
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(warnings)
}

/// The first division in `key` that a tensor has made floating point. One whose quotient is rounded or cast
/// to an integer does not count, because the user has then said what it should be.
fn unrounded_division(key: &Expr) -> Option<&Expr> {
    let mut found = None;
    let _ = key.apply(|expr| {
        Ok(match expr {
            Expr::BinaryExpr(binary) if dividend_in(&binary.left).is_some() => {
                found = Some(expr);
                TreeNodeRecursion::Stop
            }
            // This cast is the user's: type coercion never casts a double to an integer.
            Expr::Cast(cast) if cast.field.data_type().is_integer() => TreeNodeRecursion::Jump,
            Expr::ScalarFunction(call) if matches!(call.name(), "trunc" | "floor" | "ceil" | "round") => {
                TreeNodeRecursion::Jump
            }
            // An inner call gets a warning of its own.
            _ if key_function(expr).is_some() => TreeNodeRecursion::Jump,
            _ => TreeNodeRecursion::Continue,
        })
    });
    found
}

fn key_warning(function: &str, division: &Expr) -> String {
    let division = as_written(division);
    format!(
        "{division} in {function}() is floating point here, because the call makes a tensor or stands in one, \
         so 25 / 10 is the key 2.5 and not 2. For whole numbers, write trunc({division}). To keep the ids of a \
         trained model and end this warning, write CAST(... AS DOUBLE) around the dividend"
    )
}
