//! Makes `array_agg(x ORDER BY t)` quick, by sorting all the rows once. DataFusion would sort each group by itself, and
//! hold each of its values as an object of its own.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::error::Result;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Sort, SortExpr};
use datafusion::optimizer::AnalyzerRule;

use crate::exec::RunContext;

/// The aggregates that the order of the rows cannot matter to, beyond the rounding of a sum.
const IGNORE_ORDER: [&str; 8] = ["count", "sum", "avg", "min", "max", "bool_and", "bool_or", "median"];

/// It changes the order of the groups and of ties, so it leaves alone the queries that release 0.1.0 could run.
#[derive(Debug)]
pub(super) struct SortForOrderedLists;

impl AnalyzerRule for SortForOrderedLists {
    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        if !RunContext::of(config).is_ok_and(|run| run.has_stable_sorts) {
            return Ok(plan);
        }
        let rewrite = |node: LogicalPlan| match &node {
            LogicalPlan::Aggregate(aggregate) if let Some(order) = shared_order(aggregate) => {
                sorted_first(aggregate, order).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        };
        plan.transform_up_with_subqueries(rewrite).data()
    }

    fn name(&self) -> &str {
        "sort_for_ordered_lists"
    }
}

fn call_in(expr: &Expr) -> Option<&AggregateFunction> {
    match expr {
        Expr::Alias(alias) => call_in(&alias.expr),
        Expr::AggregateFunction(call) => Some(call),
        _ => None,
    }
}

/// The one order that all the aggregate's lists ask for, if none of its other calls depends on the order of the rows.
fn shared_order(aggregate: &Aggregate) -> Option<&[SortExpr]> {
    let calls: Vec<&AggregateFunction> = aggregate.aggr_expr.iter().map(call_in).collect::<Option<_>>()?;
    let mut lists = calls.into_iter().filter(|call| !IGNORE_ORDER.contains(&call.func.name())).peekable();
    let order = &lists.peek()?.params.order_by;
    let is_alike = |call: &AggregateFunction| {
        call.func.name() == "array_agg" && !call.params.distinct && call.params.order_by == *order
    };
    let is_plain_key = |key: &Expr| !matches!(key, Expr::GroupingSet(_)) && !key.is_volatile();
    (!order.is_empty() && lists.all(is_alike) && aggregate.group_expr.iter().all(is_plain_key))
        .then_some(order)
}

fn sorted_first(aggregate: &Aggregate, order: &[SortExpr]) -> Result<LogicalPlan> {
    let by_group = aggregate.group_expr.iter().map(|key| key.clone().unalias().sort(true, false));
    let keys = by_group.chain(order.iter().cloned()).collect();
    let sorted = LogicalPlan::Sort(Sort { expr: keys, input: aggregate.input.clone(), fetch: None });
    let without_order = |expr: &Expr| {
        let mut call = call_in(expr).expect("all are calls").clone();
        call.params.order_by.clear();
        NamePreserver::new_for_projection().save(expr).restore(Expr::AggregateFunction(call))
    };
    let calls = aggregate.aggr_expr.iter().map(without_order).collect();
    let (keys, schema) = (aggregate.group_expr.clone(), aggregate.schema.clone());
    Aggregate::try_new_with_schema(Arc::new(sorted), keys, calls, schema).map(LogicalPlan::Aggregate)
}
