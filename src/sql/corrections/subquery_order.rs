//! Keeps a subquery's `ORDER BY` where a value above it depends on the order of the rows.
//!
//! DataFusion drops a sort that no operator asks for. `array_agg(x)` and `lag(x) OVER ()` ask for none,
//! so over a sorted view they would take the rows in the file's order. The same goes for a join,
//! whose result is in the order of its inputs.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::Distribution;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::output_requirements::OutputRequirementExec;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use crate::pipeline::runs_on_workers;
use crate::sql::joins::is_join;

/// It must run before DataFusion's own rules, while every sort in the plan is one that the user wrote.
#[derive(Debug)]
pub(super) struct KeepSubqueryOrder;

impl PhysicalOptimizerRule for KeepSubqueryOrder {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        keep_sorts(plan, false, runs_on_workers(config)).data()
    }

    fn name(&self) -> &str {
        "keep_subquery_order"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

fn keep_sorts(
    node: Arc<dyn ExecutionPlan>,
    is_order_used: bool,
    joins_keep_order: bool,
) -> Result<Transformed<Arc<dyn ExecutionPlan>>> {
    // A sort with a LIMIT is never dropped.
    let unlimited_sort = node.downcast_ref::<SortExec>().filter(|sort| sort.fetch().is_none());
    let ordering = unlimited_sort.map(|sort| sort.expr().clone());
    let is_used_below = if is_join(&*node) {
        joins_keep_order
    } else {
        let passes_order_on = !node.is::<SortExec>() && !node.is::<AggregateExec>();
        uses_row_order(&*node) || is_order_used && passes_order_on
    };
    let node = node.map_children(|child| keep_sorts(child, is_used_below, joins_keep_order))?;
    Ok(match ordering.filter(|_| is_order_used) {
        // DataFusion takes this operator out again once it has placed the sorts.
        Some(ordering) => Transformed::yes(Arc::new(OutputRequirementExec::new(
            node.data,
            Some(ordering.into()),
            Distribution::SinglePartition,
            None,
        ))),
        None => node,
    })
}

fn uses_row_order(node: &dyn ExecutionPlan) -> bool {
    if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        return aggregate.aggr_expr().iter().any(|call| {
            let follows_rows = ["array_agg", "string_agg", "first_value", "last_value", "nth_value"];
            call.order_bys().is_empty() && follows_rows.contains(&call.fun().name())
        });
    }
    let streaming = node.downcast_ref::<BoundedWindowAggExec>().map(BoundedWindowAggExec::window_expr);
    let windows = streaming.or(node.downcast_ref::<WindowAggExec>().map(WindowAggExec::window_expr));
    windows
        .into_iter()
        .flatten()
        .any(|window| window.partition_by().is_empty() && window.order_by().is_empty())
}
