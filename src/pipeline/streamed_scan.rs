//! Finds the scan whose rows a physical plan streams.

use std::sync::Arc;

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::unnest::UnnestExec;

use super::operator::{Chain, PipelineExec, scan_of};
use crate::source::ScanTable;

/// The scan from whose rows alone, one by one and in their order, the rows of `plan` come. So the result for some
/// segments of that scan is the results for each of them, one after the other. `None` if there is no such scan.
pub(crate) fn streamed_scan(plan: &Arc<dyn ExecutionPlan>) -> Option<&ScanTable> {
    let mut node = plan;
    let scan = loop {
        let chain = Chain::from(node);
        if node.fetch().is_some() || chain.has_leftovers() {
            return None;
        }
        let source = chain.source;
        if let Some(scan) = scan_of(&**source) {
            break scan;
        }
        node = match source.is::<PipelineExec>()
            || source.is::<UnnestExec>()
            || source.is::<ScalarSubqueryExec>()
        {
            true if source.fetch().is_none() => source.children()[0],
            _ => return None,
        };
    };
    // Segments are assigned by the scan's name, so they would also cut short any other use of it.
    let mut uses = 0;
    let count = |node: &Arc<dyn ExecutionPlan>| {
        uses += usize::from(scan_of(&**node).is_some_and(|other| other.name == scan.name));
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply(count).ok()?;
    (uses == 1).then_some(scan)
}
