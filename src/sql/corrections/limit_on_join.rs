//! Keeps a `LIMIT` above an outer join.
//!
//! DataFusion copies it to the side whose rows are all kept, because SQL lets a limit take any rows. We
//! promise an order, so a limit has to take the first rows of that order. With the copy, a join would have
//! other rows, and might stream its other side, so that pages with `OFFSET` would lose some rows and repeat
//! others.

use datafusion::logical_expr::{JoinType, LogicalPlan};
use datafusion::optimizer::OptimizerConfig;

use crate::pipeline::runs_on_workers;

pub(super) fn must_stay(plan: &LogicalPlan, config: &dyn OptimizerConfig) -> bool {
    is_limited_outer_join(plan) && runs_on_workers(&config.options())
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
