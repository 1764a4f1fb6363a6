//! Small things that our operators do with Arrow batches.

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::PhysicalExpr;

use crate::error::Result;

/// A batch may have rows and no columns, as under `count(*)`.
pub(crate) fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}

pub(crate) fn evaluate(expr: &dyn PhysicalExpr, batch: &RecordBatch) -> Result<ArrayRef> {
    Ok(expr.evaluate(batch)?.into_array_of_size(batch.num_rows())?)
}

/// Cuts `batch` into pieces of at most `rows` rows, with no copy.
pub(crate) fn slices(batch: RecordBatch, rows: usize) -> impl Iterator<Item = RecordBatch> + Send + use<> {
    (0..batch.num_rows())
        .step_by(rows)
        .map(move |start| batch.slice(start, rows.min(batch.num_rows() - start)))
}

/// Finds which of some consecutive batches holds a row.
pub(crate) struct BatchStarts {
    /// The first row of each batch, followed by the total number of rows.
    starts: Vec<u64>,
    /// Entry `i` is the batch that holds row `i << lookup_shift`. The search for a row's batch starts there
    /// and walks forward, seldom by more than one batch.
    lookup: Vec<u32>,
    lookup_shift: u32,
}

impl BatchStarts {
    pub fn new(rows_by_batch: impl Iterator<Item = u64>) -> Self {
        let mut starts = vec![0];
        let mut rows = 0;
        for batch_rows in rows_by_batch {
            rows += batch_rows;
            starts.push(rows);
        }
        // This gives about 8 to 16 lookup entries for each batch.
        let lookup_shift = (rows / (8 * starts.len() as u64)).max(1).ilog2();
        let batch_of = |row: u64| starts.partition_point(|start| *start <= row) as u32 - 1;
        let lookup = (0..=rows >> lookup_shift).map(|entry| batch_of(entry << lookup_shift)).collect();
        Self { starts, lookup, lookup_shift }
    }

    pub fn batches(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn rows(&self) -> u64 {
        self.starts[self.batches()]
    }

    pub fn first_row(&self, batch: usize) -> u64 {
        self.starts[batch]
    }

    /// The batch that holds `row`, and the row's position in it.
    #[inline]
    pub fn locate(&self, row: u64) -> (usize, usize) {
        let mut batch = self.lookup[(row >> self.lookup_shift) as usize] as usize;
        while self.starts[batch + 1] <= row {
            batch += 1;
        }
        (batch, (row - self.starts[batch]) as usize)
    }
}
