//! A planned query, its fit, and its result as an Arrow stream.

use std::collections::HashMap;
use std::iter::Peekable;
use std::path::PathBuf;
use std::sync::Arc;

use colfeed::arrow::array::{ArrayRef, StructArray};
use colfeed::arrow::datatypes::{Field, SchemaRef};
use colfeed::arrow::error::ArrowError;
use colfeed::binding::{self, QuerySpec};
use colfeed::{Batches, Export, Session, TransformBuilder};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3_arrow::PyTable;
use pyo3_arrow::ffi::{ArrayIterator, to_schema_pycapsule, to_stream_pycapsule};

use crate::local::ProcessLocal;
use crate::reports::{finding, summary};
use crate::settings::{Given, Keywords};
use crate::tables::TableArgument;
use crate::transform::Transform;
use crate::waiting::{Caller, exception, raise};

/// What a query's fitted functions have learned. Pass it as `fit` to repeat the transform exactly.
#[pyclass(frozen, eq, module = "colfeed")]
#[derive(PartialEq)]
pub struct Fit(pub colfeed::Fit);

#[pymethods]
impl Fit {
    /// Reads a fit from the text that `to_json` returned.
    #[new]
    fn new(py: Python, json: &str) -> PyResult<Self> {
        colfeed::Fit::from_json(json).map(Self).map_err(|error| exception(py, &error))
    }

    /// Reads a file that `save` or `--save-fit` wrote.
    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        colfeed::Fit::load(path).map(Self).map_err(|error| exception(py, &error))
    }

    /// Writes the fit to a file. An earlier fit at `path` is replaced, but no other kind of file is.
    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.0.save(path).map_err(|error| exception(py, &error))
    }

    /// The same text that `save` writes.
    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }

    fn __getnewargs__(&self) -> (String,) {
        (self.to_json(),)
    }
}

/// A query, and the schema that readers of its Arrow stream have been promised.
///
/// A reader may ask for the schema before the stream, and a column's type can widen until the first batch is
/// there. So asking for the schema starts a run, which is kept for the first reader of the stream.
pub struct PlannedQuery {
    pub query: colfeed::Query,
    /// The schema that has been given out. Every later stream must have it too.
    announced_schema: Option<SchemaRef>,
    /// The run that was started to find that schema, until a stream takes it.
    unread_run: Option<Peekable<Batches>>,
}

impl PlannedQuery {
    /// Takes the unread run or starts a new one, and waits for its first batch, which settles the schema.
    fn start(&mut self) -> colfeed::Result<(SchemaRef, Peekable<Batches>)> {
        let mut batches = self.unread_run.take().unwrap_or_else(|| self.query.batches().peekable());
        let first = batches.peek().cloned().transpose()?;
        Ok((first.map_or_else(|| self.query.schema(), |batch| batch.schema()), batches))
    }

    fn schema(&mut self) -> colfeed::Result<SchemaRef> {
        if self.announced_schema.is_none() {
            let (schema, run) = self.start()?;
            self.announced_schema = Some(schema);
            self.unread_run = Some(run);
        }
        Ok(self.announced_schema.clone().expect("set above"))
    }
}

/// A planned query, which `Source.plan` in `_source.py` makes.
#[pyclass(frozen, module = "colfeed._native")]
pub struct Query {
    pub planned: ProcessLocal<PlannedQuery>,
    pub caller: Caller,
}

#[pymethods]
impl Query {
    #[new]
    fn new(
        sql: String,
        tables: HashMap<String, TableArgument>,
        fit: Option<Bound<Fit>>,
        settings: Bound<PyDict>,
        warn: Py<PyAny>,
        show_progress: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let py = settings.py();
        let settings = Keywords(settings);
        let spec = QuerySpec {
            sql,
            tables: tables.into_iter().map(|(name, source)| (name, source.data())).collect(),
            params: binding::parameters(settings.get::<String>("params")?.as_deref())
                .map_err(|error| exception(py, &error))?,
            files: settings.parse("files")?,
            fit: fit.map(|fit| fit.get().0.clone()),
            for_prediction: false,
            memory_limit: settings.get("memory_limit")?,
        };
        let session = Session::new()
            .given(settings.get("max_batch_rows")?, binding::with_max_batch_rows)
            .given(settings.get("threads")?, Session::threads);
        let session = match (settings.get("uses_cache")?, settings.get::<PathBuf>("cache_dir")?) {
            (Some(false), _) => session.fit_cache(None),
            (_, Some(folder)) => session.fit_cache(Some(&folder)),
            (_, None) => session,
        };
        let (caller, session) = Caller::new(session, warn, show_progress);
        let plan = |session: &mut Session| {
            let session = session.clone();
            let query = binding::abandonable(move || binding::plan(&session, spec))?;
            Ok(ProcessLocal::new(PlannedQuery { query, announced_schema: None, unread_run: None }))
        };
        Ok(Self { planned: caller.call(py, &ProcessLocal::new(session), plan)?, caller })
    }

