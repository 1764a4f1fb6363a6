//! Adds columns deep in a plan, and hands them up to its top.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Projection, ident};

/// Goes down from `node` through nodes that `passes` accepts. `extra` gives the aliased expressions
/// to evaluate on each one's output. Returns the new plan and their names, lowest first.
pub(crate) fn carry_up(
    node: &LogicalPlan,
    passes: &dyn Fn(&LogicalPlan) -> bool,
    extra: &mut dyn FnMut(&LogicalPlan) -> Vec<Expr>,
) -> Result<(LogicalPlan, Vec<String>)> {
    let (mut plan, mut names) = (node.clone(), Vec::new());
    if let ([input], true) = (&node.inputs()[..], passes(node)) {
        let input_plan;
        (input_plan, names) = carry_up(input, passes, extra)?;
        plan = match node {
            _ if names.is_empty() => plan,
            LogicalPlan::Projection(projection) => {
                let columns = projection.expr.iter().cloned().chain(names.iter().map(ident));
                LogicalPlanBuilder::from(input_plan).project(columns)?.build()?
            }
            _ => node.with_new_exprs(node.expressions(), vec![input_plan])?,
        };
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
