//! Runs a query, and plans it again when the data shows that a guess was wrong.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::{Form, Query, Request};
use crate::error::{Error, Result};
use crate::run::{Run, Warner};
use crate::sql::Plan;

type Stream = BoxStream<'static, Result<RecordBatch>>;

/// Gives a run's warnings when it ends, also if it is dropped half-way.
struct Reporter<'a> {
    warner: &'a Warner,
    run: Option<Run>,
    complete: bool,
}

impl Drop for Reporter<'_> {
    fn drop(&mut self) {
        if let Some(run) = &self.run {
            self.warner.give(run.report.warnings(self.complete));
        }
    }
}

impl Query {
    fn current(&self, form: &Form) -> Result<Arc<Plan>> {
        let plan = self.0.plan.lock().clone();
        match form {
            Form::AsQueried => Ok(plan),
            Form::Tensors { split } => {
                let plan = if plan.has_bundles() { Arc::new(self.0.script.plan(false)?) } else { plan };
                Ok(Arc::new(plan.for_tensors(split.as_deref())?))
            }
        }
    }

    /// The plan, after a look at the first rows if it needs the length of a list.
    pub(super) async fn settled(&self, form: &Form) -> Result<Arc<Plan>> {
        loop {
            let plan = self.current(form)?;
            if plan.provisional {
                let run = Run::new(self.workers());
                if let Err(error) = plan.try_guessed_lengths(&run).await {
                    self.recover(&plan, &error)?;
                    continue;
                }
            }
            plan.warnings.iter().for_each(|warning| self.0.warner.remark(warning));
            return Ok(plan);
        }
    }

    /// Corrects the guess behind `error` and plans again, or returns what to tell the user.
    fn recover(&self, plan: &Plan, error: &Error) -> Result<()> {
        plan.correct_guess(error)?;
        *self.0.plan.lock() = Arc::new(self.0.script.plan(true)?);
        Ok(())
    }

    /// Runs `work` on the plan with no bundles, and again whenever a type widens under it.
    pub(crate) fn with_plain_plan<T: Send>(
        &self,
        work: impl AsyncFn(&Plan, &Run) -> Result<T> + Sync,
    ) -> Result<T> {
        self.0.engine.block_on(|| async {
            loop {
                let (plan, run) = (self.0.script.plan(false)?, Run::new(self.workers()));
                match work(&plan, &run).await {
                    Err(error) => self.recover(&plan, &error)?,
                    done => {
                        self.0.warner.give(run.report.warnings(true));
                        return done;
                    }
                }
            }
        })
    }

    /// Runs the query to its end for the sake of its types, and gives no rows and no warnings.
    pub(super) fn run_silently(&self) -> Result<()> {
        self.0.engine.block_on(|| async {
            loop {
                let (plan, run) = (self.current(&Form::AsQueried)?, Run::new(self.workers()));
                match async { plan.execute(&run).await?.try_for_each(async |_| Ok(())).await }.await {
                    Ok(()) => break,
                    Err(error) => self.recover(&plan, &error)?,
                }
            }
            self.0.has_run_to_end.store(true, Ordering::Relaxed);
            Ok(())
        })
    }

    fn run_for(&self, plan: &Plan, request: &Request) -> Run {
        let run =
            Run { meters: request.meters.clone(), share: request.share.clone(), ..Run::new(self.workers()) };
        match plan.is_row_by_row() {
            true => Run { pool: request.pool.clone(), row_multiple: request.row_multiple, ..run },
            false => run,
        }
    }

    pub(super) async fn drive(
        &self,
        request: &Request,
        mut emit: impl AsyncFnMut(RecordBatch),
    ) -> Result<()> {
        let mut reporter = Reporter { warner: &self.0.warner, run: None, complete: false };
        let mut emitted = 0;
        let mut interrupted: Option<(Arc<Plan>, Error)> = None;
        loop {
            let plan = self.settled(&request.form).await?;
            let run = reporter.run.insert(self.run_for(&plan, request)).clone();
            request.meters.restart();
            let attempt = async {
                let mut stream = plan.execute(&run).await?;
                if let Some((old, error)) = interrupted.as_ref().filter(|_| emitted > 0) {
                    // The wider type may have changed nothing that went out, as when its column
                    // is only in a WHERE. Then the run can go on.
                    let unreported = Run { report: Arc::default(), meters: Arc::default(), ..run.clone() };
                    if old.schema != plan.schema
                        || !start_alike(old.execute(&unreported).await?, &mut stream, emitted).await?
                    {
                        return Err(error.clone().restartable());
                    }
                }
                while let Some(batch) = stream.try_next().await? {
                    (emitted, interrupted) = (emitted + 1, None);
                    emit(batch).await;
                }
                Ok(())
            };
            let Err(error) = attempt.await else {
                reporter.complete = true;
                request.report.absorb(run.report.tallies(), u64::max);
                return Ok(());
            };
            // The counts of a run that failed would be misleading, and a new run counts again.
            reporter.run = None;
            self.recover(&plan, &error)?;
            interrupted = interrupted.or(Some((plan, error)));
        }
    }
}

/// Takes `batches` batches from each stream, and returns whether they were the same.
async fn start_alike(mut old: Stream, new: &mut Stream, batches: usize) -> Result<bool> {
    for _ in 0..batches {
        if old.next().await.and_then(Result::ok) != new.try_next().await? {
            return Ok(false);
        }
    }
    Ok(true)
}
