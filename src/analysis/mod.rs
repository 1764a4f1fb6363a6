//! Reads a plan in order to say things about it: where each output comes from, whether a label leaks into
//! the features, and what else deserves a warning.
//!
//! `lineage` traces an output back to the columns of the tables, and most other files build on it. An
//! *output* is a column of a plan's result, and `at` is its position. Only `check` and `summary` run the plan.

mod caveats;
mod check;
mod column_use;
#[cfg(feature = "cluster")]
mod divisible;
mod elements;
mod given_scans;
mod ids;
mod inverse;
mod keys;
mod leaks;
mod lineage;
mod prediction;
mod serving;
mod summary;
mod traps;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;

pub(crate) use caveats::blame_dirty_cell;
pub(crate) use check::findings;
pub use check::{Finding, Severity};
pub(crate) use column_use::usages;
#[cfg(feature = "cluster")]
pub(crate) use divisible::{Divisible, bytes_of};
pub(crate) use given_scans::scans_in;
pub(crate) use lineage::unchanged_column;
pub(crate) use serving::{Serving, projected_as};
pub(crate) use summary::summaries;
pub use summary::{ColumnSummary, Extreme, Histogram};
pub(crate) use traps::recomputed_statistic_warnings;

use crate::error::Result;
use crate::sql::{AsOfCondition, Plan, key_warnings};

/// Adds the warnings that `plan` gives cause for, or fails on what would give a wrong result. It also marks
/// the vocabularies whose ids are a label, so that they refuse unseen text, and the columns that are keys.
pub(crate) fn checked(mut plan: Plan) -> Result<Plan> {
    let query = match &plan.logical {
        LogicalPlan::Explain(explain) => plan.with_logical((*explain.plan).clone()),
        _ => plan.clone(),
    };
    elements::mark_labels(&query.logical);
    ids::settle_negatives(&query.logical)?;
    query.logical.apply_with_subqueries(|node| {
        if let LogicalPlan::Join(join) = node {
            AsOfCondition::of(join)?;
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    plan.warnings.extend(ids::padding_warnings(&query.logical)?);
    keys::watch_keys(&query.logical)?;
    plan.warnings.extend(query.leak_warnings());
    plan.warnings.extend(key_warnings(&query.logical)?);
    plan.warnings.extend(traps::shared_position_warnings(&query.logical)?);
    plan.warnings.extend(traps::random_split_warning(&query.logical));
    if !plan.caveats.is_empty() {
        plan.warnings.extend(caveats::check_text_columns(&query.logical)?);
    }
    Ok(plan)
}
