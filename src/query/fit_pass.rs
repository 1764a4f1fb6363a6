//! One pass over the data, for as many unfitted calls as it can serve.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, cast, ident};
use futures::TryStreamExt;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::exec::RunContext;
use crate::features::fit::{FitState, Learner, Unfitted};
use crate::features::kernel_of;
use crate::roles::TRAIN_SPLIT;
use crate::sql::{Plan, carry_up};

/// A call, and the plan whose rows it is fitted on.
#[derive(Clone)]
struct PendingFit<'p> {
    unfitted: Unfitted,
    args: Vec<Expr>,
    node: &'p LogicalPlan,
}

/// By call number. A call that stands in several nodes is taken from the lowest.
fn pending_fits(plan: &LogicalPlan) -> BTreeMap<usize, PendingFit<'_>> {
    let mut found = BTreeMap::new();
    let _ = plan.apply_expressions(|expr| {
        expr.apply(|expr| {
            if let (Some(unfitted), Expr::ScalarFunction(call)) = (kernel_of::<Unfitted>(expr), expr) {
                found.insert(
                    unfitted.call,
                    PendingFit { unfitted: *unfitted, args: call.args.clone(), node: plan },
                );
            }
            Ok(TreeNodeRecursion::Continue)
        })
    });
    found.extend(plan.inputs().into_iter().flat_map(pending_fits));
    found
}

fn height(plan: &LogicalPlan) -> usize {
    1 + plan.inputs().into_iter().map(height).max().unwrap_or(0)
}

impl<'p> PendingFit<'p> {
    /// The rows after `WHERE`, and before `QUALIFY`, which filters a window.
    fn rows(&self) -> &'p LogicalPlan {
        match self.node.inputs()[0] {
            LogicalPlan::Filter(filter) if matches!(*filter.input, LogicalPlan::Window(_)) => &filter.input,
            input => input,
        }
    }

    fn columns(&self) -> Vec<Expr> {
        let typed =
            |(at, arg): (usize, &Expr)| if at == 0 { arg.clone() } else { cast(arg.clone(), DataType::Utf8) };
        let named = |(at, arg): (usize, Expr)| arg.alias(format!("#fit{}_{at}", self.unfitted.call));
        self.args.iter().enumerate().map(typed).enumerate().map(named).collect()
    }

    /// Whether it needs no other unfitted call. The optimizer drops those that it does not use.
    fn is_ready(&self, plan: &Plan, run: &RunContext) -> Result<bool> {
        let own =
            LogicalPlan::Projection(Projection::try_new(self.columns(), Arc::new(self.rows().clone()))?);
        Ok(pending_fits(&own).is_empty() || pending_fits(&plan.state(run).optimize(&own)?).is_empty())
    }
}

/// Fits some of the plan's unfitted calls. Returns false if there were none.
pub(crate) async fn fit_pass(plan: &Plan, fitting: &Mutex<FitState>, run: &RunContext) -> Result<bool> {
    let mut ready = Vec::new();
    for pending in pending_fits(&plan.logical).into_values() {
        if pending.is_ready(plan, run)? {
            ready.push(pending);
        }
    }
    // The highest has the most `SELECT`s under it to share a pass with.
    let Some(top) = ready.iter().max_by_key(|pending| height(pending.rows())) else {
        return Ok(false);
    };
    let mut served = Vec::new();
    let keeps_rows = |node: &LogicalPlan| {
        matches!(node, LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Window(_))
    };
    let (carried, names) = carry_up(top.rows(), &keeps_rows, &mut |node| {
        let own: Vec<&PendingFit> =
            ready.iter().filter(|pending| std::ptr::eq(pending.rows(), node)).collect();
        served.extend(own.iter().map(|pending| (pending.unfitted, pending.args.len() > 1)));
        own.into_iter().flat_map(PendingFit::columns).collect()
    })?;
    let pass = plan.with_logical(LogicalPlan::Projection(Projection::try_new(
        names.iter().map(ident).collect(),
        Arc::new(carried),
    )?));

    let mut learners: Vec<Learner> =
        served.iter().map(|(unfitted, _)| Learner::new(unfitted.recipe)).collect();
    let mut batches = pass.execute(run).await?;
    while let Some(batch) = batches.try_next().await? {
        let mut columns = batch.columns().iter();
        for (learner, (_, has_split)) in learners.iter_mut().zip(&served) {
            let (input, split) =
                (columns.next().expect("carried above"), has_split.then(|| columns.next()).flatten());
            let rows: Vec<usize> = match split {
                Some(split) => (0..)
                    .zip(split.as_string::<i32>())
                    .filter(|(_, name)| *name == Some(TRAIN_SPLIT))
                    .map(|(row, _)| row)
                    .collect(),
                None => (0..batch.num_rows()).collect(),
            };
            learner.add(input, &rows)?;
        }
    }
    let mut fitting = fitting.lock();
    for (learner, (unfitted, has_split)) in learners.into_iter().zip(served) {
        let learned = match (learner.rows, has_split) {
            (0, true) => Err(Error::data("the train split is empty: no row has the split 'train'")),
            (0, false) => Err(Error::data("there are no rows")),
            _ => learner.finish(),
        };
        let learned = learned.map_err(|cause| {
            Error::data(format!("cannot fit {}: {cause}", fitting.name_of(unfitted.call)))
        })?;
        fitting.learn(unfitted.call, learned);
    }
    Ok(true)
}
