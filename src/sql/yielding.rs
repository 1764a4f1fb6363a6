//! Makes joins yield to the async runtime, so that a long one can be cancelled.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::CooperativeExec;

use super::joins::is_join;

/// Tokio gives a task 128 units of budget each time that it is polled, and each yielding operator takes one
/// before it polls its input. With too many of them above each other, no poll would ever reach a scan.
const MAX_YIELDING_JOINS: usize = 64;

/// Puts a `CooperativeExec` over each join. DataFusion by itself yields only in scans, and a join can make
/// any number of rows from one batch of a scan.
#[derive(Debug)]
pub(super) struct YieldAfterJoins;

impl PhysicalOptimizerRule for YieldAfterJoins {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        let mut wrapped = 0;
        let wrap = |node: Arc<dyn ExecutionPlan>| {
            if is_join(&*node) && wrapped < MAX_YIELDING_JOINS {
                wrapped += 1;
                Ok(Transformed::yes(Arc::new(CooperativeExec::new(node)) as _))
            } else {
                Ok(Transformed::no(node))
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
