//! Writes an export as one CSV file.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::csv::WriterBuilder;
use arrow::datatypes::SchemaRef;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use colfeed_tensor::{TensorType, element_of};

use super::layout::flattened;
use super::output::{PendingExport, Sink};
use crate::error::{Error, Result};
use crate::exec::{TaskQueue, batch_of};
use crate::query::Query;

/// The workers turn the batches into text, and the caller's thread writes that in order.
pub(super) struct CsvFile<'q> {
    query: &'q Query,
    flat: bool,
    sink: Sink,
    /// The file's columns. They are known once the first batch is, because a type may widen until then.
    schema: Option<SchemaRef>,
    texts: TaskQueue<'q, Vec<u8>>,
    rows: u64,
}

impl<'q> CsvFile<'q> {
    pub fn new(query: &'q Query, flat: bool, output: &PendingExport) -> Result<Self> {
        let sink = output.staging.create("", 0)?;
        Ok(Self { query, flat, sink, schema: None, texts: TaskQueue::new(query.thread_pool()), rows: 0 })
    }

    pub fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let (flat, is_first) = (self.flat, self.schema.is_none());
        let schema = match &self.schema {
            Some(schema) => schema.clone(),
            None if flat => Arc::new(flattened(self.query, batch.schema_ref())?),
            None => batch.schema(),
        };
        self.schema = Some(schema.clone());
        self.rows += batch.num_rows() as u64;
        let oldest = self
            .texts
            .push(move || as_csv(&if flat { flat_batch(&batch, &schema)? } else { batch }, is_first))?;
        oldest.map_or(Ok(()), |text| self.put(&text))
    }

    fn put(&mut self, text: &[u8]) -> Result<()> {
        self.sink.write_all(text).map_err(|cause| Error::io(&self.sink.shown, cause))
    }

    pub fn finish(mut self, output: &mut PendingExport) -> Result<()> {
        // A result with no rows still gets its header.
        if self.schema.is_none() {
            self.write(RecordBatch::new_empty(self.query.schema()))?;
        }
        while let Some(text) = self.texts.pop()? {
            self.put(&text)?;
        }
        output.written.push(self.sink.finish(self.rows)?);
        Ok(())
    }
}

/// `batch` with a column for each element of each tensor, as `schema` has them.
fn flat_batch(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let mut columns = Vec::with_capacity(schema.fields().len());
    for column in batch.columns() {
        match TensorType::of(column.data_type()) {
            Some(tensor) => {
                for element in 0..tensor.width() {
                    columns.push(element_of(column.as_fixed_size_list(), element)?);
                }
            }
            None => columns.push(column.clone()),
        }
    }
    batch_of(schema, columns, batch.num_rows())
}

pub(crate) fn as_csv(batch: &RecordBatch, with_header: bool) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    WriterBuilder::new()
        .with_header(with_header)
        .build(&mut bytes)
        .write(&lists_as_text(batch, usize::MAX)?)?;
    Ok(bytes)
}

/// Turns nested columns into text. A tensor of more than `max_elements` shows only its first four and its
/// length.
pub(crate) fn lists_as_text(batch: &RecordBatch, max_elements: usize) -> Result<RecordBatch> {
    let options = FormatOptions::new().with_null("NULL");
    let as_text = |column: &ArrayRef| -> Result<ArrayRef> {
        if !column.data_type().is_nested() {
            return Ok(column.clone());
        }
        let long =
            column.as_fixed_size_list_opt().filter(|tensor| tensor.value_length() as usize > max_elements);
        let values = ArrayFormatter::try_new(long.map_or(column, |tensor| tensor.values()), &options)?;
        let text = |row: usize| match long.map(|tensor| tensor.value_length() as usize) {
            Some(width) => {
                let first: Vec<String> =
                    (0..4).map(|at| values.value(row * width + at).to_string()).collect();
                format!("[{}, ... {width} values]", first.join(", "))
            }
            None => values.value(row).to_string(),
        };
        Ok(Arc::new(
            (0..column.len()).map(|row| column.is_valid(row).then(|| text(row))).collect::<StringArray>(),
        ))
    };
    let schema = batch.schema();
    let columns = schema
        .fields()
        .iter()
        .zip(batch.columns())
        .map(|(field, column)| Ok((field.name(), as_text(column)?, true)));
    Ok(RecordBatch::try_from_iter_with_nullable(columns.collect::<Result<Vec<_>>>()?)?)
}
