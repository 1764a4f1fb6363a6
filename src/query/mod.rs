//! A planned query, and the runs of it.

mod batches;
mod engine;
mod retry;

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use rayon::ThreadPool;

pub use batches::{Batches, QueryStream};
pub(crate) use engine::Engine;

use crate::error::Result;
use crate::memory::Pool;
use crate::run::{Meters, Run, Warner};
use crate::sql::{Catalog, Plan, Script};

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
}

/// The form in which a run gives its columns.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Form {
    AsQueried,
    Tensors,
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
}

impl Request {
    pub fn new(form: Form) -> Self {
        Self {
            form,
            pool: Pool::default(),
            row_multiple: 1,
            prefetch_bytes: PREFETCH_BYTES,
            meters: Arc::default(),
        }
    }
}

impl Query {
    pub(crate) fn plan(engine: Arc<Engine>, catalog: Catalog, warner: Warner, sql: &str) -> Result<Self> {
        let run = Run::new(&engine.workers);
        Self::of_script(&engine, Arc::new(warner), &run, || Script::start(Arc::new(catalog), sql, &run))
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
            let plan = Mutex::new(Arc::new(script.plan(true)?));
            let query = Self(Arc::new(Shared { engine: engine.clone(), warner, script, plan }));
            query.settled(&Form::AsQueried).await.map(|_| query)
        })
    }

    /// The result's columns. A type can still widen: see [`crate::Error::can_restart`].
    pub fn schema(&self) -> SchemaRef {
        self.0.plan.lock().schema.clone()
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

    pub(crate) fn schema_in(&self, form: &Form) -> Result<SchemaRef> {
        self.0.engine.block_on(|| async { Ok(self.settled(form).await?.schema.clone()) })
    }

    pub(crate) fn workers(&self) -> &Arc<ThreadPool> {
        &self.0.engine.workers
    }

    #[cfg_attr(not(feature = "torch"), expect(dead_code))]
    pub(crate) fn warn(&self, warning: &str) {
        self.0.warner.remark(warning);
    }

    /// The name of the input that is the same file as `path`, if there is one.
    pub(crate) fn input_at(&self, path: &Path) -> Option<String> {
        self.0.script.catalog.tables.lock().reads(path).map(str::to_owned)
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
