//! The settings and tables that queries are planned with.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use super::{Query, QuerySpec, default_cache_folder};
use crate::error::{Error, Result};
use crate::exec::{Engine, Progress, ProgressSink, RunContext};
use crate::features::fit::Fit;
use crate::source::{Inspection, OpenTables, TableData, TableReader};
use crate::sql::Parameter;

/// Plans SQL into a [`Query`]. A session holds only settings, so it is cheap to make and to clone.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("points.csv");
/// std::fs::write(&path, "x,y\n1,2\n3,4\n")?;
/// let session = colfeed::Session::new().table("points", &path).threads(2);
/// let query = session.sql("SELECT tensor(x, y) AS features FROM points")?;
/// assert_eq!(query.schema().field(0).name(), "features");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Session {
    /// The settings that decide a query's result. Its SQL is filled in for each query.
    pub(crate) spec: QuerySpec,
    pub(crate) threads: Option<usize>,
    /// Lowered by tests, so that a small input crosses every boundary between batches.
    pub(crate) max_batch_rows: usize,
    pub(super) fit_cache: Option<PathBuf>,
    pub(crate) on_warning: Arc<dyn Fn(&str) + Send + Sync>,
    pub(super) progress: ProgressSink,
}

impl Default for Session {
    fn default() -> Self {
        Self::new()
    }
}

impl Session {
    /// A session with no tables, that uses every core and prints warnings to standard error.
    pub fn new() -> Self {
        Self {
            spec: QuerySpec::default(),
            threads: None,
            max_batch_rows: usize::MAX,
            fit_cache: default_cache_folder(),
            on_warning: Arc::new(|warning| drop(writeln!(std::io::stderr(), "warning: {warning}"))),
            progress: ProgressSink::default(),
        }
    }

    /// Binds a table name to a file, folder or pattern, or to standard input as `-`. If `name` is a path that
    /// the query has in quotes, the query reads `path` in its place.
    pub fn table(self, name: &str, path: impl Into<PathBuf>) -> Self {
        self.bind(name, TableData::Path(path.into()))
    }

    /// Binds a table name to batches in memory. Queries never change those batches.
    pub fn batches(self, name: &str, schema: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        self.bind(name, TableData::Batches(schema, batches))
    }

    fn bind(mut self, name: &str, data: TableData) -> Self {
        self.spec.bind(name, data);
        self
    }

    /// Gives `$name` a value. It can stand wherever a literal can, also as a path or a function's option, and
    /// is never read as SQL.
    pub fn param(mut self, name: &str, value: impl Into<Parameter>) -> Self {
        self.spec.params.insert(name.to_owned(), value.into());
        self
    }

    /// The number of threads that parse and gather. Results do not depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Bounds the memory of sorts, joins and aggregates. Past the limit, they spill to disk or fail.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.spec.memory_limit = Some(bytes);
        self
    }

    /// Makes queries use this fit, and fit nothing themselves. A query that does not match the fit is
    /// refused.
    pub fn fit(mut self, fit: Fit) -> Self {
        self.spec.fit = Some(fit);
        self
    }

    /// The folder in which to look for the fit that a loader has left with its disk cache, in place of that
    /// of [`DiskCache::from_env`](crate::DiskCache::from_env). With `None`, queries are always fitted on
    /// their data.
    pub fn fit_cache(mut self, folder: Option<&Path>) -> Self {
        self.fit_cache = folder.map(Path::to_owned);
        self
    }

    /// Sends warnings to `handler`, which may be called from any thread. A query gives each warning once.
    pub fn on_warning(mut self, handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.on_warning = Arc::new(handler);
        self
    }

    /// Sends the progress of fits, cache builds, exports and summaries to `handler`, in place of the bar that
    /// a terminal gets. It is called for each batch, from any thread, and so must be quick.
    pub fn on_progress(mut self, handler: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = ProgressSink(Some(Arc::new(handler)));
        self
    }

    /// Plans `sql`: one query, or several statements with the query last. Fitted functions are
    /// fitted now, which reads the input.
    ///
    /// # Errors
    ///
    /// - [`Sql`](crate::ErrorKind::Sql) if the SQL cannot be planned, or does not match the session's fit.
    /// - [`Io`](crate::ErrorKind::Io) if a file that it names cannot be read.
    /// - [`Data`](crate::ErrorKind::Data) if a file is not a table, or a function cannot be fitted on it.
    /// - [`Setting`](crate::ErrorKind::Setting) if the number of threads is out of range.
    pub fn sql(&self, sql: &str) -> Result<Query> {
        self.plan(QuerySpec { sql: sql.to_owned(), ..self.spec.clone() })
    }

    /// Plans a training query so that it gives new rows to score. It needs the training's [`Self::fit`].
    ///
    /// Labels, `split` and `weight` are left out, and the files need not have the columns behind them.
    /// Filters on the label alone are skipped. `_file` and `_line` come first, if each row can be traced to a
    /// file and a line.
    ///
    /// # Errors
    ///
    /// As for [`Self::sql`], and [`Setting`](crate::ErrorKind::Setting) if the session has no fit.
    pub fn sql_for_prediction(&self, sql: &str) -> Result<Query> {
        if self.spec.fit.is_none() {
            return Err(Error::setting("prediction needs the fit of the training query"));
        }
        self.plan(QuerySpec { sql: sql.to_owned(), for_prediction: true, ..self.spec.clone() })
    }

    /// Plans `spec` in place of the session's own tables, fit and memory limit.
    pub(crate) fn plan(&self, spec: QuerySpec) -> Result<Query> {
        spec.plan(self)
    }

    /// Reads a file, folder or pattern, up to about 256 MB of it, and says what is in it.
    ///
    /// # Errors
    ///
    /// [`Io`](crate::ErrorKind::Io) if nothing can be read at `path`, and [`Data`](crate::ErrorKind::Data) if
    /// it is not a table.
    pub fn inspect(&self, path: impl AsRef<Path>) -> Result<Inspection> {
        let engine = Engine::new(self.threads)?;
        let path = path.as_ref();
        let mut tables = OpenTables::default();
        let table = tables.open(path, TableReader::ByExtension, &engine.workers)?;
        for warning in &tables.warnings {
            (self.on_warning)(warning);
        }
        let mut inspection =
            engine.block_on(|| async { Inspection::of(table, &RunContext::new(&engine.workers)) })?;
        inspection.source = path.to_string_lossy().into_owned();
        Ok(inspection)
    }
}
