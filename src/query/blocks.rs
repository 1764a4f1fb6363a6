//! What a block shuffle needs of a query: the scan that can be read in blocks, and how many rows each block gives.

use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident};
use futures::TryStreamExt;

use super::Query;
use crate::error::{Error, Result};
use crate::exec::{RunContext, Segment};
use crate::pipeline::streamed_scan;
use crate::source::{RowAddress, ScanOutput, ScanTable, refuse_unless_in_blocks};
use crate::sql::{Plan, scan_at, with_scan_outputs};

const ADDRESS: &str = "#block_row";

/// The scan whose blocks a loader can shuffle.
pub(crate) struct BlockScan {
    pub scan: ScanTable,
    /// Whether each row of the scan is exactly one row of the loader.
    pub keeps_every_row: bool,
}

fn refusal(reason: &str) -> Error {
    Error::setting(format!(
        "this query cannot be shuffled in blocks, because {reason}. Export its result to Parquet and shuffle that in \
         blocks, or use the global shuffle, which builds a cache"
    ))
}

/// Why the rows of `plan` do not come one by one from a single scan.
fn obstacle(plan: &LogicalPlan) -> &'static str {
    use LogicalPlan::*;
    let has = |test: fn(&LogicalPlan) -> bool| plan.exists(|node| Ok(test(node))).unwrap_or(false);
    if has(|node| matches!(node, Window(_))) {
        "a window function needs the rows around each row"
    } else if has(|node| matches!(node, Aggregate(_) | Distinct(_))) {
        "an aggregate or DISTINCT needs all the rows at once"
    } else if has(|node| matches!(node, Sort(_))) {
        "ORDER BY needs all the rows at once"
    } else if has(|node| matches!(node, Limit(_))) {
        "LIMIT depends on the order in which the rows are read"
    } else if has(|node| matches!(node, Union(_))) {
        "a UNION reads its tables one after the other, where a folder or a pattern would make them one table"
    } else if has(|node| matches!(node, Join(_) | Subquery(_))) {
        "its join has no equality to look rows up by, or has to keep the rows of the smaller table that match nothing"
    } else {
        "its rows do not come one by one from the rows of a file"
    }
}

/// A plan that gives the address in `scan` of each row of the loader.
fn addresses(plan: &Plan, split: Option<&str>, scan: &str) -> Result<Plan> {
    let outputs = [(ADDRESS.to_owned(), ScanOutput::RowAddress)];
    let rows = with_scan_outputs(&plan.rows_of(split)?, scan, &outputs)?;
    let rows = rows.ok_or_else(|| refusal(obstacle(&plan.logical)))?;
    Ok(plan.with_logical(LogicalPlanBuilder::from(rows).project([ident(ADDRESS)])?.build()?))
}

impl Query {
    /// Fails, with the reason, if the rows of `split` cannot be read in blocks.
    pub(crate) fn block_scan(&self, split: Option<&str>) -> Result<BlockScan> {
        self.with_plain_plan(async |plan, run| {
            let state = plan.state(run);
            let rows = plan.rows_of(split)?;
            let physical = state.create_physical_plan(&rows).await?;
            let name = &streamed_scan(&physical).ok_or_else(|| refusal(obstacle(&rows)))?.name;
            // The physical scan has only the columns that this release's optimizer has kept. The row order depends on
            // their size, so they are taken from the query as it was written.
            let mut scan = None;
            rows.exists(|node| {
                Ok(scan_at(node)
                    .filter(|own| own.name == *name)
                    .inspect(|own| scan = Some((*own).clone()))
                    .is_some())
            })?;
            let scan = scan.ok_or_else(|| refusal(obstacle(&rows)))?;
            refuse_unless_in_blocks(&*scan.table)?;
            let counting = addresses(plan, split, name)?;
            if counting.with_logical(state.optimize(&counting.logical)?).is_volatile() {
                return Err(refusal(
                    "random() or the like chooses its rows, so they cannot be counted beforehand",
                ));
            }
            Ok(BlockScan { scan, keeps_every_row: plan.with_logical(rows).keeps_every_row() })
        })
    }

    /// How many rows of `split` come from each of `blocks`, which must cover the scan in order. It reads only the
    /// columns that decide whether a row counts.
    pub(crate) fn count_in_blocks(
        &self,
        split: Option<&str>,
        scan: &str,
        blocks: &[Segment],
    ) -> Result<Vec<u64>> {
        let starts: Vec<u64> =
            blocks.iter().map(|block| RowAddress::new(block.file, block.first_line).0).collect();
        self.with_plain_plan(async |plan, run| {
            // The epochs give the warnings about these rows.
            let mut batches = addresses(plan, split, scan)?.execute(&RunContext::new(&run.workers)).await?;
            let mut counts = vec![0; starts.len()];
            let mut block = 0;
            while let Some(batch) = batches.try_next().await? {
                for address in batch.column(0).as_primitive::<UInt64Type>().values() {
                    if *address < starts[block] || starts.get(block + 1).is_some_and(|next| next <= address) {
                        block = starts.partition_point(|start| start <= address) - 1;
                    }
                    counts[block] += 1;
                }
            }
            Ok(counts)
        })
    }

    /// The types that the query's CSV columns have been given so far.
    pub(crate) fn guessed_types(&self) -> serde_json::Value {
        self.tables().iter().map(|table| serde_json::json!(table.guessed_types())).collect()
    }
}
