//! Keeps two of DataFusion's rules away from the nodes that they would get wrong.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::push_down_limit::PushDownLimit;
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};

use super::limit_on_join;

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

pub(crate) fn sound_logical_rules() -> Vec<Rule> {
    let restrict = |rule: Rule| match rule.name() {
        name if name == PushDownLimit::new().name() => {
            Arc::new(Restricted { rule, skips: limit_on_join::must_stay })
        }
        name if name == PushDownFilter::new().name() => {
            Arc::new(Restricted { rule, skips: |plan, _| filters_own_node(plan) })
        }
        _ => rule,
    };
    Optimizer::new().rules.into_iter().map(restrict).collect()
}

/// DataFusion would copy a condition with no column, such as `random() < 0.1`, to both sides of an
/// `ASOF JOIN`.
fn filters_own_node(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Filter(filter)
        if matches!(*filter.input, LogicalPlan::Extension(_)) || filters_own_node(&filter.input))
}

#[derive(Debug)]
struct Restricted {
    rule: Rule,
    skips: fn(&LogicalPlan, &dyn OptimizerConfig) -> bool,
}

impl OptimizerRule for Restricted {
    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        if (self.skips)(&plan, config) { Ok(Transformed::no(plan)) } else { self.rule.rewrite(plan, config) }
    }

    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }
}
