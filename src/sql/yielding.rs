//! Lets a join be stopped.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;

use super::joins::is_join;

/// A task has 128 units of budget each time that it is polled, and each yielding operator takes one
/// before it polls its input. With more of them above each other, no poll would ever reach a scan.
const MAX_YIELDING_JOINS: usize = 64;

/// DataFusion yields only in scans, and a join can make any number of rows from one batch of those.
#[derive(Debug)]
pub(super) struct YieldAfterJoins;

impl PhysicalOptimizerRule for YieldAfterJoins {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let mut joins = 0;
        let wrap = |node: Arc<dyn ExecutionPlan>| {
            let is_join = is_join(&*node);
            joins += usize::from(is_join);
            match is_join && joins <= MAX_YIELDING_JOINS {
                true => Ok(Transformed::yes(Arc::new(CooperativeExec::new(node)) as _)),
                false => Ok(Transformed::no(node)),
            }
        };
        plan.transform_up(wrap).data()
    }

    fn name(&self) -> &str {
        "yield_after_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
