//! Runs a query, and decides whether it can go on after it has been planned again.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::replan::{Attempt, replanning};
use super::{Deferral, OutputForm, Query, RunRequest};
use crate::error::{Error, Result};
use crate::exec::{RunContext, WarningSink, huge_page_pool};
use crate::sql::Plan;

type BatchStream = BoxStream<'static, Result<RecordBatch>>;

/// Gives a run's warnings to the user when it is dropped, so that a run that is cancelled half-way gives them
/// too.
struct WarningGuard<'a> {
    warning_sink: &'a WarningSink,
    /// Set to `None` to give no warnings.
    run: Option<&'a RunContext>,
    /// Whether the run reached the end of its input.
    complete: bool,
}

impl Drop for WarningGuard<'_> {
    fn drop(&mut self) {
        if let Some(run) = &self.run {
            self.warning_sink.give(run.report.warnings(self.complete));
        }
    }
}

impl Query {
    /// The query's latest plan, with its columns in `form`.
    fn current_plan(&self, form: &OutputForm) -> Result<Arc<Plan>> {
        let plan = self.0.plan.lock().clone();
        match form {
            OutputForm::AsQueried => Ok(plan),
            OutputForm::Tensors { split } => {
                let plan = if plan.has_bundles() { Arc::new(self.0.script.plan(false)?) } else { plan };
                Ok(Arc::new(plan.for_tensors(split.as_deref())?))
            }
        }
    }

    /// Calls [`replanning`], and after each correction also replaces the query's own plan, and with it the
    /// schema.
    async fn replanning<T>(
        &self,
        make_plan: impl Fn() -> Result<Arc<Plan>>,
        work: impl AsyncFnMut(Arc<Plan>) -> Result<T>,
    ) -> Result<T> {
        let make_plan = |attempt| {
            if attempt == Attempt::AfterReplan {
                let plan = Arc::new(self.0.script.plan(true)?);
                *self.0.plan.lock() = plan;
            }
            make_plan()
        };
        replanning(&self.0.script, make_plan, work).await
    }

    /// If `plan` has guessed the length of a list, reads the first rows, which fail with the true length if
    /// the guess was wrong. Then gives the plan's warnings.
    async fn confirm_guessed_lengths(&self, plan: &Plan) -> Result<()> {
        if plan.has_guessed_lengths {
            plan.try_guessed_lengths(&RunContext::new(self.thread_pool())).await?;
        }
        for warning in &plan.warnings {
            self.0.warning_sink.remark(warning);
        }
        Ok(())
    }

    /// The plan in `form`, once the lengths of its lists are known.
    pub(super) async fn settled_plan(&self, form: &OutputForm) -> Result<Arc<Plan>> {
        let confirm = async |plan: Arc<Plan>| self.confirm_guessed_lengths(&plan).await.map(|()| plan);
        self.replanning(|| self.current_plan(form), confirm).await
    }

    /// Runs `work` on a plan with no bundles (see [`super::Script::plan`]), and again whenever a guess in
    /// that plan is corrected.
    pub(crate) fn with_plain_plan<T: Send>(
        &self,
        work: impl AsyncFn(&Plan, &RunContext) -> Result<T> + Sync,
    ) -> Result<T> {
        self.0.engine.block_on(|| {
            let work_and_warn = async |plan: Arc<Plan>| {
                let run = RunContext::new(self.thread_pool());
                let result = work(&plan, &run).await?;
                self.0.warning_sink.give(run.report.warnings(true));
                Ok(result)
            };
            self.replanning(|| self.0.script.plan(false).map(Arc::new), work_and_warn)
        })
    }