    fn fit(&self, py: Python) -> PyResult<Fit> {
        self.caller.call(py, &self.planned, |planned| Ok(Fit(planned.query.fit())))
    }

    fn fit_for_copies(&self, py: Python) -> PyResult<Fit> {
        self.caller.call(py, &self.planned, |planned| Ok(Fit(binding::fit_for_copies(&planned.query))))
    }

    fn files(&self, py: Python) -> PyResult<Option<String>> {
        self.caller.call(py, &self.planned, |planned| Ok(binding::files(&planned.query)))
    }

    fn schema<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        Ok(to_schema_pycapsule(py, &*self.caller.call(py, &self.planned, PlannedQuery::schema)?)?)
    }

    /// Runs the query, and returns the capsule for `__arrow_c_stream__`.
    fn stream<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyCapsule>> {
        let start = |planned: &mut PlannedQuery| {
            let announced_schema = planned.schema()?;
            let (schema, batches) = planned.start()?;
            if schema != announced_schema {
                return Ok(None);
            }
            Ok(Some((schema, ProcessLocal::new(batches))))
        };
        // A stream of another schema is refused. DuckDB keeps the schema that it was first given, and would
        // read the new type's bits as the old type.
        let widened =
            || raise(py, "DataError", "a column's type has widened. Call colfeed.query again".to_owned());
        let (schema, batches) = self.caller.call(py, &self.planned, start)?.ok_or_else(widened)?;
        let caller = self.caller.clone();
        let next = move |py: Python| {
            let batch = caller.call(py, &batches, |batches| batches.next().transpose());
            batch.map_err(|error| to_stream_error(py, &error)).transpose()
        };
        let gone = || Some(Err(ArrowError::CDataInterface("Python is shutting down".to_owned())));
        let arrays = std::iter::from_fn(move || Python::try_attach(&next).unwrap_or_else(gone))
            .map(|batch| Ok(Arc::new(StructArray::from(batch?)) as ArrayRef));
        let field = Field::new_struct("", schema.fields().clone(), false);
        Ok(to_stream_pycapsule(py, Box::new(ArrayIterator::new(arrays, field.into())), None)?)
    }

    fn collect<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let collect = |planned: &mut PlannedQuery| Ok((planned.query.collect()?, planned.query.schema()));
        let (batches, schema) = self.caller.call(py, &self.planned, collect)?;
        PyTable::try_new(batches, schema)?.into_pyarrow(py)
    }

    fn check<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let findings = self.caller.call(py, &self.planned, |planned| planned.query.check())?;
        findings.into_iter().map(|own| finding(py, own)).collect()
    }

    fn summarize<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let summaries = self.caller.call(py, &self.planned, |planned| planned.query.summarize())?;
        summaries.into_iter().map(|own| summary(py, own)).collect()
    }

    fn transform(&self, py: Python, table: Option<&str>, filters: bool) -> PyResult<Transform> {
        let build = |planned: &mut PlannedQuery| {
            planned.query.transform().given(table, TransformBuilder::table).filters(filters).build()
        };
        Ok(Transform::of(py, self.caller.call(py, &self.planned, build)?, self.caller.clone()))
    }

    fn export(&self, path: PathBuf, settings: Bound<PyDict>) -> PyResult<u64> {
        let py = settings.py();
        let settings = Keywords(settings);
        let export = self.caller.call(py, &self.planned, |planned| Ok(planned.query.export(path)))?;
        let export = export
            .given(settings.get("overwrite")?, Export::overwrite)
            .given(settings.get("flat")?, Export::flat)
            .given(settings.parse("compression")?, Export::compression)
            .given(settings.get("shards")?, Export::shards)
            .given(settings.get("by_split")?, Export::by_split)
            .given(settings.get("shuffle")?, Export::shuffle)
            .given(settings.get("seed")?, Export::seed)
            .given(settings.get::<String>("cluster")?.as_deref(), Export::cluster);
        self.caller
            .call(py, &ProcessLocal::new(Some(export)), |export| export.take().expect("called once").write())
    }
}

/// Converts an exception for the Arrow stream protocol, whose errors are only C strings. That would lose a
/// `KeyboardInterrupt`, so Ctrl-C is signalled again, and Python raises it once the stream's reader returns.
fn to_stream_error(py: Python, error: &PyErr) -> ArrowError {
    if error.is_instance_of::<PyKeyboardInterrupt>(py) {
        let _ = py.import("_thread").and_then(|thread| thread.call_method0("interrupt_main"));
    }
    ArrowError::ExternalError(error.to_string().replace('\0', "\\0").into())
}
