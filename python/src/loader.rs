//! The native loader and its epochs, which `colfeed.Loader` in `_loader.py` wraps.

use colfeed::arrow::array::ArrayRef;
use colfeed::arrow::datatypes::{DataType, Field};
use colfeed::binding::{self, ColumnData, EpochPosition};
use colfeed::{DiskCache, LoaderBuilder, Shuffle};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3_arrow::{PyArray, PyRecordBatch};

use crate::backend::{Batch, Torch};
use crate::local::ProcessLocal;
use crate::query::Query;
use crate::settings::{Given, Keywords, extract_setting};
use crate::waiting::{Caller, raise};

/// A vocabulary as `Loader.schema` unpacks it: the start and end of its elements, and then its other fields.
type Vocabulary = (usize, usize, usize, Vec<String>, Option<String>, usize, Option<Vec<f64>>);
/// A column as `Loader.schema` unpacks it: its name, dtype, shape, sources and vocabularies, and whether it
/// is ragged.
type Column = (String, Option<String>, Vec<usize>, Vec<String>, Vec<Vocabulary>, bool);

/// A loader for one process, and for one rank and worker.
#[pyclass(frozen, module = "colfeed._native")]
pub struct Loader {
    loader: ProcessLocal<colfeed::Loader<Batch>>,
    caller: Caller,
    as_arrow: bool,
}

/// Applies the Python loader's settings to `builder`.
fn configured(builder: LoaderBuilder, settings: &Keywords) -> PyResult<LoaderBuilder> {
    let shuffles = [
        ("shuffle", settings.get("shuffle")?.filter(|is_on| *is_on).map(|_: bool| Shuffle::Global)),
        ("shuffle_window", settings.get("shuffle_window")?.map(Shuffle::Window)),
        ("shuffle_blocks", settings.get("shuffle_blocks")?.map(Shuffle::Blocks)),
    ];
    let given: Vec<_> = shuffles.into_iter().filter_map(|(name, shuffle)| Some((name, shuffle?))).collect();
    let shuffle = match given[..] {
        [] => Shuffle::Off,
        [(_, only)] => only,
        [(one, _), (other, _), ..] => {
            return Err(raise(settings.0.py(), "SettingError", format!("give {one} or {other}, not both")));
        }
    };
    Ok(builder
        .shuffle(shuffle)
        .rank(settings.get("rank")?.unwrap_or(0), settings.get("world_size")?.unwrap_or(1))
        .given(settings.get("batch_size")?, LoaderBuilder::batch_size)
        .given(settings.get("drop_last")?, LoaderBuilder::drop_last)
        .given(settings.get("seed")?, LoaderBuilder::seed)
        .given(settings.parse("sample")?, LoaderBuilder::sample)
        .given(settings.get("epoch_rows")?, LoaderBuilder::epoch_rows)
        .given(settings.get::<String>("split")?.as_deref(), LoaderBuilder::split)
        .given(settings.get("even")?, LoaderBuilder::even)
        .given(settings.parse("cache")?, LoaderBuilder::cache)
        .given(
            settings.get::<std::path::PathBuf>("cache_dir")?.map(DiskCache::new),
            LoaderBuilder::disk_cache,
        )
        .given(settings.get("prefetch_bytes")?, LoaderBuilder::prefetch_bytes)
        .given(settings.parse("transfer")?, LoaderBuilder::transfer))
}

#[pymethods]
impl Loader {
    /// `worker` is this `DataLoader` worker's number and the number of workers, or `(0, 1)`. With `as_arrow`,
    /// batches are pyarrow record batches.
    #[new]
    fn new(query: &Query, settings: Bound<PyDict>, worker: (usize, usize), as_arrow: bool) -> PyResult<Self> {
        let py = settings.py();
        let caller = query.caller.clone();
        let builder = caller.call(py, &query.planned, |planned| Ok(planned.query.loader()))?;
        let builder = ProcessLocal::new(configured(builder, &Keywords(settings))?);
        let build = |builder: &mut LoaderBuilder| binding::loader(builder.clone(), worker, Torch(None));
        Ok(Self { loader: ProcessLocal::new(caller.call(py, &builder, build)?), caller, as_arrow })
    }

