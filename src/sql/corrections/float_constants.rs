//! Rounds a constant to float32 where it is compared with one, as DuckDB, pandas and Polars do.
//!
//! DataFusion compares two doubles. The float32 that is stored for 0.7 is then less than the constant `0.7`, so
//! `x >= 0.7` leaves it out.

use std::cell::LazyCell;

use arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::{TypeCoercion, TypeCoercionRewriter};

use super::float_and_decimal::is_comparison;

/// It must come before type coercion, whose casts cannot be told from the user's own.
pub(super) fn round_beside_float32(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !node.expressions().iter().any(|expr| expr.exists(|part| Ok(is_constant(part))).unwrap_or(false)) {
        return Ok(Transformed::no(node));
    }
    let inputs: Vec<LogicalPlan> = node.inputs().into_iter().cloned().collect();
    let schema = merge_schema(&node.inputs());
    // Until its types are coerced, a UNION or a CASE claims the type of its first branch, although another may be a
    // double. Coercing takes time, so it is done only to confirm that an operand is a float32.
    let final_schema = LazyCell::new(|| coerced_schema(&inputs));
    let is_float32 = |operand: &Expr| {
        matches!(operand.get_type(&schema), Ok(DataType::Float32))
            && matches!(
                final_schema.as_ref().map(|schema| final_type(operand, schema)),
                Ok(Ok(DataType::Float32))
            )
    };
    let round = |expr: Expr| {
        let (mut constants, mut others) = (0, Vec::new());
        if is_comparison(&expr) {
            expr.apply_children(|operand| {
                constants += usize::from(is_constant(operand));
                others.extend(operand.as_literal().is_none().then_some(operand));
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        if constants == 0 || others.is_empty() || !others.into_iter().all(is_float32) {
            return Ok(Transformed::no(expr));
        }
        // A cast leaves the name of the expression as it is, where another literal would change it.
        expr.map_children(|operand| {
            Ok(Transformed::yes(if is_constant(&operand) {
                cast(operand, DataType::Float32)
            } else {
                operand
            }))
        })
    };
    node.map_expressions(|expr| expr.transform_up(round))
}

/// Whether this is a literal double within the range of float32. Any other would become zero or infinity.
fn is_constant(expr: &Expr) -> bool {
    matches!(expr, Expr::Literal(ScalarValue::Float64(Some(value)), _) if *value == 0.0 || (*value as f32).is_normal())
}

fn coerced_schema(inputs: &[LogicalPlan]) -> Result<DFSchema> {
    let coerce = |input: &LogicalPlan| TypeCoercion::new().analyze(input.clone(), &ConfigOptions::default());
    let coerced: Vec<LogicalPlan> = inputs.iter().map(coerce).collect::<Result<_>>()?;
    Ok(merge_schema(&Vec::from_iter(&coerced)))
}

fn final_type(operand: &Expr, schema: &DFSchema) -> Result<DataType> {
    operand.clone().rewrite(&mut TypeCoercionRewriter::new(schema))?.data.get_type(schema)
}
