//! Makes `array_agg(x ORDER BY t)` quick, by sorting all the rows once. DataFusion would sort each group by
//! itself, and hold each of its values as an object of its own. Either way, tied rows are made to keep the
//! order of the input.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::error::Result;
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, Sort, SortExpr, ident};
use datafusion::optimizer::AnalyzerRule;

use crate::exec::RunContext;

/// The aggregates that the order of the rows cannot matter to, beyond the rounding of a sum.
const IGNORE_ORDER: [&str; 8] = ["count", "sum", "avg", "min", "max", "bool_and", "bool_or", "median"];

/// The aggregates that take the rows as they come, if they are given no order.
const FOLLOW_ORDER: [&str; 4] = ["array_agg", "string_agg", "first_value", "last_value"];
const ROW_NUMBER: &str = "#input_row";

/// It changes the order of the groups and of ties, so it leaves alone the queries that release 0.1.0 could
/// run.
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
            LogicalPlan::Aggregate(aggregate) if aggregate.aggr_expr.iter().any(has_open_ties) => {
                with_ties_in_order(aggregate).map(Transformed::yes)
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

/// The one order that all those of the aggregate's calls ask for that depend on the order of the rows.
fn shared_order(aggregate: &Aggregate) -> Option<&[SortExpr]> {
    let calls: Vec<&AggregateFunction> = aggregate.aggr_expr.iter().map(call_in).collect::<Option<_>>()?;
    let mut lists = calls.into_iter().filter(|call| !IGNORE_ORDER.contains(&call.func.name())).peekable();
    let order = &lists.peek()?.params.order_by;
    let is_alike = |call: &AggregateFunction| {
        FOLLOW_ORDER.contains(&call.func.name()) && !call.params.distinct && call.params.order_by == *order
    };
    let is_plain_key = |key: &Expr| !matches!(key, Expr::GroupingSet(_)) && !key.is_volatile();
    (!order.is_empty() && lists.all(is_alike) && aggregate.group_expr.iter().all(is_plain_key))
        .then_some(order)
}

fn sorted_first(aggregate: &Aggregate, order: &[SortExpr]) -> Result<LogicalPlan> {
    let by_group = aggregate.group_expr.iter().map(|key| key.clone().unalias().sort(true, false));
    let keys = by_group.chain(order.iter().cloned()).collect();
    let sorted = LogicalPlan::Sort(Sort { expr: keys, input: aggregate.input.clone(), fetch: None });
    with_calls(aggregate, sorted, |_, call| call.params.order_by.clear())
}

/// Whether `expr` is a call with an order that does not end with the number of the row.
fn has_open_ties(expr: &Expr) -> bool {
    let is_row_number =
        |key: &SortExpr| key.expr.try_as_col().is_some_and(|column| column.name == ROW_NUMBER);
    call_in(expr).is_some_and(|AggregateFunction { func, params }| {
        FOLLOW_ORDER.contains(&func.name())
            && !params.distinct
            && params.order_by.last().is_some_and(|key| !is_row_number(key))
    })
}

fn with_ties_in_order(aggregate: &Aggregate) -> Result<LogicalPlan> {
    let numbered = LogicalPlanBuilder::from(aggregate.input.clone())
        .window([row_number().alias(ROW_NUMBER)])?
        .build()?;
    with_calls(aggregate, numbered, |expr, call| {
        call.params.order_by.extend(has_open_ties(expr).then(|| ident(ROW_NUMBER).sort(true, false)))
    })
}

/// The aggregate over `input`, with each call changed and its name kept.
fn with_calls(
    aggregate: &Aggregate,
    input: LogicalPlan,
    change: impl Fn(&Expr, &mut AggregateFunction),
) -> Result<LogicalPlan> {
    let changed = |expr: &Expr| {
        let Some(mut call) = call_in(expr).cloned() else {
            return expr.clone();
        };
        change(expr, &mut call);
        NamePreserver::new_for_projection().save(expr).restore(Expr::AggregateFunction(call))
    };
    let (keys, calls) = (aggregate.group_expr.clone(), aggregate.aggr_expr.iter().map(changed).collect());
    Aggregate::try_new_with_schema(Arc::new(input), keys, calls, aggregate.schema.clone())
        .map(LogicalPlan::Aggregate)
}
