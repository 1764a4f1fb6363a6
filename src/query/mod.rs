//! A planned query, and the runs of it.

mod batches;
mod fit_pass;
mod identity;
mod replan;
mod run;
mod script;
mod session;
mod spec;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};
use colfeed_tensor::OutputPool;
use parking_lot::Mutex;
use rayon::ThreadPool;
use serde::Serialize;

pub use batches::{Batches, QueryStream};
pub(crate) use identity::OrderFactors;
pub(crate) use replan::restarting;
use script::Script;
pub use session::Session;
pub use spec::QuerySpec;

use crate::analysis::{Finding, findings};
use crate::error::Result;
use crate::exec::{Engine, Metrics, RunContext, ScanAssignment, WarningCounts, WarningKind, WarningSink};
use crate::features::fit::Fit;
use crate::sql::Plan;

/// How far a run gets ahead of its consumer, unless it is told otherwise.
pub(crate) const PREFETCH_BYTES: usize = 32 << 20;

/// A query that can be run any number of times. Each run gives the same rows in the same order.
///
/// ```
/// use colfeed::arrow::array::AsArray;
/// use colfeed::arrow::datatypes::Int64Type;
///
/// let numbers = colfeed::Session::new().sql("SELECT value AS n FROM generate_series(1, 100)")?;
/// let batches = numbers.sql("SELECT sum(n) FROM result")?.collect()?;
/// assert_eq!(batches[0].column(0).as_primitive::<Int64Type>().value(0), 5050);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Query(Arc<QueryShared>);

struct QueryShared {
    /// As it was given. A query from [`Query::sql`] has the spec of the query that it was planned on.
    spec: Arc<QuerySpec>,
    engine: Arc<Engine>,
    warner: Arc<WarningSink>,
    script: Script,
    /// Replaced when a late cell widens a type.
    plan: Mutex<Arc<Plan>>,
    data_fingerprint: OnceLock<u128>,
    /// Then no cell that the query reads can widen a type any more.
    has_run_to_end: AtomicBool,
}

/// The form in which a run gives its columns.
#[derive(Clone, PartialEq, Serialize)]
pub(crate) enum OutputForm {
    AsQueried,
    Tensors { split: Option<String> },
}

/// How one run is to go.
#[derive(Clone)]
pub(crate) struct RunRequest {
    pub form: OutputForm,
    /// A buffer from this pool in a batch is that batch's alone.
    pub pool: OutputPool,
    pub row_multiple: usize,
    pub prefetch_bytes: usize,
    pub metrics: Arc<Metrics>,
    pub share: Arc<ScanAssignment>,
    /// Gets the warnings of a run that reaches its end.
    pub report: Arc<WarningCounts>,
}

impl RunRequest {
    pub fn new(form: OutputForm) -> Self {
        Self {
            form,
            pool: OutputPool::default(),
            row_multiple: 1,
            prefetch_bytes: PREFETCH_BYTES,
            metrics: Arc::default(),
            share: Arc::default(),
            report: Arc::default(),
        }
    }
}

impl Query {
    /// Plans `sql` with this query's result as the table `result`. Only what `sql` uses is read.
    ///
    /// # Errors
    ///
    /// As for [`Session::sql`], and [`Sql`](crate::ErrorKind::Sql) if this query is for prediction or is not a `SELECT`.
    pub fn sql(&self, sql: &str) -> Result<Self> {
        let QueryShared { spec, engine, warner, script, .. } = &*self.0;
        let run = RunContext::new(&engine.workers);
        Self::of_script(spec.clone(), engine, warner.clone(), &run, || {
            script.followed_by("result", sql, &run)
        })
    }

    fn of_script<F>(
        spec: Arc<QuerySpec>,
        engine: &Arc<Engine>,
        warner: Arc<WarningSink>,
        run: &RunContext,
        script: impl FnOnce() -> F + Send,
    ) -> Result<Self>
    where
        F: Future<Output = Result<Script>>,
    {
        engine.block_on(|| async {
            let script = script().await?;
            warner.give(run.report.warnings(true));
            let plan = Mutex::new(script.first_plan(run).await?);
            let query = Self(Arc::new(QueryShared {
                spec,
                engine: engine.clone(),
                warner,
                script,
                plan,
                data_fingerprint: OnceLock::new(),
                has_run_to_end: AtomicBool::new(false),
            }));
            query.settled(&OutputForm::AsQueried).await.map(|_| query)
        })
    }

    /// The result's columns. A type can still widen: see [`crate::Error::can_restart`].
    pub fn schema(&self) -> SchemaRef {
        self.0.plan.lock().schema.clone()
    }

