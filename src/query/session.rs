//! The settings and tables that queries are planned with.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use crate::error::{Error, Result};
use crate::query::{Engine, Query};
use crate::run::{Run, Warner};
use crate::scan::{Data, Inspection, Reader, Snapshot, Tables};
use crate::sql::{Catalog, Fit, Fitting};

/// Plans SQL. It holds only settings, so it is cheap to make and to clone.
#[derive(Clone)]
#[must_use]
pub struct Session {
    tables: Vec<(String, Data)>,
    threads: Option<usize>,
    memory_limit: Option<usize>,
    fit: Option<Fit>,
    /// A `Snapshot` of the files that another process found behind the same paths.
    pub(crate) files: Option<String>,
    /// Lowered by tests, so that a small input crosses every boundary between batches.
    pub(crate) max_batch_rows: usize,
    on_warning: Arc<dyn Fn(&str) + Send + Sync>,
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
            tables: Vec::new(),
            threads: None,
            memory_limit: None,
            fit: None,
            files: None,
            max_batch_rows: usize::MAX,
            on_warning: Arc::new(|warning| drop(writeln!(std::io::stderr(), "warning: {warning}"))),
        }
    }

    /// Binds a table name to a file, folder or pattern, or to standard input as `-`. A name
    /// that is a quoted path in the query replaces that path.
    pub fn table(self, name: &str, path: impl Into<PathBuf>) -> Self {
        self.bind(name, Data::Path(path.into()))
    }

    /// Binds a table name to batches in memory. They are never changed.
    pub fn batches(self, name: &str, schema: SchemaRef, batches: Vec<RecordBatch>) -> Self {
        self.bind(name, Data::Batches(schema, batches))
    }

    fn bind(mut self, name: &str, data: Data) -> Self {
        self.tables.retain(|(known, _)| known != name);
        self.tables.push((name.to_owned(), data));
        self
    }

    /// The number of threads that parse and gather. Results do not depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Bounds the memory of sorts, joins and aggregates. Past it they spill to disk or fail.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Makes queries use this fit, and fit nothing themselves. One that it does not match is refused.
    pub fn fit(mut self, fit: Fit) -> Self {
        self.fit = Some(fit);
        self
    }

    /// Sends warnings to `handler`, once each for a query. It may be called from any thread.
    pub fn on_warning(mut self, handler: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.on_warning = Arc::new(handler);
        self
    }

    /// Plans `sql`: one query, or several statements with the query last. Fitted functions are
    /// fitted now, which reads the input.
    pub fn sql(&self, sql: &str) -> Result<Query> {
        self.plan(sql, Fitting::new(self.fit.clone(), false))
    }

    /// Plans a training query so that it gives new rows to score. It needs the training's [`Self::fit`].
    ///
    /// Labels, `split` and `weight` are left out, and the files need not have the columns behind
    /// them. Filters on the label alone are skipped. `_file` and `_line` come first, if the rows
    /// have such a place.
    pub fn sql_for_prediction(&self, sql: &str) -> Result<Query> {
        let fit = self
            .fit
            .clone()
            .ok_or_else(|| Error::setting("prediction needs the fit of the training query"))?;
        self.plan(sql, Fitting::new(Some(fit), true))
    }

    fn plan(&self, sql: &str, fitting: Fitting) -> Result<Query> {
        let mut catalog = Catalog::new(self.tables.clone(), self.memory_limit)?;
        catalog.max_batch_rows = self.max_batch_rows;
        if let Some(files) = &self.files {
            *catalog.tables.lock() =
                serde_json::from_str::<Snapshot>(files).map_err(Error::setting)?.restore()?;
        }
        Query::plan(Engine::new(self.threads)?, catalog, fitting, Warner::new(self.on_warning.clone()), sql)
    }

    /// Reads a file, folder or pattern, up to about 256 MB of it, and says what is in it.
    pub fn inspect(&self, path: impl AsRef<Path>) -> Result<Inspection> {
        let (engine, path) = (Engine::new(self.threads)?, path.as_ref());
        let mut tables = Tables::default();
        let table = tables.open(path, Reader::ByExtension)?;
        tables.warnings.iter().for_each(|warning| (self.on_warning)(warning));
        let mut inspection = engine.block_on(|| async { table.inspect(&Run::new(&engine.workers)) })?;
        inspection.source = path.to_string_lossy().into_owned();
        Ok(inspection)
    }
}
