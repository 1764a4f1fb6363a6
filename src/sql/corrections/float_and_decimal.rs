//! Compares a float with a decimal as two floats, as DuckDB and PostgreSQL do.
//!
//! DataFusion turns the float into a decimal. That rounds it, so that unequal values match, and it fails on NaN
//! and on large values.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, cast};

/// It must come before type coercion, whose casts cannot be told from the user's own.
pub(super) fn compare_as_floats(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
    node.map_expressions(|expr| {
        if !expr.exists(|part| Ok(is_comparison(part)))? {
            return Ok(Transformed::no(expr));
        }
        let name = names.save(&expr);
        Ok(expr.transform_up(|part| cast_decimals(part, &schema))?.update_data(|expr| name.restore(expr)))
    })
}

pub(super) fn is_comparison(expr: &Expr) -> bool {
    use Operator::*;
    match expr {
        Expr::BinaryExpr(binary) => {
            matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
        }
        other => matches!(other, Expr::Between(_) | Expr::InList(_) | Expr::InSubquery(_)),
    }
}

fn cast_decimals(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    if !is_comparison(&expr) {
        return Ok(Transformed::no(expr));
    }
    // An operand that has no type is an error, which type coercion will report.
    let type_of = |operand: &Expr| operand.get_type(schema).unwrap_or(DataType::Null);
    let mut types = Vec::new();
    expr.apply_children(|operand| {
        types.push(type_of(operand));
        Ok(TreeNodeRecursion::Continue)
    })?;
    if let Expr::InSubquery(test) = &expr {
        types.push(test.subquery.subquery.schema().field(0).data_type().clone());
    }
    let widest_float = types.iter().filter(|own| own.is_floating()).max_by_key(|own| own.primitive_width());
    let Some(float) = widest_float.filter(|_| types.iter().any(DataType::is_decimal)) else {
        return Ok(Transformed::no(expr));
    };
    if let Expr::InSubquery(test) = &mut expr
        && types.last().is_some_and(DataType::is_decimal)
    {
        let rows = &mut test.subquery.subquery;
        let item = cast(Expr::from(rows.schema().qualified_field(0)), float.clone()).alias("#float");
        *rows = LogicalPlanBuilder::from(rows.clone()).project([item])?.build()?.into();
    }
    let cast_decimal = |operand: Expr| {
        Ok(Transformed::yes(if type_of(&operand).is_decimal() {
            cast(operand, float.clone())
        } else {
            operand
        }))
    };
    expr.map_children(cast_decimal)
}
