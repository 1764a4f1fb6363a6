//! Corrects `IN` and `EXISTS` over a correlated aggregate with no `GROUP BY`.
//!
//! Such a subquery has a row even where nothing matches: its count is 0, and its maximum NULL. DataFusion
//! turns the test into a join, in which that row is lost. It does get scalar subqueries right, so we
//! write the test with those.

use std::sync::Arc;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, SkipType, Subquery, lit};

pub(super) fn keep_unmatched_rows(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    match node {
        LogicalPlan::Filter(_) => node.map_expressions(|condition| condition.transform_up(rewrite)),
        other => Ok(Transformed::no(other)),
    }
}

fn rewrite(expr: Expr) -> Result<Transformed<Expr>> {
    let (test, negated) = match &expr {
        Expr::Exists(Exists { subquery, negated }) => {
            refuse_offset(subquery)?;
            match OneRow::of(subquery) {
                Some(row) => (row.exists()?, *negated),
                None => return Ok(Transformed::no(expr)),
            }
        }
        Expr::InSubquery(InSubquery { expr: value, subquery, negated })
            if let Some(row) = OneRow::of(subquery) =>
        {
            (row.exists()?.and((**value).clone().eq(row.scalar(row.item.clone())?)), *negated)
        }
        _ => return Ok(Transformed::no(expr)),
    };
    Ok(Transformed::yes(if negated { !test } else { test }))
}

/// DataFusion drops the `OFFSET` of a correlated `EXISTS`.
fn refuse_offset(subquery: &Subquery) -> Result<()> {
    match &*subquery.subquery {
        LogicalPlan::Limit(limit)
            if !subquery.outer_ref_columns.is_empty()
                && !matches!(limit.get_skip_type()?, SkipType::Literal(0)) =>
        {
            plan_err!(
                "OFFSET is not supported in a correlated EXISTS. Compare (SELECT count(*) ...) with the offset"
            )
        }
        _ => Ok(()),
    }
}

/// The parts of `SELECT item FROM ... HAVING condition`.
struct OneRow<'a> {
    subquery: &'a Subquery,
    item: &'a Expr,
    having: Option<&'a Expr>,
    aggregate: &'a Arc<LogicalPlan>,
}

impl<'a> OneRow<'a> {
    /// `None` for a subquery of any other form, and for one that is not correlated.
    fn of(subquery: &'a Subquery) -> Option<Self> {
        let LogicalPlan::Projection(select) = &*subquery.subquery else {
            return None;
        };
        let (having, aggregate) = match &*select.input {
            LogicalPlan::Filter(having) => (Some(&having.predicate), &having.input),
            _ => (None, &select.input),
        };
        let is_one_row = matches!(&**aggregate, LogicalPlan::Aggregate(own) if own.group_expr.is_empty());
        let is_correlated = !subquery.outer_ref_columns.is_empty();
        (is_one_row && is_correlated).then_some(Self {
            subquery,
            item: select.expr.first()?,
            having,
            aggregate,
        })
    }

    /// Whether the row passes `HAVING`. It is never NULL.
    fn exists(&self) -> Result<Expr> {
        self.having.map_or(Ok(lit(true)), |condition| Ok(self.scalar(condition.clone())?.is_true()))
    }

    /// The value of `expr` on the aggregate's row.
    fn scalar(&self, expr: Expr) -> Result<Expr> {
        let select = Projection::try_new(vec![expr.unalias().alias("#value")], self.aggregate.clone())?;
        let plan = Arc::new(LogicalPlan::Projection(select));
        Ok(Expr::ScalarSubquery(Subquery { subquery: plan, ..self.subquery.clone() }))
    }
}