    /// Runs the query to its end, so that every late cell has widened its type. It gives no rows and no
    /// warnings.
    pub(crate) fn run_silently(&self) -> Result<()> {
        self.0.engine.block_on(|| {
            let read_all = async |plan: Arc<Plan>| {
                let mut batches = plan.execute(&RunContext::new(self.thread_pool())).await?;
                while let Some(batch) = batches.try_next().await? {
                    drop(batch);
                }
                Ok(())
            };
            self.replanning(|| self.current_plan(&OutputForm::AsQueried), read_all)
        })?;
        self.0.has_run_to_end.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// The context for a run of `plan`. Only a row-by-row plan gets the request's pool and row multiple. In
    /// any other, batches could share a buffer, and values could depend on where a scan's chunks end.
    pub(super) fn context_for(&self, plan: &Plan, request: &RunRequest) -> RunContext {
        let run = RunContext {
            metrics: request.metrics.clone(),
            assignment: request.assignment.clone(),
            epoch_key: request.epoch_key,
            old_order: request.old_order && plan.has_fragile_order(),
            ..RunContext::new(request.workers.as_ref().unwrap_or(self.thread_pool()))
        };
        match plan.is_row_by_row() {
            true => RunContext { pool: request.pool.clone(), row_multiple: request.row_multiple, ..run },
            // The sort for a window holds all the tensors of the scan, and then reads them in no order.
            false if plan.has_row_windows() && plan.memory_limit().is_none() => {
                RunContext { pool: huge_page_pool(0), ..run }
            }
            false => run,
        }
    }

    /// Runs the query, and gives each batch to `emit`.
    pub(super) async fn drive(
        &self,
        request: &RunRequest,
        mut emit: impl AsyncFnMut(RecordBatch),
    ) -> Result<()> {
        let mut handed_out = HandedOut::default();
        let attempt = async |plan: Arc<Plan>| {
            self.confirm_guessed_lengths(&plan).await?;
            let run = self.context_for(&plan, request);
            let mut warning_guard =
                WarningGuard { warning_sink: &self.0.warning_sink, run: Some(&run), complete: false };
            request.metrics.restart();
            match handed_out.continue_with(&plan, &run, request.deferral.as_ref(), &mut emit).await {
                Ok(()) => {
                    warning_guard.complete = true;
                    request.report.absorb(run.report.tallies(), u64::max);
                    Ok(())
                }
                Err(error) => {
                    // The counts of a run that failed would be misleading, and a new run counts again.
                    warning_guard.run = None;
                    handed_out.cut_short.get_or_insert(FailedAttempt { plan, error: error.clone() });
                    Err(error)
                }
            }
        };
        self.replanning(|| self.current_plan(&request.form), attempt).await
    }
}

/// What the consumer of a run has been given so far.
#[derive(Default)]
struct HandedOut {
    batches: usize,
    /// The attempt that gave the last of those batches, if it has failed since.
    cut_short: Option<FailedAttempt>,
}

/// A plan, and the error that stopped its run.
struct FailedAttempt {
    plan: Arc<Plan>,
    error: Error,
}

impl HandedOut {
    /// Runs `plan`, and emits the batches that come after those that have been handed out.
    ///
    /// A wider type may have changed nothing that went out, as when its column is only in a `WHERE`. The old
    /// plan is run again beside the new one to find that out. If they differ, the consumer has to restart.
    async fn continue_with(
        &mut self,
        plan: &Plan,
        run: &RunContext,
        deferral: Option<&Deferral>,
        emit: &mut impl AsyncFnMut(RecordBatch),
    ) -> Result<()> {
        let late = deferral.map(Deferral::request);
        let mut stream = plan.execute_deferring(run, late.as_ref()).await?;
        if let Some(FailedAttempt { plan: old_plan, error }) = &self.cut_short
            && self.batches > 0
        {
            let unreported = RunContext { report: Arc::default(), metrics: Arc::default(), ..run.clone() };
            // Stored rows that point into base rows do not show whether the values there have changed.
            let has_base_rows =
                deferral.and_then(Deferral::answer).is_some_and(|own| !own.bases().is_empty());
            let old_late = deferral.map(Deferral::request);
            let is_unchanged = old_plan.schema == plan.schema
                && !has_base_rows
                && have_same_start(
                    old_plan.execute_deferring(&unreported, old_late.as_ref()).await?,
                    &mut stream,
                    self.batches,
                )
                .await?;
            if !is_unchanged {
                return Err(error.clone().restartable());
            }
        }
        if let Some((deferral, late)) = deferral.zip(late) {
            deferral.record(late);
        }
        while let Some(batch) = stream.try_next().await? {
            self.batches += 1;
            self.cut_short = None;
            emit(batch).await;
        }
        Ok(())
    }
}

/// Takes `batches` batches from each stream, and returns whether they were the same.
async fn have_same_start(mut old: BatchStream, new: &mut BatchStream, batches: usize) -> Result<bool> {
    for _ in 0..batches {
        if old.next().await.and_then(Result::ok) != new.try_next().await? {
            return Ok(false);
        }
    }
    Ok(true)
}
