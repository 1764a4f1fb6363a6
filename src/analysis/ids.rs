//! Settles what depends on the vocabulary behind an expression's ids, which may be made several `SELECT`s
//! below it.

use colfeed_common::as_sql;
use colfeed_tensor::Fill;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::elements::elements_of_expression;
use crate::error::{Error, Result};
use crate::features::fit::Unfitted;
use crate::features::{ElementOrigin, Negatives, Pad, RowWindow, kernel_of};
use crate::sql::as_written;

/// Calls `visit` for each part of each expression in `plan`, with the node that evaluates it.
pub(super) fn visit_expressions(
    plan: &LogicalPlan,
    mut visit: impl FnMut(&Expr, &LogicalPlan) -> Result<()>,
) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|part| Ok(visit(part, node).map(|()| TreeNodeRecursion::Continue)?))
        })
    })?;
    Ok(())
}

/// Tells each call of `negatives` which ids to draw from. While some function is unfitted, its ids may be
/// still to come.
pub(super) fn settle_negatives(plan: &LogicalPlan) -> Result<()> {
    let (mut has_unfitted, mut unsettled) = (false, None);
    visit_expressions(plan, |expr, node| {
        has_unfitted |= kernel_of::<Unfitted>(expr).is_some();
        let (Some(negatives), Expr::ScalarFunction(call)) = (kernel_of::<Negatives>(expr), expr) else {
            return Ok(());
        };
        let ids = elements_of_expression(&call.args[0], node).into_iter();
        match ids.map(|element| element.ids.map(|ids| ids.real_ids())).collect::<Option<Vec<_>>>() {
            _ if negatives.candidates.get().is_some() => {}
            Some(candidates) if candidates.iter().any(|ids| ids.end - ids.start < 2) => {
                return Err(Error::data(
                    "negatives() needs at least 2 ids to choose from, and the vocabulary has fewer",
                ));
            }
            Some(candidates) => drop(negatives.candidates.set(candidates)),
            None => unsettled = Some(as_written(&call.args[0])),
        }
        Ok(())
    })?;
    match unsettled.filter(|_| !has_unfitted) {
        None => Ok(()),
        Some(ids) => Err(Error::sql(format!(
            "negatives() cannot tell which ids there are, because {ids} does not come straight from vocab() or \
             hash_bucket(). For ids from 0 to below n, give it size => n"
        ))),
    }
}

/// Warns of padding that is also the id of some text.
pub(super) fn padding_warnings(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    visit_expressions(plan, |expr, node| {
        let padded: Option<(&Fill, &Expr)> = match expr {
            Expr::WindowFunction(window) => RowWindow::of(window)
                .filter(|own| !own.tensor.dtype.is_float())
                .and_then(|own| own.span.pad.as_ref())
                .zip(window.params.args.first()),
            Expr::ScalarFunction(call) => kernel_of::<Pad>(expr)
                .filter(|pad| !pad.tensor.dtype.is_float())
                .map(|pad| (&pad.options.value, &call.args[0])),
            _ => None,
        };
        if let Some((value, input)) = padded
            && let Some(id) = value.value::<i64>()
        {
            let has_id = |element: &&ElementOrigin| {
                element.ids.as_ref().is_some_and(|ids| ids.buckets.is_none() && ids.real_ids().contains(&id))
            };
            warnings.extend(elements_of_expression(input, node).iter().find(has_id).map(|element| {
                format!(
                    "the padding {id} is also the id of a value of {}, so a model cannot tell them apart. Keep it free \
                     with vocab(..., reserved => {})",
                    as_sql(&element.name),
                    id + 1
                )
            }));
        }
        Ok(())
    })?;
    Ok(warnings)
}
