//! Fits a query's functions, as many as possible in each pass over the data.
//!
//! A call such as `standardize(x)` is planned as an [`Unfitted`] placeholder until it has learned its values.
//! [`fit_pass`] builds a plan that gives the arguments of such calls, runs it, and records what each call
//! learns. The caller then plans the query again, and repeats this until no placeholder is left.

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

/// A call that has not been fitted yet, and the plan node that it stands in.
#[derive(Clone)]
struct PendingFit<'p> {
    unfitted: Unfitted,
    /// The call's input and then, if there is one, the split.
    args: Vec<Expr>,
    node: &'p LogicalPlan,
}

/// The unfitted calls in `plan`, by call number. A call that stands in several nodes is taken from the
/// lowest.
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
    /// The plan whose rows the call is fitted on. These are the rows after `WHERE`, but before `QUALIFY`,
    /// which is planned as a filter on a window.
    fn input_plan(&self) -> &'p LogicalPlan {
        match self.node.inputs()[0] {
            LogicalPlan::Filter(filter) if matches!(*filter.input, LogicalPlan::Window(_)) => &filter.input,
            input => input,
        }
    }

    fn has_split(&self) -> bool {
        self.args.len() > 1
    }

    /// The call's arguments as columns of the pass, under unique names. The split is cast to text.
    fn columns(&self) -> Vec<Expr> {
        let column = |(index, arg): (usize, &Expr)| {
            let arg = if index == 0 { arg.clone() } else { cast(arg.clone(), DataType::Utf8) };
            arg.alias(format!("#fit{}_{index}", self.unfitted.call))
        };
        self.args.iter().enumerate().map(column).collect()
    }

    /// Whether the call's input depends on no other unfitted call. If there are such calls below it, the
    /// optimizer is run to drop those whose results this call does not use.
    fn is_ready(&self, plan: &Plan, run: &RunContext) -> Result<bool> {
        let own = LogicalPlan::Projection(Projection::try_new(
            self.columns(),
            Arc::new(self.input_plan().clone()),
        )?);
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
    // The call that is highest in the plan has the most `SELECT`s under it, whose calls can share its pass.
    let Some(top) = ready.iter().max_by_key(|pending| height(pending.input_plan())) else {
        return Ok(false);
    };
    // The calls that this pass fits, in the order of their columns: the highest one, and those below it
    // that see the same rows.
    let mut served: Vec<&PendingFit> = Vec::new();
    let keeps_rows = |node: &LogicalPlan| {
        matches!(node, LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Window(_))
    };
    let (carried, names) = carry_up(top.input_plan(), &keeps_rows, &mut |node| {
        let own: Vec<&PendingFit> =
            ready.iter().filter(|pending| std::ptr::eq(pending.input_plan(), node)).collect();
        served.extend(&own);
        own.into_iter().flat_map(PendingFit::columns).collect()
    })?;
    let pass = plan.with_logical(LogicalPlan::Projection(Projection::try_new(
        names.iter().map(ident).collect(),
        Arc::new(carried),
    )?));

    let mut learners: Vec<Learner> =
        served.iter().map(|pending| Learner::new(pending.unfitted.method)).collect();
    let mut batches = pass.execute(run).await?;
    while let Some(batch) = batches.try_next().await? {
        let mut columns = batch.columns().iter();
        for (learner, pending) in learners.iter_mut().zip(&served) {
            let input = columns.next().expect("carried above");
            let split = if pending.has_split() { columns.next() } else { None };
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
    for (learner, pending) in learners.into_iter().zip(served) {
        let call = pending.unfitted.call;
        let learned = match (learner.rows, pending.has_split()) {
            (0, true) => Err(Error::data("the train split is empty: no row has the split 'train'")),
            (0, false) => Err(Error::data("there are no rows")),
            _ => learner.finish(),
        };
        let learned =
            learned.map_err(|cause| Error::data(format!("cannot fit {}: {cause}", fitting.name_of(call))))?;
        fitting.learn(call, learned);
    }
    Ok(true)
}
