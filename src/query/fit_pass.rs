//! Fits a query's functions, as many as possible in each pass over the data.
//!
//! A call such as `standardize(x)` is planned as an [`Unfitted`] placeholder until it has learned its values.
//! [`fit_pass`] builds a plan that gives the arguments of such calls, runs it, and records what each call
//! learns. The caller then plans the query again, and repeats this until no placeholder is left.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection, cast, ident, lit};
use futures::TryStreamExt;
use parking_lot::Mutex;
use rayon::prelude::*;

use crate::analysis::unchanged_column;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::{RunContext, jobs_in_flight, on_worker};
use crate::features::fit::{FitMethod, FitState, Learned, Learner, Lesson, LessonResult, Unfitted};
use crate::features::kernel_of;
use crate::roles::TRAIN_SPLIT;
use crate::sql::{Plan, carry_up, with_dictionary_twins};

/// A call that has not been fitted yet, and the plan node that it stands in.
#[derive(Clone)]
struct PendingFit<'p> {
    unfitted: Unfitted,
    /// The call's input and then, if there is one, the split.
    args: Vec<Expr>,
    node: &'p LogicalPlan,
    /// Whether an earlier call of its pass counts the very same cells for the same vocabulary.
    is_repeat: bool,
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
                    PendingFit {
                        unfitted: unfitted.clone(),
                        args: call.args.clone(),
                        node: plan,
                        is_repeat: false,
                    },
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

    fn is_vocabulary(&self) -> bool {
        matches!(self.unfitted.method, FitMethod::Vocabulary { .. })
    }

    fn has_split(&self) -> bool {
        self.args.len() > 1
    }

    fn column_name(&self, argument: usize) -> String {
        format!("#fit{}_{argument}", self.unfitted.call)
    }

    /// The call's arguments as columns of the pass, under unique names. The split becomes whether a row is
    /// for training.
    fn columns(&self) -> Vec<Expr> {
        let column = |(index, arg): (usize, &Expr)| {
            let arg =
                if index == 0 { arg.clone() } else { cast(arg.clone(), DataType::Utf8).eq(lit(TRAIN_SPLIT)) };
            arg.alias(self.column_name(index))
        };
        self.args.iter().enumerate().map(column).collect()
    }

    /// Whether this call's input is just the call `inner`, an `impute` on the same rows, whose statistics are
    /// enough for both.
    fn follows(&self, inner: &Self) -> bool {
        let input_type = inner.args[0].get_type(inner.node.inputs()[0].schema());
        inner.unfitted.method == FitMethod::Impute
            && kernel_of::<Unfitted>(&self.args[0]).is_some_and(|input| input.call == inner.unfitted.call)
            && std::ptr::eq(self.input_plan(), inner.input_plan())
            && self.args[1..] == inner.args[1..]
            && input_type.is_ok_and(|input| self.unfitted.method.can_follow_impute(&input))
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
    // The calls that wait for an `impute` which is their whole input, by that call's number.
    let mut followers: BTreeMap<usize, Vec<Unfitted>> = BTreeMap::new();
    let all_pending = pending_fits(&plan.logical);
    for pending in all_pending.values() {
        let inner = kernel_of::<Unfitted>(&pending.args[0]).and_then(|inner| all_pending.get(&inner.call));
        if let Some(inner) = inner.filter(|inner| pending.follows(inner)) {
            followers.entry(inner.unfitted.call).or_default().push(pending.unfitted.clone());
        } else if pending.is_ready(plan, run)? {
            ready.push(pending.clone());
        }
    }
    // A shared vocabulary is fitted on the inputs of all its calls, so those wait for each other.
    let name_of = |pending: &PendingFit| fitting.lock().shared_name(pending.unfitted.call).cloned();
    let is_ready = |pending: &&PendingFit| ready.iter().any(|own| own.unfitted.call == pending.unfitted.call);
    let waiting: BTreeSet<String> =
        all_pending.values().filter(|pending| !is_ready(pending)).filter_map(name_of).collect();
    ready.retain(|pending| name_of(pending).is_none_or(|name| !waiting.contains(&name)));
    if ready.is_empty() {
        return match waiting.first() {
            None => Ok(false),
            Some(name) => Err(Error::sql(format!(
                "the vocabulary '{name}' cannot be fitted, because the rows of one of its calls depend on the ids of another"
            ))),
        };
    }

    // Each call that has been taught, with its learner. A shared vocabulary may need several passes.
    let mut taught: Vec<(PendingFit, Learner)> = Vec::new();
    let followers_of =
        |pending: &PendingFit| followers.get(&pending.unfitted.call).map_or(&[][..], Vec::as_slice);
    let first_sharing = |taught: &[(PendingFit, Learner)], pending: &PendingFit| {
        name_of(pending)
            .and_then(|name| taught.iter().position(|(other, _)| name_of(other).as_ref() == Some(&name)))
    };
    let mut next = ready.clone();
    while !next.is_empty() {
        let (pass, served) = plan_pass(plan, &next)?;
        let vocabularies = served.iter().filter(|pending| pending.is_vocabulary()).count();
        let memory_each = plan.memory_limit().map(|bytes| bytes / vocabularies.max(1));
        let first_new = taught.len();
        for mut pending in served {
            let cells_of = |own: &PendingFit| {
                name_of(own).zip(
                    unchanged_column(&own.args[0], own.node).map(|(scan, column)| (scan.to_owned(), column)),
                )
            };
            let cells = cells_of(&pending);
            pending.is_repeat =
                cells.is_some() && taught[first_new..].iter().any(|(other, _)| cells_of(other) == cells);
            let methods: Vec<FitMethod> =
                followers_of(&pending).iter().map(|follower| follower.method.clone()).collect();
            let learner = match first_sharing(&taught, &pending) {
                Some(first) => taught[first].1.sharing(),
                None => Learner::new(
                    pending.unfitted.method.clone(),
                    &methods,
                    run.workers.current_num_threads(),
                    memory_each,
                ),
            };
            taught.push((pending, learner));
        }
        teach(&pass, &mut taught[first_new..], run).await?;
        ready.retain(|pending| taught.iter().all(|(own, _)| own.unfitted.call != pending.unfitted.call));
        next = ready.iter().filter(|pending| first_sharing(&taught, pending).is_some()).cloned().collect();
    }
    // The first learner of a shared vocabulary has the counts of all.
    for at in (0..taught.len()).rev() {
        if let Some(first) = first_sharing(&taught, &taught[at].0).filter(|first| *first != at) {
            taught[first].1.rows += taught.remove(at).1.rows;
        }
    }

    let finish = |(pending, learner): &(PendingFit, Learner)| {
        let own = match (learner.rows, pending.has_split()) {
            (0, true) => Err(Error::data("the train split is empty: no row has the split 'train'")),
            (0, false) => Err(Error::data("there are no rows")),
            _ => learner.finish(),
        };
        let of_follower =
            |follower: &Unfitted| (follower.call, learner.finish_after_impute(&follower.method));
        [(pending.unfitted.call, own)]
            .into_iter()
            .chain(followers_of(pending).iter().map(of_follower))
            .collect()
    };
    let finished: Vec<Vec<(usize, Result<Learned>)>> =
        run.workers.install(|| taught.par_iter().map(finish).collect());
    let mut fitting = fitting.lock();
    for (call, learned) in finished.into_iter().flatten() {
        let learned = learned.map_err(|cause| match cause.kind() {
            ErrorKind::Data => Error::data(format!("cannot fit {}: {cause}", fitting.name_of(call))),
            _ => cause,
        })?;
        fitting.learn(call, learned);
    }
    Ok(true)
}

