//! A planned query, and the runs of it.

mod batches;
mod engine;
mod identity;
#[cfg(feature = "cluster")]
mod recipe;
mod retry;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int64Type, SchemaRef};
use parking_lot::Mutex;
use rayon::ThreadPool;

pub use batches::{Batches, QueryStream};
pub(crate) use engine::Engine;
pub(crate) use identity::OrderFactors;
#[cfg(feature = "cluster")]
pub(crate) use recipe::Recipe;

use crate::error::Result;
use crate::memory::Pool;
use crate::run::{Meters, Report, Run, Share, Topic, Warner};
use crate::sql::{Catalog, Fit, Fitting, Plan, Script};

/// How far a run gets ahead of its consumer, unless it is told otherwise.
pub(crate) const PREFETCH_BYTES: usize = 32 << 20;

/// A query that can be run any number of times. Each run gives the same rows in the same order.
#[derive(Clone)]
pub struct Query(Arc<Shared>);

struct Shared {
    engine: Arc<Engine>,
    warner: Arc<Warner>,
    script: Script,
    /// Replaced when a late cell widens a type.
    plan: Mutex<Arc<Plan>>,
    data_fingerprint: OnceLock<u128>,
    /// Then no cell that the query reads can widen a type any more.
    has_run_to_end: AtomicBool,
}

/// The form in which a run gives its columns.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Form {
    AsQueried,
    Tensors { split: Option<String> },
}

/// How one run is to go.
#[derive(Clone)]
pub(crate) struct Request {
    pub form: Form,
    /// A buffer from this pool in a batch is that batch's alone.
    pub pool: Pool,
    pub row_multiple: usize,
    pub prefetch_bytes: usize,
    pub meters: Arc<Meters>,
    pub share: Arc<Share>,
    /// Gets the warnings of a run that reaches its end.
    pub report: Arc<Report>,
}

impl Request {
    pub fn new(form: Form) -> Self {
        Self {
            form,
            pool: Pool::default(),
            row_multiple: 1,
            prefetch_bytes: PREFETCH_BYTES,
            meters: Arc::default(),
            share: Arc::default(),
            report: Arc::default(),
        }
    }
}

impl Query {
    pub(crate) fn plan(
        engine: Arc<Engine>,
        catalog: Catalog,
        fitting: Fitting,
        warner: Warner,
        sql: &str,
    ) -> Result<Self> {
        let run = Run::new(&engine.workers);
        Self::of_script(&engine, Arc::new(warner), &run, || {
            Script::start(Arc::new(catalog), fitting, sql, &run)
        })
    }

    /// Plans `sql` with this query's result as the table `result`. Only what `sql` uses is read.
    pub fn sql(&self, sql: &str) -> Result<Self> {
        let Shared { engine, warner, script, .. } = &*self.0;
        let run = Run::new(&engine.workers);
        Self::of_script(engine, warner.clone(), &run, || script.followed_by("result", sql, &run))
    }

    fn of_script<F>(
        engine: &Arc<Engine>,
        warner: Arc<Warner>,
        run: &Run,
        script: impl FnOnce() -> F + Send,
    ) -> Result<Self>
    where
        F: Future<Output = Result<Script>>,
    {
        engine.block_on(|| async {
            let script = script().await?;
            warner.give(run.report.warnings(true));
            let plan = Mutex::new(Arc::new(script.first_plan(run).await?));
            let query = Self(Arc::new(Shared {
                engine: engine.clone(),
                warner,
                script,
                plan,
                data_fingerprint: OnceLock::new(),
                has_run_to_end: AtomicBool::new(false),
            }));
            query.settled(&Form::AsQueried).await.map(|_| query)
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
        let Shared { script, plan, has_run_to_end, .. } = &*self.0;
        let current = || plan.lock().clone();
        if !has_run_to_end.load(Ordering::Relaxed) && script.has_unsettled_columns(&current()) {
            let _ = self.run_silently();
        }
        script.fit(&current())
    }

    /// See [`Fitting::fit_for_copies`].
    pub(crate) fn fit_for_copies(&self) -> Fit {
        self.0.script.fitting.lock().fit_for_copies()
    }

    /// Starts a run in the background. Dropping the iterator stops it.
    pub fn batches(&self) -> Batches {
        self.start(Request::new(Form::AsQueried))
    }

    /// [`Self::batches`] as an async stream, which works on any executor.
    pub fn stream(&self) -> QueryStream {
        QueryStream(self.batches())
    }

    /// The whole result. If a late cell widens a type, it starts again.
    pub fn collect(&self) -> Result<Vec<RecordBatch>> {
        restarting(|| self.batches().collect())
    }

    pub(crate) fn plan_in(&self, form: &Form) -> Result<Arc<Plan>> {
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

    pub(crate) fn estimated_rows(&self, form: &Form) -> Option<u64> {
        self.0.plan.lock().estimated_rows().filter(|_| !matches!(form, Form::Tensors { split: Some(_) }))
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

    pub(crate) fn repeat_warnings(&self, warnings: &[(Topic, String)]) {
        self.0.warner.give(warnings.iter().cloned());
    }

    pub(crate) fn warn(&self, warning: &str) {
        self.0.warner.remark(warning);
    }

    /// Whether the query reads the file at `path`, or one in the folder there.
    pub fn reads(&self, path: impl AsRef<Path>) -> bool {
        self.0.script.catalog.tables.lock().reads(path.as_ref())
    }

    /// The paths that the query reads, each with its name there: a table's, or the path itself.
    /// [`crate::Session::table`] can bind either to another path.
    pub fn sources(&self) -> Vec<(String, PathBuf)> {
        self.0.script.catalog.sources.lock().clone()
    }
}

/// Repeats `attempt` while it fails only because a type was widened under it.
pub(crate) fn restarting<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(error) if error.can_restart() => {}
            outcome => return outcome,
        }
    }
}
