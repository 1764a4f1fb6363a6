//! Makes each join stream its larger side, and keep only the smaller in memory.
//!
//! The choice decides the order of the rows, so it rests on nothing but the plan and the sizes of the files.
//! A change to it needs a new version of the loader's state.

use std::sync::Arc;

use colfeed_tensor::bytes_per_row;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};

use super::operator::{runs_on_workers, scan_of};

/// What an input of unknown size counts for, such as a series or a table that the script has created.
const UNKNOWN_BYTES: u64 = 16 << 20;
/// An aggregate is taken to be this many times smaller than its input, so that a table which is joined with
/// its own statistics is streamed.
const GROUP_ROWS: u64 = 16;

/// DataFusion's joins keep their left input in memory, and stream the right. This swaps the two where the left
/// is no smaller. It must run before the rules that rely on the order of a join's rows.
#[derive(Debug)]
pub(crate) struct StreamLargerSide;

impl PhysicalOptimizerRule for StreamLargerSide {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if !runs_on_workers(config) {
            return Ok(plan);
        }
        let swap = |node: Arc<dyn ExecutionPlan>| {
            let swapped = if let Some(join) = node.downcast_ref::<HashJoinExec>() {
                // DataFusion has no mirror image of the join that `NOT IN` becomes.
                (!join.null_aware && left_is_larger(join)).then(|| join.swap_inputs(*join.partition_mode()))
            } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
                left_is_larger(join).then(|| join.swap_inputs())
            } else if let Some(join) = node.downcast_ref::<CrossJoinExec>() {
                left_is_larger(join).then(|| join.swap_inputs())
            } else {
                None
            };
            swapped.map_or(Ok(Transformed::no(node)), |swapped| swapped.map(Transformed::yes))
        };
        plan.transform_up(swap).data()
    }

    fn name(&self) -> &str {
        "stream_larger_side"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Whether the join's left input is at least as large as its right. A join of no files is left as it is.
pub(super) fn left_is_larger(join: &dyn ExecutionPlan) -> bool {
    let [left, right] = join.children()[..] else {
        return false;
    };
    let reads_table = |side: &Arc<dyn ExecutionPlan>| side.exists(|node| Ok(scan_of(&**node).is_some()));
    reads_table(left).unwrap_or(false) && likely_bytes(&**left) >= likely_bytes(&**right)
}

fn likely_bytes(node: &dyn ExecutionPlan) -> u64 {
    if let Some(scan) = scan_of(node) {
        // A transform's own rows are always streamed, so that they keep their order.
        return if scan.table.is_stand_in() { u64::MAX } else { scan.table.origin().comparable_bytes() };
    }
    let row_bytes = bytes_per_row(node.schema().fields()).max(1) as u64;
    let inputs = node.children().into_iter().map(|input| likely_bytes(&**input)).reduce(u64::saturating_add);
    let bytes = match (inputs, node.downcast_ref::<AggregateExec>()) {
        (Some(_), Some(aggregate)) if aggregate.group_expr().is_empty() => 0,
        (Some(bytes), Some(_)) => bytes / GROUP_ROWS,
        (Some(bytes), None) => bytes,
        (None, _) => {
            let statistics = StatisticsContext::new().compute(node, &StatisticsArgs::new());
            let rows = statistics.ok().and_then(|known| known.num_rows.get_value().copied());
            rows.map_or(UNKNOWN_BYTES, |rows| (rows as u64).saturating_mul(row_bytes))
        }
    };
    node.fetch().map_or(bytes, |rows| bytes.min((rows as u64).saturating_mul(row_bytes)))
}
