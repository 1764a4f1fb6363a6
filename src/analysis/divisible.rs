//! Finds the scans that a query can be divided by, so that a cluster's executors can each run it on a
//! share of their rows.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{JoinType, LogicalPlan};

use crate::source::{Table, TableOrigin};
use crate::sql::Plan;

/// The scans that a query can be divided by. Running the query on each piece of each of these scans, with
/// the rest of them empty, gives every row of its result once.
#[derive(Default)]
pub(crate) struct Divisible {
    /// Each scan's name and table.
    pub scans: Vec<(String, Arc<dyn Table>)>,
    /// Whether each such run also reads some other scan in full.
    pub reads_more: bool,
}

impl Plan {
    /// Returns `None` if a row of the result can depend on several rows of each table, as in a sort.
    pub fn divisible(&self) -> Option<Divisible> {
        let mut uses = HashMap::<String, usize>::new();
        let count = |node: &LogicalPlan| {
            if let Some((name, _)) = scan_at(node) {
                *uses.entry(name).or_default() += 1;
            }
            Ok(TreeNodeRecursion::Continue)
        };
        self.logical.apply_with_subqueries(count).ok()?;
        // A share is assigned by the scan's name, so it would also cut short any other use of that name in
        // the plan.
        let scans =
            driving_scans(&self.logical).filter(|scans| scans.iter().all(|(name, _)| uses[name] == 1))?;
        Some(Divisible { reads_more: uses.len() > scans.len(), scans })
    }
}

fn scan_at(node: &LogicalPlan) -> Option<(String, Arc<dyn Table>)> {
    crate::sql::scan_at(node).map(|scan| (scan.name.clone(), scan.table.clone()))
}

/// The scans that `node` can be divided by: each row of its result stems from one row of one of them.
/// Either side of an inner join would do, and the larger is chosen.
fn driving_scans(node: &LogicalPlan) -> Option<Vec<(String, Arc<dyn Table>)>> {
    use JoinType::*;
    use LogicalPlan::*;
    match node {
        TableScan(_) => Some(vec![scan_at(node)?]),
        Projection(_) | Filter(_) | SubqueryAlias(_) | Unnest(_) | Union(_) => {
            Some(node.inputs().into_iter().map(driving_scans).collect::<Option<Vec<_>>>()?.concat())
        }
        Join(join) => match join.join_type {
            Left | LeftSemi | LeftAnti | LeftMark => driving_scans(&join.left),
            Right | RightSemi | RightAnti | RightMark => driving_scans(&join.right),
            Inner => [&join.left, &join.right]
                .into_iter()
                .filter_map(|side| driving_scans(side))
                .max_by_key(|scans| bytes_of(scans)),
            Full => None,
        },
        _ => None,
    }
}

/// The total size of the files behind `scans`. A table in memory counts as 0.
pub(crate) fn bytes_of(scans: &[(String, Arc<dyn Table>)]) -> u64 {
    let of_table = |(_, table): &(String, Arc<dyn Table>)| match table.origin() {
        TableOrigin::Files(files) => files.iter().map(|file| file.bytes()).sum(),
        TableOrigin::Memory(..) => 0,
    };
    scans.iter().map(of_table).sum()
}
