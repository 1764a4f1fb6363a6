//! Chooses the scan that reads the rows which a transform is given. Every other scan keeps its table.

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

/// Whether some of the rows that `node` keeps come from something other than a file or a bound table.
fn has_rows_from_elsewhere(node: &LogicalPlan) -> bool {
    matches!(node, LogicalPlan::TableScan(_)) && scan_at(node).is_none()
        || row_inputs(node).into_iter().any(has_rows_from_elsewhere)
}

/// The scan that a transform's rows take the place of.
pub(crate) struct GivenScan {
    pub name: String,
    /// Whether the caller may well have another table in mind, whose values would then be ignored.
    pub is_doubtful: bool,
}

impl Plan {
    /// The scan for the given rows, among those that are allowed. `has_created_tables` says whether the script has
    /// made tables of its own from others.
    ///
    /// That is the first table in `FROM` that is not aggregated. It gives way to a larger table that has the label
    /// and is also needed for the features, as `ratings` is in `users JOIN ratings JOIN items`.
    pub fn given_scan(
        &self,
        is_allowed: impl Fn(&ScanTable) -> bool,
        has_created_tables: bool,
    ) -> Option<GivenScan> {
        let (labelled, served) = (self.scans_behind(is_checked_as_label), self.scans_behind(is_served));
        let all = candidates(&self.logical);
        // In a self-join, one scan may be there only for the label.
        let has_better_twin = |own: &ScanTable| {
            let is_better = |other: &Candidate| {
                other.scan.table.origin().name(0) == own.table.origin().name(0)
                    && !other.is_aggregated
                    && served.contains(&*other.scan.name)
            };
            !served.contains(&*own.name) && all.iter().any(is_better)
        };
        let mut candidates: Vec<&Candidate> =
            all.iter().filter(|own| is_allowed(own.scan) && !has_better_twin(own.scan)).collect();
        candidates.sort_by_key(|candidate| candidate.is_aggregated);
        let first = *candidates.first()?;
        let bytes = |candidate: &Candidate| candidate.scan.table.origin().comparable_bytes();
        let takes_over = |other: &&Candidate| {
            let name = &*other.scan.name;
            let is_needed = served.contains(name) || join_keys(&self.logical, name).len() > 1;
            labelled.contains(name) && is_needed && !other.is_aggregated && bytes(other) > bytes(first)
        };
        let other =
            candidates.iter().copied().find(takes_over).filter(|_| !labelled.contains(&*first.scan.name));
        let name = other.unwrap_or(first).scan.name.clone();
        let is_doubtful =
            self.gives_only_a_key(&name) || has_created_tables && has_rows_from_elsewhere(&self.logical);
        Some(GivenScan { name, is_doubtful })
    }

    /// Whether `scan` has one join, and all the features are looked up through it. Such a table may be a log of
    /// events, but it may just as well be a file of labels.
    fn gives_only_a_key(&self, scan: &str) -> bool {
        let [keys] = &join_keys(&self.logical, scan)[..] else {
            return false;
        };
        let outputs = (0..self.schema.fields().len()).filter(|at| is_served(self.schema.field(*at).name()));
        let mut used = outputs.flat_map(|at| dependencies(&self.logical, at));
        used.all(|dependency| dependency.scan.name != scan || keys.contains(&dependency.column))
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

/// For each join that has a condition on the scan called `scan`, the columns of that scan in it.
fn join_keys(node: &LogicalPlan, scan: &str) -> Vec<Vec<usize>> {
    let mut keys: Vec<_> = node.inputs().into_iter().flat_map(|input| join_keys(input, scan)).collect();
    if let LogicalPlan::Join(join) = node {
        let conditions = join.filter.iter().chain(join.on.iter().flat_map(|(left, right)| [left, right]));
        let used = conditions.flat_map(|condition| dependencies_of(condition, node));
        let own: Vec<usize> = used.filter(|own| own.scan.name == scan).map(|own| own.column).collect();
        keys.extend(Some(own).filter(|own| !own.is_empty()));
    }
    keys
}
