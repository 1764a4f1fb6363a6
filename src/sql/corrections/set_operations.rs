//! Makes `EXCEPT ALL` and `INTERSECT ALL` count duplicates.
//!
//! DataFusion plans them as an anti join and a semi join, so one row on the right matches every copy
//! of it on the left. We number the copies of each row on both sides, and join on that number too:
//! `(1), (1), (1) EXCEPT ALL (1)` becomes `(1, 1), (1, 2), (1, 3)` without `(1, 1)`, which leaves two.

use std::sync::Arc;

use datafusion::common::NullEquality;
use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, Join, JoinType, LogicalPlan, LogicalPlanBuilder, ident,
};

const POSITION: &str = "#position";
const LEFT_COPY: &str = "#left_copy";
const RIGHT_COPY: &str = "#right_copy";

pub(super) fn count_duplicates(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let join = match node {
        LogicalPlan::Join(join) if is_set_operation(&join) && !is_distinct(&join.left) => join,
        other => return Ok(Transformed::no(other)),
    };
    let (left_keys, right_keys): (Vec<Expr>, Vec<Expr>) = join.on.iter().cloned().unzip();
    let copy_number = |keys, name| row_number().partition_by(keys).build().map(|number| number.alias(name));
    let left = LogicalPlanBuilder::from(join.left)
        .window([row_number().alias(POSITION)])?
        .window([copy_number(left_keys, LEFT_COPY)?])?;
    let right = LogicalPlanBuilder::from(join.right).window([copy_number(right_keys, RIGHT_COPY)?])?;
    let counted = Join::try_new(
        Arc::new(left.build()?),
        Arc::new(right.build()?),
        [join.on, vec![(ident(LEFT_COPY), ident(RIGHT_COPY))]].concat(),
        None,
        join.join_type,
        join.join_constraint,
        join.null_equality,
        false,
    )?;
    // Numbering the copies sorts the rows, and saved loader states count in the left side's order.
    let in_order = LogicalPlanBuilder::from(LogicalPlan::Join(counted))
        .sort([ident(POSITION).sort(true, false)])?
        .project(join.schema.columns().into_iter().map(Expr::Column))?;
    in_order.build().map(Transformed::yes)
}

/// Before the optimizer, no join that a user writes takes two nulls for equal keys.
fn is_set_operation(join: &Join) -> bool {
    matches!(join.join_type, JoinType::LeftAnti | JoinType::LeftSemi)
        && join.null_equality == NullEquality::NullEqualsNull
}

/// Without `ALL`, the left side has one copy of each row, and the plain join is right.
fn is_distinct(side: &LogicalPlan) -> bool {
    matches!(side, LogicalPlan::Distinct(datafusion::logical_expr::Distinct::All(_)))
}
