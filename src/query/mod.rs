//! Plans a query, and runs it.
//!
//! A [`Session`] collects a [`QuerySpec`]. Planning that spec (`script`) also *fits* the query: functions
//! such as `standardize()` learn their values from the data (`fit_pass`). The result is a [`Query`]. Each
//! execution of it is a *run* (`run`), whose consumer gets [`Batches`].
//!
//! A CSV column's type is guessed from its first rows. A *late cell* is one further on that the guessed type
//! cannot hold. The type is then *widened*, say from BIGINT to DOUBLE, and the query is planned again
//! (`replan`).

mod batches;
mod blocks;
mod deferral;
mod fit_cache;
mod fit_pass;
mod identity;
mod replan;
mod run;
mod script;
mod serving;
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
pub(crate) use blocks::BlockScan;
pub(crate) use deferral::Deferral;
pub(crate) use fit_cache::{FIT_EXTENSION, default_cache_folder};
pub(crate) use identity::OrderFactors;
pub(crate) use replan::restarting;
use script::Script;
pub(crate) use serving::{Overrides, Training};
pub use session::Session;
pub use spec::QuerySpec;

use crate::analysis::{ColumnSummary, Finding, findings, summaries};
use crate::error::Result;
use crate::exec::random::EpochKey;
use crate::exec::{
    Engine, Metrics, ProgressSink, RunContext, ScanAssignment, WarningCounts, WarningKind, WarningSink,
};
use crate::features::fit::Fit;
use crate::sql::Plan;

/// The default for [`RunRequest::prefetch_bytes`].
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

/// The state that all clones of a [`Query`] share.
struct QueryShared {
    /// The spec as the caller gave it. A query from [`Query::sql`] has the spec of the query that it was
    /// planned on.
    spec: Arc<QuerySpec>,
    engine: Arc<Engine>,
    warning_sink: Arc<WarningSink>,
    script: Script,
    /// The latest plan. It is replaced when a late cell widens a type, or a list's length is learned.
    plan: Mutex<Arc<Plan>>,
    /// The hash of the input data, which [`Query::fingerprints`] computes on its first call.
    data_fingerprint: OnceLock<u128>,
    /// Whether [`Query::run_silently`] has read all the input. After that, no cell that the query reads can
    /// widen a type.
    has_run_to_end: AtomicBool,
}

/// The form in which a run gives its columns.
#[derive(Clone, PartialEq, Serialize)]
pub(crate) enum OutputForm {
    /// Each column has the type that the SQL gives it.
    AsQueried,
    /// Each column has the type that a model gets. With `split`, only the rows of that split are given.
    Tensors { split: Option<String> },
}

/// The settings of one run, and the counters that its caller wants filled in.
#[derive(Clone)]
pub(crate) struct RunRequest {
    pub form: OutputForm,
    /// Supplies output buffers. A batch never shares a buffer from this pool with another batch.
    pub pool: OutputPool,
    /// See [`RunContext::row_multiple`].
    pub row_multiple: usize,
    /// How many bytes of batches may wait for the consumer before the run pauses.
    pub prefetch_bytes: usize,
    pub metrics: Arc<Metrics>,
    /// Whether to give the rows in the order of release 0.1.0. See [`RunContext::old_order`].
    pub old_order: bool,
    /// The workers to use in place of the query's own.
    pub workers: Option<Arc<ThreadPool>>,
    /// See [`RunContext::assignment`].
    pub assignment: Arc<ScanAssignment>,
    /// See [`RunContext::epoch_key`].
    pub epoch_key: EpochKey,
    /// With this, the run gives stored rows in place of the late columns.
    pub deferral: Option<Deferral>,
    /// Receives the run's warning counts, if the run reaches its end.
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
            old_order: false,
            workers: None,
            assignment: Arc::default(),
            epoch_key: EpochKey::default(),
            deferral: None,
            report: Arc::default(),
        }
    }
}

impl Query {
    /// Plans `sql` with this query's result as the table `result`. Only what `sql` uses is read.
    ///
    /// # Errors
    ///
    /// As for [`Session::sql`], and [`Sql`](crate::ErrorKind::Sql) if this query is for prediction or is not
    /// a `SELECT`.
    pub fn sql(&self, sql: &str) -> Result<Self> {
        let QueryShared { spec, engine, warning_sink, script, .. } = &*self.0;
        let run = RunContext::new(&engine.workers);
        Self::of_script(spec.clone(), engine, warning_sink.clone(), None, &run, || {
            script.followed_by("result", sql, &run)
        })
    }

