//! Warns of queries that are valid and seldom mean what their author thinks.

use std::collections::HashSet;

use colfeed_common::as_sql;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, LogicalPlan, WindowFunctionDefinition};

use super::elements::elements_of_expression;
use super::ids::visit_expressions;
use super::lineage::visit_computation;
use crate::error::Result;
use crate::features::{OneHot, kernel_of};
use crate::roles::{Role, Roles, is_for_training};
use crate::sql::scan_at;
use crate::sql::{as_written, is_volatile_call};

/// Warns of a `split` column that is drawn at random, and so differs from run to run.
pub(super) fn random_split_warning(plan: &LogicalPlan) -> Option<String> {
    let split = Roles::of(plan.schema().fields()).all(Role::Split).next()?;
    let mut random = None;
    visit_computation(plan, [split], &mut |expr, _| {
        if is_volatile_call(expr) {
            random = Some(as_written(expr));
        }
    });
    Some(format!(
        "split comes from {}, so each loader and each fit draws its own splits, and validation rows are \
         also trained on. Use split(key), with an id column or _line as the key",
        random?
    ))
}

/// Warns of each `one_hot` over the ids of several vocabularies. The ids of each start at 0, so they set
/// the same positions.
pub(super) fn shared_position_warnings(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    visit_expressions(plan, |expr, node| {
        if let (Some(_), Expr::ScalarFunction(call)) = (kernel_of::<OneHot>(expr), expr) {
            warnings.extend(shared_position_warning(&call.args[0], node));
        }
        Ok(())
    })?;
    Ok(warnings)
}

fn shared_position_warning(ids: &Expr, node: &LogicalPlan) -> Option<String> {
    let elements = elements_of_expression(ids, node);
    let mut from_vocab = elements.iter().filter_map(|element| {
        let ids = element.ids.as_ref().filter(|ids| ids.buckets.is_none())?;
        Some((as_sql(&element.name), ids))
    });
    let (first, first_ids) = from_vocab.next()?;
    let (other, other_ids) = from_vocab.find(|(_, ids)| !ids.is_shared_with(first_ids))?;
    Some(format!(
        "{first} and {other} share their positions in one_hot(), because the ids of each start at 0, so a model \
         cannot tell which column has set one. Give each its own: tensor(one_hot(vocab({first}), {}), \
         one_hot(vocab({other}), {}))",
        first_ids.size(),
        other_ids.size()
    ))
}

/// For a query that is given a fit, warns of statistics such as `avg(x) OVER ()`. They look fitted, but are
/// computed again from the new rows.
pub(crate) fn recomputed_statistic_warnings(plan: &LogicalPlan) -> Vec<String> {
    let fields = plan.schema().fields();
    let outputs = (0..fields.len()).filter(|at| !is_for_training(fields[*at].name()));
    let mut statistics = Vec::new();
    visit_computation(plan, outputs, &mut |expr, node| {
        let is_statistic = match expr {
            Expr::WindowFunction(window) => describes_its_partition(window),
            Expr::AggregateFunction(_) => is_joined_back(node, plan),
            _ => false,
        };
        if is_statistic {
            statistics.push(as_written(expr));
        }
    });
    let warning = |statistic| {
        format!(
            "{statistic} is not part of the fit, so it is computed again from the new rows, and a row's features \
             depend on the others. Use standardize() and the like, or export the training statistics and join them"
        )
    };
    statistics.into_iter().map(warning).collect()
}

/// Whether the window function is a statistic of its whole partition. A moving window is not: it is meant
/// to follow the new rows.
pub(super) fn describes_its_partition(window: &WindowFunction) -> bool {
    let frame = &window.params.window_frame;
    match &window.fun {
        WindowFunctionDefinition::AggregateUDF(_) => {
            frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded()
        }
        WindowFunctionDefinition::WindowUDF(function) => {
            matches!(function.name(), "rank" | "dense_rank" | "percent_rank" | "cume_dist" | "ntile")
        }
    }
}

/// Whether a table that `aggregate` reads is also read by `plan` outside any aggregate. If none is, the
/// groups are simply the query's rows, or facts from another table.
fn is_joined_back(aggregate: &LogicalPlan, plan: &LogicalPlan) -> bool {
    let scans_under = |root: &LogicalPlan| {
        let mut scans = HashSet::new();
        let _ = root.apply_with_subqueries(|node| {
            let skips = !std::ptr::eq(root, aggregate) && matches!(node, LogicalPlan::Aggregate(_));
            scans.extend(scan_at(node).map(|scan| scan.table.origin().name(0).to_owned()));
            Ok(if skips { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue })
        });
        scans
    };
    !scans_under(aggregate).is_disjoint(&scans_under(plan))
}
