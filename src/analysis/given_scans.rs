//! Chooses the scans that read the rows which a transform is given. Every other scan keeps its table.

use std::collections::HashSet;

use datafusion::common::JoinType;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

use super::lineage::{dependencies, dependencies_of};
use crate::roles::{is_checked_as_label, is_served};
use crate::source::ScanTable;
use crate::sql::{Plan, scan_at};

/// Every scan in `plan` and its subqueries.
pub(crate) fn scans_in(plan: &LogicalPlan) -> Vec<ScanTable> {
    let mut scans = Vec::new();
    let _ = plan.apply_with_subqueries(|node| {
        scans.extend(scan_at(node).cloned());
        Ok(TreeNodeRecursion::Continue)
    });
    scans
}

/// A scan that the plan's rows can be said to come from.
struct Candidate<'p> {
    scan: &'p ScanTable,
    is_aggregated: bool,
}

/// The inputs whose rows `node` keeps. The other side of an outer join is only looked things up in.
fn row_inputs(node: &LogicalPlan) -> Vec<&LogicalPlan> {
    use JoinType::*;
    match node {
        LogicalPlan::Join(join) => match join.join_type {
            Inner | Full => node.inputs(),
            Left | LeftSemi | LeftAnti | LeftMark => vec![&join.left],
            Right | RightSemi | RightAnti | RightMark => vec![&join.right],
        },
        LogicalPlan::RecursiveQuery(_) => Vec::new(),
        _ => node.inputs(),
    }
}

/// They are in the order of the query's text.
fn candidates(node: &LogicalPlan) -> Vec<Candidate<'_>> {
    let mut found: Vec<_> = row_inputs(node).into_iter().flat_map(candidates).collect();
    found.iter_mut().for_each(|below| below.is_aggregated |= matches!(node, LogicalPlan::Aggregate(_)));
    found.extend(scan_at(node).map(|scan| Candidate { scan, is_aggregated: false }));
    found
}

/// The names of `chosen`, and of the scans of the same table that take its place in other branches of a union.
fn with_twins(node: &LogicalPlan, chosen: &ScanTable) -> Vec<String> {
    let by_input = row_inputs(node).into_iter().map(|input| with_twins(input, chosen));
    let mut by_input: Vec<Vec<String>> = by_input.filter(|scans| !scans.is_empty()).collect();
    match (scan_at(node), node) {
        (Some(scan), _) if scan.table.origin().name(0) == chosen.table.origin().name(0) => {
            vec![scan.name.clone()]
        }
        (_, LogicalPlan::Join(_)) if !by_input.is_empty() => {
            by_input.swap_remove(by_input.iter().position(|scans| scans.contains(&chosen.name)).unwrap_or(0))
        }
        _ => by_input.concat(),
    }
}

impl Plan {
    /// The names of the scans for the given rows, among those that are allowed. It is empty if there is none.
    ///
    /// That is the first table in `FROM` that is not aggregated. It gives way to a larger table that has the label
    /// and is also needed for the features, as `ratings` is in `users JOIN ratings JOIN items`.
    pub fn given_scans(&self, is_allowed: impl Fn(&ScanTable) -> bool) -> Vec<String> {
        let mut candidates = candidates(&self.logical);
        candidates.retain(|candidate| is_allowed(candidate.scan));
        candidates.sort_by_key(|candidate| candidate.is_aggregated);
        let Some(first) = candidates.first() else {
            return Vec::new();
        };
        let (labelled, served) = (self.scans_behind(is_checked_as_label), self.scans_behind(is_served));
        let bytes = |candidate: &Candidate| candidate.scan.table.origin().comparable_bytes();
        let takes_over = |other: &&Candidate| {
            let name = &*other.scan.name;
            let is_needed = served.contains(name) || joins_on(&self.logical, name) > 1;
            labelled.contains(name) && is_needed && !other.is_aggregated && bytes(other) > bytes(first)
        };
        let other = candidates.iter().find(takes_over).filter(|_| !labelled.contains(&*first.scan.name));
        with_twins(&self.logical, other.unwrap_or(first).scan)
    }

    /// The names of the scans that go into the outputs whose names are sought.
    fn scans_behind(&self, is_sought: fn(&str) -> bool) -> HashSet<&str> {
        let outputs = (0..self.schema.fields().len()).filter(|at| is_sought(self.schema.field(*at).name()));
        outputs
            .flat_map(|at| dependencies(&self.logical, at))
            .map(|dependency| &*dependency.scan.name)
            .collect()
    }
}

/// How many joins have a condition on the scan called `scan`.
fn joins_on(node: &LogicalPlan, scan: &str) -> usize {
    let has_scan =
        |condition| dependencies_of(condition, node).iter().any(|dependency| dependency.scan.name == scan);
    let is_own = matches!(node, LogicalPlan::Join(join) if join.filter.iter().any(has_scan));
    usize::from(is_own) + node.inputs().into_iter().map(|input| joins_on(input, scan)).sum::<usize>()
}