    /// Builds a query from the script that `script` makes: plans it, fits it, and learns the lengths of its
    /// lists.
    fn of_script<F>(
        spec: Arc<QuerySpec>,
        engine: &Arc<Engine>,
        warning_sink: Arc<WarningSink>,
        fit_cache: Option<&Path>,
        run: &RunContext,
        script: impl FnOnce() -> F + Send,
    ) -> Result<Self>
    where
        F: Future<Output = Result<Script>>,
    {
        engine.block_on(|| async {
            let script = script().await?;
            warning_sink.give(run.report.warnings(true));
            let plan = Mutex::new(script.first_plan(fit_cache, run).await?);
            let query = Self(Arc::new(QueryShared {
                spec,
                engine: engine.clone(),
                warning_sink,
                script,
                plan,
                data_fingerprint: OnceLock::new(),
                has_run_to_end: AtomicBool::new(false),
            }));
            query.settled_plan(&OutputForm::AsQueried).await?;
            Ok(query)
        })
    }

    /// The result's columns. A type can still widen: see [`crate::Error::can_restart`].
    pub fn schema(&self) -> SchemaRef {
        self.0.plan.lock().schema.clone()
    }

    /// What the fitted functions learned when the query was planned, and the types of the query's inputs.
    ///
    /// A cell late in a file can widen its column's type. So if the query computes from a column that nothing
    /// has read to its end yet, the first call runs the query once. An error in that run is ignored here, and
    /// the next run reports it.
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

    /// Runs the query, and returns the whole result. If a cell late in a file widens its column's type, the
    /// run starts again.
    ///
    /// # Errors
    ///
    /// - [`Data`](crate::ErrorKind::Data) for a row or a cell that the query cannot use. The error has its
    ///   location.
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

    /// Reads the result once, and describes each column, or each element if the column is a tensor.
    ///
    /// # Errors
    ///
    /// As for [`Self::collect`].
    pub fn summarize(&self) -> Result<Vec<ColumnSummary>> {
        self.with_plain_plan(summaries)
    }

    pub(crate) fn progress(&self) -> &ProgressSink {
        &self.0.script.catalog.progress
    }

    pub(crate) fn spec(&self) -> &QuerySpec {
        &self.0.spec
    }

    /// The plan that gives the result in `form`. This may read the first rows, to learn the lengths of lists.
    pub(crate) fn plan_in(&self, form: &OutputForm) -> Result<Arc<Plan>> {
        self.0.engine.block_on(|| self.settled_plan(form))
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(crate) fn thread_pool(&self) -> &Arc<ThreadPool> {
        &self.0.engine.workers
    }

    pub(crate) fn max_batch_rows(&self) -> usize {
        self.0.script.catalog.max_batch_rows
    }

    /// An estimate of the result's rows, if the query gives every row of its tables and `form` selects no
    /// split.
    pub(crate) fn estimated_rows(&self, form: &OutputForm) -> Option<u64> {
        self.0
            .plan
            .lock()
            .estimated_rows()
            .filter(|_| !matches!(form, OutputForm::Tensors { split: Some(_) }))
    }

    /// Counts the rows of the result, or of one split. It reads only the columns that decide whether a row
    /// counts.
    pub(crate) fn count(&self, split: Option<&str>) -> Result<u64> {
        let filter =
            split.map(|split| format!("WHERE CAST(split AS VARCHAR) = '{}'", split.replace('\'', "''")));
        let batches =
            self.sql(&format!("SELECT count(*) FROM result {}", filter.unwrap_or_default()))?.collect()?;
        Ok(batches[0].column(0).as_primitive::<Int64Type>().value(0) as u64)
    }

    /// The first 20 distinct values of the column `split`, in sorted order.
    pub(crate) fn splits(&self) -> Result<Vec<String>> {
        let sql =
            "SELECT DISTINCT CAST(split AS VARCHAR) FROM result WHERE split IS NOT NULL ORDER BY 1 LIMIT 20";
        let batches = self.sql(sql)?.collect()?;
        let names = batches.iter().flat_map(|batch| batch.column(0).as_string::<i32>().iter().flatten());
        Ok(names.map(str::to_owned).collect())
    }

    /// Gives the user the warnings of a run that took place elsewhere: on a cluster, or when a cache entry
    /// was written.
    pub(crate) fn repeat_warnings(&self, warnings: &[(WarningKind, String)]) {
        self.0.warning_sink.give(warnings.iter().cloned());
    }

    pub(crate) fn warning_handler(&self) -> Arc<dyn Fn(&str) + Send + Sync> {
        self.0.warning_sink.handler.clone()
    }

    pub(crate) fn warn(&self, warning: &str) {
        self.0.warning_sink.remark(warning);
    }

    /// Whether the query reads the file at `path`, or one in the folder there.
    pub fn reads(&self, path: impl AsRef<Path>) -> bool {
        self.0.script.catalog.registry.tables.lock().reads(path.as_ref())
    }

    /// The size of all the files that the query reads, as they are stored.
    pub(crate) fn input_bytes(&self) -> u64 {
        self.tables().iter().flat_map(|table| table.origin().files()).map(|file| file.bytes()).sum()
    }

    /// The paths that the query reads, each with the name that the SQL uses for it: a table's name, or the
    /// path itself. [`crate::Session::table`] can bind either kind of name to another path.
    pub fn sources(&self) -> Vec<(String, PathBuf)> {
        self.0.script.catalog.registry.sources.lock().clone()
    }
}