    /// What the fitted functions have learned when the query was planned, and the types of its inputs.
    ///
    /// A late cell can widen a type. So if the query computes from a column that nothing has read to
    /// its end yet, the first call runs the query once. An error in that run is left for the next one.
    pub fn fit(&self) -> Fit {
        let QueryShared { script, plan, has_run_to_end, .. } = &*self.0;
        let current = || plan.lock().clone();
        if !has_run_to_end.load(Ordering::Relaxed) && script.has_unsettled_columns(&current()) {
            let _ = self.run_silently();
        }
        script.fit(&current())
    }

    /// See [`crate::features::fit::FitState::fit_for_copies`].
    pub(crate) fn fit_for_copies(&self) -> Fit {
        self.0.script.fitting.lock().fit_for_copies()
    }

    /// Starts a run in the background. Dropping the iterator stops it.
    pub fn batches(&self) -> Batches {
        self.start(RunRequest::new(OutputForm::AsQueried))
    }

    /// [`Self::batches`] as an async stream, which works on any executor.
    pub fn stream(&self) -> QueryStream {
        QueryStream(self.batches())
    }

    /// The whole result. If a late cell widens a type, it starts again.
    ///
    /// # Errors
    ///
    /// - [`Data`](crate::ErrorKind::Data) for a row or a cell that the query cannot use. The error has its location.
    /// - [`Io`](crate::ErrorKind::Io) if a file cannot be read, or has changed since the query was planned.
    /// - [`Setting`](crate::ErrorKind::Setting) if the query needs more than the session's memory limit.
    pub fn collect(&self) -> Result<Vec<RecordBatch>> {
        restarting(|| self.batches().collect())
    }

    /// Reads the result once, and returns what is wrong with it as training data, worst first.
    ///
    /// # Errors
    ///
    /// As for [`Self::collect`]. A leak is a [`Finding`], and not an error.
    pub fn check(&self) -> Result<Vec<Finding>> {
        self.with_plain_plan(findings)
    }

    pub(crate) fn spec(&self) -> &QuerySpec {
        &self.0.spec
    }

    pub(crate) fn plan_in(&self, form: &OutputForm) -> Result<Arc<Plan>> {
        self.0.engine.block_on(|| self.settled(form))
    }

    #[cfg(feature = "cluster")]
    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(crate) fn workers(&self) -> &Arc<ThreadPool> {
        &self.0.engine.workers
    }

    pub(crate) fn max_batch_rows(&self) -> usize {
        self.0.script.catalog.max_batch_rows
    }

    pub(crate) fn estimated_rows(&self, form: &OutputForm) -> Option<u64> {
        self.0
            .plan
            .lock()
            .estimated_rows()
            .filter(|_| !matches!(form, OutputForm::Tensors { split: Some(_) }))
    }

    /// Reads only what decides whether a row is in the result.
    pub(crate) fn count(&self, split: Option<&str>) -> Result<u64> {
        let filter =
            split.map(|split| format!("WHERE CAST(split AS VARCHAR) = '{}'", split.replace('\'', "''")));
        let batches =
            self.sql(&format!("SELECT count(*) FROM result {}", filter.unwrap_or_default()))?.collect()?;
        Ok(batches[0].column(0).as_primitive::<Int64Type>().value(0) as u64)
    }

    /// The first few values of the column `split`, in order.
    pub(crate) fn splits(&self) -> Result<Vec<String>> {
        let sql =
            "SELECT DISTINCT CAST(split AS VARCHAR) FROM result WHERE split IS NOT NULL ORDER BY 1 LIMIT 20";
        let batches = self.sql(sql)?.collect()?;
        let names = batches.iter().flat_map(|batch| batch.column(0).as_string::<i32>().iter().flatten());
        Ok(names.map(str::to_owned).collect())
    }

    pub(crate) fn repeat_warnings(&self, warnings: &[(WarningKind, String)]) {
        self.0.warner.give(warnings.iter().cloned());
    }

    pub(crate) fn warn(&self, warning: &str) {
        self.0.warner.remark(warning);
    }

    /// Whether the query reads the file at `path`, or one in the folder there.
    pub fn reads(&self, path: impl AsRef<Path>) -> bool {
        self.0.script.catalog.registry.tables.lock().reads(path.as_ref())
    }

    /// The paths that the query reads, each with its name there: a table's, or the path itself.
    /// [`crate::Session::table`] can bind either to another path.
    pub fn sources(&self) -> Vec<(String, PathBuf)> {
        self.0.script.catalog.registry.sources.lock().clone()
    }
}
