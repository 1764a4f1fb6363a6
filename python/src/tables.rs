//! Takes a user's in-memory table, such as a pandas or Polars frame, through the Arrow stream protocol.

use std::path::PathBuf;

use colfeed::arrow::array::RecordBatch;
use colfeed::arrow::datatypes::SchemaRef;
use colfeed::arrow::error::ArrowError;
use colfeed::arrow::ipc::reader::StreamReader;
use colfeed::arrow::ipc::writer::StreamWriter;
use colfeed::binding::TableData;
use pyo3::prelude::*;
use pyo3_arrow::PyRecordBatchReader;

use crate::waiting::exception;

/// The batches of a user's table. An Arrow stream can be read only once and a query may run many times, so
/// the batches are kept. They share the memory of the user's table.
#[pyclass(frozen, module = "colfeed._native")]
pub struct Table {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl Table {
    fn read(
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch, ArrowError>>,
    ) -> Result<Self, ArrowError> {
        // pandas adds an unnamed index as a column, and `tensor(*)` would take it for a feature.
        let is_data = |index: &usize| !schema.field(*index).name().starts_with("__index_level_");
        let data_columns: Vec<usize> = (0..schema.fields().len()).filter(is_data).collect();
        let batches = batches.map(|batch| batch?.project(&data_columns)).collect::<Result<_, _>>()?;
        Ok(Self { schema: schema.project(&data_columns)?.into(), batches })
    }
}

#[pymethods]
impl Table {
    /// Reads an object that exports an Arrow stream, or the bytes that `__getnewargs__` gave.
    #[new]
    fn new(py: Python, source: Bound<PyAny>) -> PyResult<Self> {
        let table = match source.extract::<&[u8]>() {
            Ok(pickled) => StreamReader::try_new(pickled, None).and_then(|ipc| Self::read(ipc.schema(), ipc)),
            Err(_) => {
                let reader = source.extract::<PyRecordBatchReader>()?.into_reader()?;
                py.detach(|| Self::read(reader.schema(), reader))
            }
        };
        table.map_err(|error| exception(py, &error.into()))
    }

    /// Pickles the table as an Arrow IPC stream.
    fn __getnewargs__(&self, py: Python) -> PyResult<(Vec<u8>,)> {
        let write = || {
            let mut writer = StreamWriter::try_new(Vec::new(), &self.schema)?;
            self.batches.iter().try_for_each(|batch| writer.write(batch))?;
            writer.into_inner()
        };
        py.detach(write).map(|bytes| (bytes,)).map_err(|error| exception(py, &error.into()))
    }
}

/// What a table's name is bound to.
#[derive(FromPyObject)]
pub enum TableArgument<'py> {
    Memory(Bound<'py, Table>),
    Path(PathBuf),
}

impl TableArgument<'_> {
    pub fn data(self) -> TableData {
        match self {
            Self::Path(path) => TableData::Path(path),
            Self::Memory(table) => {
                TableData::Batches(table.get().schema.clone(), table.get().batches.clone())
            }
        }
    }
}