/// A plan that gives the arguments of as many of the calls in `ready` as one pass can serve, and those calls.
/// There must be at least one.
fn plan_pass<'p>(plan: &Plan, ready: &[PendingFit<'p>]) -> Result<(Plan, Vec<PendingFit<'p>>)> {
    // The call that is highest in the plan has the most `SELECT`s under it, whose calls can share its pass.
    let top = ready.iter().max_by_key(|pending| height(pending.input_plan())).expect("there is a call");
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
    let texts = served.iter().filter(|pending| pending.is_vocabulary());
    let texts: Vec<Column> = texts.map(|pending| Column::new_unqualified(pending.column_name(0))).collect();
    let (carried, twins) = with_dictionary_twins(&carried, &texts)?;
    let column =
        |name: String| twins.get(&Column::new_unqualified(&name)).cloned().unwrap_or_else(|| ident(name));
    let columns = names.into_iter().map(column).collect();
    let pass = plan.with_logical(LogicalPlan::Projection(Projection::try_new(columns, Arc::new(carried))?));
    Ok((pass, served.into_iter().cloned().collect()))
}

/// Runs `pass`, whose columns are the arguments of the calls in `served`, and has the workers study its rows.
async fn teach(pass: &Plan, served: &mut [(PendingFit<'_>, Learner)], run: &RunContext) -> Result<()> {
    // Lessons and their results travel with the index of their learner. Those of one batch make one job.
    let study = |lessons: Vec<(usize, Lesson)>| {
        let job = move || lessons.into_iter().map(|(at, lesson)| Ok((at, lesson.study()?))).collect();
        on_worker(&run.workers, job)
    };
    let absorb = |served: &mut [(PendingFit, Learner)], results: Vec<(usize, LessonResult)>| {
        results.into_iter().try_for_each(|(at, result)| served[at].1.absorb(result))
    };
    let max_jobs = jobs_in_flight(run.workers.current_num_threads());
    let mut jobs = VecDeque::new();
    let mut batches = pass.execute(run).await?;
    let progress = pass.progress().start("fitting", pass.estimated_rows());
    while let Some(batch) = batches.try_next().await? {
        progress.add(batch.num_rows());
        let mut columns = batch.columns().iter();
        let mut lessons = Vec::new();
        for (at, (pending, learner)) in served.iter_mut().enumerate() {
            let input = columns.next().expect("the pass has each argument");
            let is_training = if pending.has_split() { columns.next() } else { None };
            if pending.is_repeat {
                continue;
            }
            let own = learner.add(input, is_training.map(AsArray::as_boolean))?;
            lessons.extend(own.into_iter().map(|lesson| (at, lesson)));
        }
        if !lessons.is_empty() {
            jobs.push_back(study(lessons));
        }
        if jobs.len() > max_jobs
            && let Some(oldest) = jobs.pop_front()
        {
            absorb(served, oldest.await?)?;
        }
    }
    let last =
        served.iter_mut().enumerate().filter_map(|(at, (_, learner))| Some((at, learner.close_block()?)));
    jobs.push_back(study(last.collect()));
    for job in jobs {
        absorb(served, job.await?)?;
    }
    Ok(())
}