    /// Sends each column to its GPU, or to the CPU for `None`, through `backend`. No epoch may have begun.
    fn use_devices(&self, py: Python, backend: Py<PyAny>, column_gpus: Vec<Option<usize>>) -> PyResult<()> {
        self.caller.wait(py, &self.loader, |loader| {
            binding::use_devices(loader, Torch(Some(backend)), column_gpus);
            Ok(())
        })
    }

    fn epoch(&self, py: Python) -> PyResult<Epoch> {
        let epoch =
            self.caller.call(py, &self.loader, |loader| Ok(ProcessLocal::new(Some(loader.epoch()))))?;
        Ok(Epoch { epoch, caller: self.caller.clone(), as_arrow: self.as_arrow })
    }

    fn set_epoch(&self, epoch: Bound<PyAny>) -> PyResult<()> {
        let py = epoch.py();
        let epoch = extract_setting("the epoch", &epoch)?;
        self.caller.call(py, &self.loader, |loader| {
            loader.set_epoch(epoch);
            Ok(())
        })
    }

    fn set_batch_size(&self, rows: Bound<PyAny>) -> PyResult<()> {
        let py = rows.py();
        let rows = extract_setting("batch_size", &rows)?;
        self.caller.call(py, &self.loader, |loader| loader.set_batch_size(rows))
    }

    fn rows(&self, py: Python) -> PyResult<u64> {
        self.caller.call(py, &self.loader, |loader| loader.rows())
    }

    fn batches(&self, py: Python) -> PyResult<u64> {
        self.caller.call(py, &self.loader, |loader| loader.batches())
    }

    fn state(&self, py: Python) -> PyResult<String> {
        self.caller.call(py, &self.loader, |loader| loader.state())
    }

    fn restore(&self, py: Python, state: &str) -> PyResult<()> {
        self.caller.call(py, &self.loader, |loader| loader.restore(state))
    }

    /// The loader's position, as the arguments of `move_to`.
    fn place(&self, py: Python) -> PyResult<(u64, u64, bool, bool)> {
        let EpochPosition { epoch, position, begun, old_order } =
            self.caller.call(py, &self.loader, |loader| Ok(binding::position(loader)))?;
        Ok((epoch, position, begun, old_order))
    }

    fn move_to(&self, py: Python, epoch: u64, position: u64, begun: bool, old_order: bool) -> PyResult<()> {
        self.caller.call(py, &self.loader, |loader| {
            binding::move_to(loader, EpochPosition { epoch, position, begun, old_order });
            Ok(())
        })
    }

    fn schema(&self, py: Python) -> PyResult<Vec<Column>> {
        let ids = |ids: colfeed::Vocabulary| {
            (
                ids.elements.start,
                ids.elements.end,
                ids.size,
                ids.values.to_vec(),
                ids.name,
                ids.reserved,
                ids.edges.map(|edges| edges.to_vec()),
            )
        };
        let column = |column: colfeed::Column| {
            let vocabularies = column.vocabularies.into_iter().map(ids).collect();
            (
                column.name,
                column.dtype.map(|dtype| dtype.to_string()),
                column.shape,
                column.sources,
                vocabularies,
                column.ragged,
            )
        };
        self.caller.call(py, &self.loader, |loader| Ok(loader.schema().into_iter().map(column).collect()))
    }

    /// The counts, the seconds and the summary, in the order of the package's `Stats`.
    fn stats(&self, py: Python) -> PyResult<([u64; 5], [f64; 8], String)> {
        let stats = self.caller.call(py, &self.loader, |loader| Ok(loader.stats()))?;
        let times = [
            stats.waited,
            stats.worked,
            stats.read,
            stats.parse,
            stats.gather,
            stats.transfer,
            stats.query,
            stats.serial,
        ];
        let counts = [stats.rows, stats.batches, stats.skipped_rows, stats.left_out_rows, stats.blank_images];
        Ok((counts, times.map(|time| time.as_secs_f64()), stats.to_string()))
    }
}

