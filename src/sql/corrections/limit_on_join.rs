//! Keeps a `LIMIT` above an outer join.
//!
//! DataFusion copies it to the side whose rows are all kept, because SQL lets a limit take any rows. We promise
//! an order, so a limit has to take the first rows of that order. With the copy, a join would have other rows,
//! and might stream its other side, so that pages with `OFFSET` would lose some rows and repeat others.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{JoinType, LogicalPlan};
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};

use crate::pipeline::runs_on_workers;

/// DataFusion's rules for a logical plan, with ours in place of the one that pushes limits down.
pub(crate) fn sound_logical_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules = Optimizer::new().rules;
    for rule in rules.iter_mut().filter(|rule| rule.name() == PushDownLimit::new().name()) {
        *rule = Arc::new(PushLimitDownToJoins(PushDownLimit::new()));
    }
    rules
}

#[derive(Debug)]
struct PushLimitDownToJoins(PushDownLimit);

impl OptimizerRule for PushLimitDownToJoins {
    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if is_limited_outer_join(&plan) && runs_on_workers(&config.options()) {
            return Ok(Transformed::no(plan));
        }
        self.0.rewrite(plan, config)
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }
}

fn is_limited_outer_join(plan: &LogicalPlan) -> bool {
    let LogicalPlan::Limit(limit) = plan else {
        return false;
    };
    match &*limit.input {
        LogicalPlan::Join(join) => matches!(join.join_type, JoinType::Left | JoinType::Right),
        inner => is_limited_outer_join(inner),
    }
}
