//! Adds columns deep in a plan, and hands them up to its top.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Projection, ident};

/// Adds columns to `node` and to the nodes below it, and makes them all part of `node`'s output.
///
/// It goes down through the nodes that have one input and that `passes` accepts. `extra` is called for each
/// of them and for the node where it stops, lowest first, and gives the aliased expressions to evaluate on
/// that node's output. Returns the new plan and the names of the added columns, in the same order.
pub(crate) fn carry_up(
    node: &LogicalPlan,
    passes: &dyn Fn(&LogicalPlan) -> bool,
    extra: &mut dyn FnMut(&LogicalPlan) -> Vec<Expr>,
) -> Result<(LogicalPlan, Vec<String>)> {
    let mut plan = node.clone();
    let mut names = Vec::new();
    if passes(node)
        && let [input] = node.inputs()[..]
    {
        let (input_plan, names_below) = carry_up(input, passes, extra)?;
        names = names_below;
        if !names.is_empty() {
            plan = match node {
                LogicalPlan::Projection(projection) => {
                    let columns = projection.expr.iter().cloned().chain(names.iter().map(ident));
                    LogicalPlanBuilder::from(input_plan).project(columns)?.build()?
                }
                _ => node.with_new_exprs(node.expressions(), vec![input_plan])?,
            };
        }
    }
    let added = extra(node);
    if added.is_empty() {
        return Ok((plan, names));
    }
    names.extend(added.iter().map(|expr| expr.schema_name().to_string()));
    let (windows, plain): (Vec<Expr>, Vec<Expr>) =
        added.into_iter().partition(|expr| matches!(expr.clone().unalias(), Expr::WindowFunction(_)));
    if !windows.is_empty() {
        plan = LogicalPlanBuilder::from(plan).window(windows)?.build()?;
    }
    let columns = plan.schema().columns().into_iter().map(Expr::Column).chain(plain).collect();
    Ok((LogicalPlan::Projection(Projection::try_new(columns, Arc::new(plan))?), names))
}