/// One pass over a loader.
#[pyclass(frozen, module = "colfeed._native")]
struct Epoch {
    /// `None` once the pass has been closed.
    epoch: ProcessLocal<Option<colfeed::Epoch<Batch>>>,
    caller: Caller,
    as_arrow: bool,
}

#[pymethods]
impl Epoch {
    /// Returns the next batch, or `None` at the end of the epoch.
    fn next_batch<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        // Warnings are passed on before the batch is taken. Afterwards, a warning that raises would lose a
        // batch that the loader counts as taken.
        self.caller.warn(py)?;
        let batch =
            self.caller.wait(py, &self.epoch, |epoch| epoch.as_mut().and_then(Iterator::next).transpose())?;
        batch.map(|batch| to_python(py, batch, self.as_arrow)).transpose()
    }

    fn hold_back(&self, py: Python) -> PyResult<usize> {
        self.caller.call(py, &self.epoch, |epoch| Ok(epoch.as_mut().map_or(1, binding::hold_back)))
    }

    fn confirm(&self, py: Python, seconds_waited: f64) -> PyResult<bool> {
        let waited = std::time::Duration::from_secs_f64(seconds_waited);
        self.caller.wait(py, &self.epoch, |epoch| {
            Ok(epoch.as_mut().is_some_and(|own| binding::confirm(own, waited)))
        })
    }

    /// Stops the epoch's work, and passes on the warnings about the rows so far.
    fn close(&self, py: Python) -> PyResult<()> {
        self.caller.call(py, &self.epoch, |epoch| {
            *epoch = None;
            Ok(())
        })
    }
}

/// Converts a batch to a pyarrow batch, or to a dict. That has `Elements` for a numeric column, or a tensor if
/// a device has made it. It has a pair of those for a ragged column, and a list for any other.
pub fn to_python(py: Python, Batch { arrow, columns }: Batch, as_arrow: bool) -> PyResult<Bound<PyAny>> {
    if as_arrow {
        return PyRecordBatch::new(arrow).into_pyarrow(py);
    }
    let by_name = PyDict::new(py);
    for ((field, array), column) in arrow.schema_ref().fields().iter().zip(arrow.columns()).zip(columns) {
        let column = match column {
            ColumnData::Dense(numbers) => numbers.to_python(py)?,
            ColumnData::Ragged { values, offsets } => {
                (values.to_python(py)?, offsets.to_python(py)?).into_bound_py_any(py)?
            }
            ColumnData::Other => to_list(py, field, array)?,
        };
        by_name.set_item(field.name(), column)?;
    }
    Ok(by_name.into_any())
}

/// Converts a column that cannot be a tensor to a list of Python objects.
fn to_list<'py>(py: Python<'py>, field: &Field, array: &ArrayRef) -> PyResult<Bound<'py, PyAny>> {
    let refuse = |cause: &dyn std::fmt::Display| {
        let fix = "Use CAST, or format=\"arrow\"";
        raise(py, "DataError", format!("column {} cannot be a Python list: {cause}. {fix}", field.name()))
    };
    if !has_python_form(field.data_type()) {
        return Err(refuse(&format_args!("it is {}", field.data_type())));
    }
    Bound::new(py, PyArray::from_array_ref(array.clone()))?
        .call_method0("to_pylist")
        .map_err(|cause| refuse(&cause))
}

/// Whether pyo3-arrow can make Python objects of this type. It panics on some types, even nested in others.
fn has_python_form(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Interval(_) | RunEndEncoded(..) | Union(..) | ListView(_) | LargeListView(_) => false,
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
            has_python_form(item.data_type())
        }
        Struct(fields) => fields.iter().all(|field| has_python_form(field.data_type())),
        Dictionary(_, values) => has_python_form(values),
        _ => true,
    }
}
