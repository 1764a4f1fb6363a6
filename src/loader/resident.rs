//! Decides what a device holds for the `resident` transfer, and which of its rows make up a batch.
//!
//! The device holds *sources*: each numeric column that is stored, and the base rows of windows, once. It
//! makes a batch by selecting rows of them. Any other column, such as text, a ragged one or `one_hot`, is
//! made in main memory.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, SchemaRef};
use colfeed_tensor::{Dtype, TensorType};

use super::chunks::with_columns;
use super::numbers::{HostColumn, HostTensor};
use super::table::CachedTable;
use crate::error::Result;
use crate::exec::RunContext;
use crate::late::Unfold;

/// How one column of a batch is made.
enum Making {
    /// From the batch's own rows of this source.
    Rows(usize),
    /// From the rows of each window. The source has a row of padding for this column after the base rows.
    Windows {
        source: usize,
        padding_row: u64,
    },
    OnHost,
}

pub(crate) struct ResidentTable {
    table: Arc<CachedTable>,
    schema: SchemaRef,
    /// The consecutive parts of each source.
    sources: Vec<Vec<ArrayRef>>,
    columns: Vec<Making>,
    /// The stored columns that are gathered in main memory.
    host_inputs: HashSet<usize>,
}

impl ResidentTable {
    /// Returns `None` if the table has no rows.
    pub fn new(table: &Arc<CachedTable>) -> Result<Option<Self>> {
        let blocks: Vec<&RecordBatch> = table.batches().collect::<Result<_>>()?;
        let Some(stored) = blocks.first().map(|block| block.schema_ref()) else {
            return Ok(None);
        };
        let (late, schema) = (&table.late, table.late.schema(stored));
        let (mut sources, mut columns, mut host_inputs) =
            (Vec::<Vec<ArrayRef>>::new(), Vec::new(), HashSet::new());
        // For each source of base rows, the first window that uses it.
        let mut bases: Vec<(&Unfold, usize)> = Vec::new();
        for (at, field) in stored.fields().iter().take(schema.fields().len()).enumerate() {
            if TensorType::of_any_rank(field.data_type()).is_some() || *field.data_type() == DataType::Boolean
            {
                columns.push(Making::Rows(sources.len()));
                sources.push(blocks.iter().map(|block| block.column(at).clone()).collect());
                continue;
            }
            host_inputs.extend(late.inputs_of(at));
            let has_no_nulls = |(window, input): &(&Unfold, usize)| {
                !window.base.read().has_nulls()
                    && blocks.iter().all(|block| block.column(*input).null_count() == 0)
            };
            let window = late.plain_window(at).filter(has_no_nulls);
            let Some((window, column)) = window.and_then(|(window, _)| Some((window, window.column()?)))
            else {
                columns.push(Making::OnHost);
                continue;
            };
            let is_same = |(other, _): &&(&Unfold, usize)| {
                Arc::ptr_eq(&other.base, &window.base) && other.column() == Some(column)
            };
            let source = bases.iter().find(is_same).map_or(sources.len(), |(_, source)| *source);
            if source == sources.len() {
                bases.push((window, source));
                sources
                    .push(window.base.read().batches().map(|batch| batch.column(column).clone()).collect());
            }
            let padding_row = sources[source].iter().map(|part| part.len() as u64).sum();
            sources[source].push(window.padding_row());
            columns.push(Making::Windows { source, padding_row });
        }
        Ok(Some(Self { table: table.clone(), schema, sources, columns, host_inputs }))
    }

    /// For each column, the source that it is selected from, if any.
    pub fn sources_by_column(&self) -> impl Iterator<Item = Option<usize>> {
        self.columns.iter().map(|making| match making {
            Making::Rows(source) | Making::Windows { source, .. } => Some(*source),
            Making::OnHost => None,
        })
    }

    /// The consecutive parts of a source. They share the table's memory, so they must not be changed.
    pub fn parts(&self, source: usize) -> Result<&[ArrayRef]> {
        self.table.check_file().map(|()| &self.sources[source][..])
    }

    /// The batch of `rows`, with an empty column in place of each that the device is to select. The
    /// [`HostColumn`] of such a column has the numbers of its rows.
    pub fn batch(&self, rows: &[u64], run: &RunContext) -> Result<(RecordBatch, Vec<HostColumn>)> {
        let is_wanted = |at: usize| self.host_inputs.contains(&at);
        let stored = match self.host_inputs.is_empty() {
            true => RecordBatch::new_empty(self.schema.clone()),
            false => self.table.gather_where(rows, is_wanted, &run.pool, &run.metrics)?,
        };
        let column = |(at, making): (usize, &Making)| -> Result<(ArrayRef, HostColumn)> {
            let mut sizes = vec![rows.len() as i64];
            let bytes = match *making {
                Making::Rows(_) => run.pool.filled(rows.iter().copied())?,
                Making::Windows { padding_row, .. } => {
                    let (window, input) = self.table.late.plain_window(at).expect("it was one before");
                    sizes.push(window.window().span.rows as i64);
                    window.row_numbers(stored.column(input), padding_row, &run.pool)?
                }
                Making::OnHost => {
                    let array = self.table.late.column(at, &stored, run)?;
                    return HostColumn::of(&array, &run.pool).map(|column| (array, column));
                }
            };
            let row_numbers = HostTensor { bytes, dtype: Dtype::Int64, sizes };
            Ok((new_null_array(&DataType::Null, rows.len()), HostColumn::Dense(row_numbers)))
        };
        let (arrays, columns) =
            run.metrics.gather.time(|| self.columns.iter().enumerate().map(column).collect::<Result<_>>())?;
        Ok((with_columns(self.schema.clone(), arrays)?, columns))
    }
}
