//! The native transform, which `colfeed.Transform` in `_transform.py` wraps.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use colfeed::Session;
use colfeed::arrow::array::{ArrayRef, AsArray, FixedSizeListArray, Float64Array, RecordBatch};
use colfeed::arrow::buffer::Buffer;
use colfeed::arrow::compute::concat_batches;
use colfeed::arrow::datatypes::{DataType, Field, FieldRef, Fields, Float64Type, Schema};
use colfeed::binding::{self, TableData};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyString};

use crate::backend::Batch;
use crate::loader::to_python;
use crate::query::Fit;
use crate::rows::{Cell, column};
use crate::tables::{Table, TableArgument};
use crate::waiting::{Caller, exception};

/// Up to this many rows are done with the GIL held. Getting it back from a busy thread takes longer than they do.
const MAX_ROWS_WITH_GIL: usize = 16;

#[pyclass(frozen, module = "colfeed._native")]
pub struct Transform {
    transform: colfeed::Transform,
    /// The id of the process that made it.
    process: u32,
    fields: Fields,
    /// The name of each field, ready to be looked up in a dict.
    keys: Vec<Py<PyString>>,
    caller: Caller,
}

/// What a transform is called with.
#[derive(FromPyObject)]
enum Rows<'py> {
    Dicts(Vec<Bound<'py, PyDict>>),
    Table(Bound<'py, Table>),
    File(PathBuf),
}

impl Transform {
    pub fn of(py: Python, transform: colfeed::Transform, caller: Caller) -> Self {
        let fields = transform.fields();
        let keys = fields.iter().map(|field| PyString::intern(py, field.name()).unbind()).collect();
        Self { transform, process: std::process::id(), fields, keys, caller }
    }

    fn column_of(&self, dicts: &[Bound<PyDict>], field: &Field, key: &Bound<PyString>) -> PyResult<ArrayRef> {
        let (py, name) = (key.py(), field.name());
        let cell = |dict: &Bound<PyDict>| {
            if let Some(value) = dict.get_item(key)? {
                return Cell::of(&value, name);
            }
            let names: Vec<String> = dict.keys().iter().map(|key| key.to_string()).collect();
            let at =
                binding::find_field(&self.transform, name, &names).map_err(|error| exception(py, &error))?;
            Cell::of(&dict.values().get_item(at)?, name)
        };
        column(py, name, dicts.iter().map(cell).collect::<PyResult<_>>()?, field.data_type())
    }
}

impl Drop for Transform {
    fn drop(&mut self) {
        // A forked child may use the transform. But dropping it would signal threads that the child does not have.
        if self.process != std::process::id() {
            std::mem::forget(self.transform.clone());
        }
    }
}

/// All the rows of `table`, with only the columns that could be one of `fields`.
fn needed_columns(table: &Table, fields: &Fields) -> colfeed::Result<RecordBatch> {
    let names: HashSet<String> = fields.iter().map(|field| field.name().to_lowercase()).collect();
    let is_needed = |at: &usize| names.contains(&table.schema.field(*at).name().to_lowercase());
    let needed: Vec<usize> = (0..table.schema.fields().len()).filter(is_needed).collect();
    let batches: Vec<RecordBatch> =
        table.batches.iter().map(|batch| batch.project(&needed)).collect::<Result<_, _>>()?;
    Ok(concat_batches(&table.schema.project(&needed)?.into(), &batches)?)
}

#[pymethods]
impl Transform {
    /// Plans the transform in `json`, or else in the file at `path`.
    #[new]
    fn new(
        py: Python,
        json: Option<String>,
        path: PathBuf,
        tables: HashMap<String, TableArgument>,
        warn: Py<PyAny>,
    ) -> PyResult<Self> {
        let bind = |session: Session, (name, table): (String, TableArgument)| match table.data() {
            TableData::Path(path) => session.table(&name, path),
            TableData::Batches(schema, batches) => session.batches(&name, schema, batches),
        };
        let (caller, session) = Caller::new(tables.into_iter().fold(Session::new(), bind), warn, None);
        let load =
            || json.map_or_else(|| session.load_transform(path), |json| session.transform_from_json(&json));
        Ok(Self::of(py, caller.call_shared(py, load)?, caller))
    }

    fn __call__<'py>(&self, py: Python<'py>, rows: Rows<'py>) -> PyResult<Bound<'py, PyAny>> {
        let transform = &self.transform;
        let batch = match rows {
            Rows::Dicts(dicts) => {
                let columns = self
                    .fields
                    .iter()
                    .zip(&self.keys)
                    .map(|(field, key)| self.column_of(&dicts, field, key.bind(py)));
                let (columns, count) = (columns.collect::<PyResult<Vec<_>>>()?, dicts.len());
                let apply = || binding::transform_columns(transform, &columns, count).and_then(Batch::owned);
                if count <= MAX_ROWS_WITH_GIL && binding::runs_on_caller(transform) {
                    let batch = apply().map_err(|error| exception(py, &error))?;
                    self.caller.warn(py).map(|()| batch)
                } else {
                    self.caller.call_shared(py, apply)
                }
            }
            Rows::Table(table) => {
                let table = table.get();
                self.caller
                    .call_shared(py, || Batch::owned(transform.apply(&needed_columns(table, &self.fields)?)?))
            }
            Rows::File(path) => self.caller.call_shared(py, || Batch::owned(transform.apply_to_file(path)?)),
        };
        to_python(py, batch?, false)
    }

    /// The number of values in a row of `column`, whether it is one-hot, and the keys that its inverse needs.
    fn inverse_facts(&self, py: Python, column: &str) -> PyResult<(usize, bool, Vec<String>)> {
        let (width, is_one_hot, keys) =
            binding::inverse_facts(&self.transform, column).map_err(|error| exception(py, &error))?;
        Ok((width, is_one_hot, keys.iter().map(|key| key.name().clone()).collect()))
    }

    /// `doubles` has the bytes of whole rows. Returns those of the result, or a list of its texts.
    fn inverse<'py>(
        &self,
        py: Python<'py>,
        column: &str,
        doubles: &[u8],
        rows: Option<Rows<'py>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let fail = |error: colfeed::Error| exception(py, &error);
        let (width, _, keys) = binding::inverse_facts(&self.transform, column).map_err(fail)?;
        let rows = match rows {
            Some(Rows::Dicts(dicts)) => {
                let values = |key: &FieldRef| {
                    Ok((key.name().clone(), self.column_of(&dicts, key, &PyString::new(py, key.name()))?))
                };
                RecordBatch::try_from_iter(keys.iter().map(values).collect::<PyResult<Vec<_>>>()?)
                    .map_err(Into::into)
            }
            Some(Rows::Table(table)) => needed_columns(table.get(), &keys),
            _ => Ok(RecordBatch::new_empty(Schema::empty().into())),
        };
        let doubles = Arc::new(Float64Array::new(Buffer::from_slice_ref(doubles).into(), None));
        let values = FixedSizeListArray::new(
            Field::new_list_field(DataType::Float64, true).into(),
            width as i32,
            doubles,
            None,
        );
        let undone =
            rows.and_then(|rows| self.transform.inverse_by_group(column, &values, &rows)).map_err(fail)?;
        self.caller.warn(py)?;
        let elements = undone.as_fixed_size_list_opt().map_or(&undone, |lists| lists.values());
        match elements.as_string_opt::<i32>() {
            Some(texts) => texts.iter().collect::<Vec<_>>().into_bound_py_any(py),
            None => PyByteArray::new(py, elements.as_primitive::<Float64Type>().values().inner())
                .into_bound_py_any(py),
        }
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        self.caller.call_shared(py, || self.transform.save(path))
    }

    fn to_json(&self) -> String {
        self.transform.to_json()
    }

    fn fields(&self) -> Vec<&String> {
        self.fields.iter().map(|field| field.name()).collect()
    }

    fn needs_table(&self) -> bool {
        self.transform.needs_table()
    }

    fn fit(&self) -> Fit {
        Fit(self.transform.fit())
    }

    fn __repr__(&self) -> String {
        self.transform.to_string()
    }
}
