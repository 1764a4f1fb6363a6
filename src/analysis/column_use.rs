//! Works out how far a query's result depends on the type of each column that it reads. A fit uses that to
//! decide which columns of new data to convert: see `features/fit/inputs.rs`.

use arrow::datatypes::DataType;
use colfeed_tensor::innermost;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator};

use super::lineage::all_dependencies_of;
use crate::features::fit::{ColumnUse, Usages};
use crate::features::{is_own_call, key_function};

/// The usage of each table column, over every expression in `plan` and its subqueries.
pub(crate) fn usages(plan: &LogicalPlan) -> Usages {
    let mut found = Usages::new();
    let _ = plan.apply_with_subqueries(|node| {
        let schema = merge_schema(&node.inputs());
        let mut record = |expr: &Expr, level: ColumnUse, tests_for_nan: bool| {
            for dependency in
                all_dependencies_of(expr, node).into_iter().filter(|dependency| !dependency.is_fused)
            {
                let usage = found.entry((dependency.scan.name.clone(), dependency.column)).or_default();
                usage.level = usage.level.max(level);
                usage.tests_for_nan |= tests_for_nan;
            }
        };
        let is_exact_number = |expr: &Expr| {
            expr.get_type(&schema).is_ok_and(|own| innermost(&own).is_integer() || own.is_decimal())
        };
        node.apply_expressions(|whole| {
            let bare = if let Expr::Alias(alias) = whole { &alias.expr } else { whole };
            // A projection that only selects or renames a column passes it on.
            if matches!((node, bare), (LogicalPlan::Projection(_), Expr::Column(_))) {
                return Ok(TreeNodeRecursion::Continue);
            }
            whole.apply(|expr| {
                match expr {
                    Expr::Column(_) => record(expr, ColumnUse::Computed, false),
                    Expr::ScalarFunction(call) if matches!(call.name(), "isnan" | "nanvl") => {
                        record(expr, ColumnUse::Computed, true)
                    }
                    _ if key_function(expr).is_some() => record(expr, ColumnUse::Key, false),
                    _ if type_sensitive_operand(expr).is_some_and(is_exact_number) => {
                        record(expr, ColumnUse::TypeDependent, false)
                    }
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })
        })
    });
    found
}

/// The operand of `expr`, if `expr` may give another result for an integer than for the same number as a
/// float.
fn type_sensitive_operand(expr: &Expr) -> Option<&Expr> {
    use Operator::*;
    let is_other_kind = |target: &DataType| !innermost(target).is_numeric();
    match expr {
        Expr::BinaryExpr(binary) => matches!(
            binary.op,
            Divide
                | StringConcat
                | BitwiseAnd
                | BitwiseOr
                | BitwiseXor
                | BitwiseShiftLeft
                | BitwiseShiftRight
        )
        .then_some(&binary.left),
        Expr::Cast(cast) if is_other_kind(cast.field.data_type()) => Some(&cast.expr),
        Expr::TryCast(cast) if is_other_kind(cast.field.data_type()) => Some(&cast.expr),
        Expr::ScalarFunction(call) if !takes_any_number(expr, call.name()) => call.args.first(),
        _ => None,
    }
}

/// Whether a function treats an integer as it does the same number as a float. All the feature functions
/// do. Of the others, only those listed here are known to.
fn takes_any_number(call: &Expr, name: &str) -> bool {
    const SAME_FOR_FLOATS: [&str; 14] = [
        "abs",
        "array_element",
        "array_slice",
        "checked",
        "coalesce",
        "get_field",
        "greatest",
        "least",
        "make_array",
        "named_struct",
        "nullif",
        "nvl",
        "round",
        "struct",
    ];
    is_own_call(call) || SAME_FOR_FLOATS.contains(&name)
}
