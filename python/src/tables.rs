//! A user's table in memory.

use colfeed::arrow::array::RecordBatch;
use colfeed::arrow::datatypes::SchemaRef;
use colfeed::arrow::error::ArrowError;
use colfeed::arrow::ipc::reader::StreamReader;
use colfeed::arrow::ipc::writer::StreamWriter;
use pyo3::prelude::*;
use pyo3_arrow::PyRecordBatchReader;

use crate::waiting::exception;

/// A stream can be read only once, so its batches are kept. They share its memory.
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
        let is_own = |at: &usize| !schema.field(*at).name().starts_with("__index_level_");
        let own: Vec<usize> = (0..schema.fields().len()).filter(is_own).collect();
        let batches = batches.map(|batch| batch?.project(&own)).collect::<Result<_, _>>()?;
        Ok(Self { schema: schema.project(&own)?.into(), batches })
    }
}

#[pymethods]
impl Table {
    /// From an Arrow stream, or from what `__getnewargs__` gave.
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

    fn __getnewargs__(&self, py: Python) -> PyResult<(Vec<u8>,)> {
        let write = || {
            let mut writer = StreamWriter::try_new(Vec::new(), &self.schema)?;
            self.batches.iter().try_for_each(|batch| writer.write(batch))?;
            writer.into_inner()
        };
        py.detach(write).map(|bytes| (bytes,)).map_err(|error| exception(py, &error.into()))
    }
}
