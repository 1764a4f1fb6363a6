//! Makes `x IN (subquery)` NULL where SQL says that it is.
//!
//! With no match, the result is NULL if the subquery has a NULL, or if `x` is NULL and the subquery has
//! any row. DataFusion's joins give false there, which `NOT` turns into a row that should have been left
//! out. So wherever NULL and false lead to different rows, we spell the third case out.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::max;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{
    BinaryExpr, Expr, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, cast, lit,
};

pub(super) fn respect_nulls(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    match node {
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) => node.map_expressions(in_condition),
        other => Ok(Transformed::no(other)),
    }
}

/// `condition` keeps a row only if it is true, so NULL and false come to the same.
fn in_condition(condition: Expr) -> Result<Transformed<Expr>> {
    match condition {
        Expr::BinaryExpr(BinaryExpr { op: Operator::And | Operator::Or, .. }) => {
            condition.map_children(in_condition)
        }
        Expr::InSubquery(InSubquery { negated: false, .. }) => Ok(Transformed::no(condition)),
        other => other.transform_up(|expr| match expr {
            Expr::InSubquery(test) => three_valued(test).map(Transformed::yes),
            other => Ok(Transformed::no(other)),
        }),
    }
}

fn three_valued(test: InSubquery) -> Result<Expr> {
    let null = lit(ScalarValue::Boolean(None));
    let unknown = is_unknown((*test.expr).clone(), &test.subquery)?.is_true().and(null);
    let found = Expr::InSubquery(InSubquery { negated: false, ..test }).is_true();
    Ok(if test.negated { !found.or(unknown) } else { found.or(unknown) })
}

/// True if the subquery has a row that `value` cannot be compared with.
fn is_unknown(value: Expr, subquery: &Subquery) -> Result<Expr> {
    let rows = || LogicalPlanBuilder::from(subquery.subquery.clone());
    let item = Expr::from(subquery.subquery.schema().qualified_field(0));
    let over = |plan: LogicalPlan| Subquery { subquery: Arc::new(plan), ..subquery.clone() };
    if !subquery.outer_ref_columns.is_empty() {
        let exists = |plan| Expr::Exists(Exists::new(over(plan), false));
        let has_null = exists(rows().filter(item.is_null())?.build()?);
        return Ok(has_null.or(value.is_null().and(exists(rows().build()?))));
    }
    // An EXISTS with no condition would be joined with every row. This is NULL if there are no rows.
    let as_count = |truth: Expr| cast(truth, DataType::Int8);
    let has_null = rows().aggregate(Vec::<Expr>::new(), [max(as_count(item.is_null()))])?.build()?;
    Ok((Expr::ScalarSubquery(over(has_null)) + as_count(value.is_null())).gt(lit(0i8)))
}
