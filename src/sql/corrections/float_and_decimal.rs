//! Compares a float with a decimal as two floats, as DuckDB and PostgreSQL do.
//!
//! DataFusion turns the float into a decimal. That rounds it, so that unequal values match, and it fails on NaN
//! and on large values.
//!
//! A constant such as `0.7` is a decimal too, to the person who writes it. Beside a float32 it is rounded to one, as
//! in DuckDB, pandas and Polars. As a double, it would be larger than the float32 that was stored for 0.7.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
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
        let correct =
            |part| narrow_constants(part, &schema)?.transform_data(|part| cast_decimals(part, &schema));
        Ok(expr.transform_up(correct)?.update_data(|expr| name.restore(expr)))
    })
}

fn is_comparison(expr: &Expr) -> bool {
    use Operator::*;
    match expr {
        Expr::BinaryExpr(binary) => {
            matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
        }
        other => matches!(other, Expr::Between(_) | Expr::InList(_) | Expr::InSubquery(_)),
    }
}

/// Rounds the constants of a comparison to float32, if all of its other operands have that type.
fn narrow_constants(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    if !is_comparison(&expr) {
        return Ok(Transformed::no(expr));
    }
    let mut types = Vec::new();
    expr.apply_children(|operand| {
        if operand.as_literal().is_none() {
            types.push(operand.get_type(schema).ok());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    if types.is_empty() || types.iter().any(|own| *own != Some(DataType::Float32)) {
        return Ok(Transformed::no(expr));
    }
    expr.map_children(|operand| {
        Ok(match operand {
            // A constant beyond the range of float32 would become zero or infinity, so it stays as it is.
            Expr::Literal(ScalarValue::Float64(Some(value)), metadata)
                if value == 0.0 || (value as f32).is_normal() =>
            {
                Transformed::yes(Expr::Literal(ScalarValue::Float32(Some(value as f32)), metadata))
            }
            other => Transformed::no(other),
        })
    })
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
