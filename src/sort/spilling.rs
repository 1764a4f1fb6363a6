//! Runs DataFusion's sort, which spills under a memory limit, on a stream of batches.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::StreamExt;
use parking_lot::Mutex;

use crate::exec::batch_of;

/// A stream of `schema` that has, for each batch of `input`, the columns that `columns` makes of it.
pub(crate) fn mapped(
    input: SendableRecordBatchStream,
    schema: SchemaRef,
    mut columns: impl FnMut(&RecordBatch) -> Result<Vec<ArrayRef>> + Send + 'static,
) -> SendableRecordBatchStream {
    let of_batches = schema.clone();
    let map = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        Ok(batch_of(&of_batches, columns(&batch)?, batch.num_rows())?)
    };
    Box::pin(RecordBatchStreamAdapter::new(schema, input.map(map)))
}

/// Adds a last column that counts the rows. With that as its last key, any sort is stable.
pub(crate) fn numbered(input: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let number = Arc::new(Field::new("#row", DataType::UInt64, false));
    let schema = Schema::new([&input.schema().fields()[..], &[number]].concat());
    let mut rows = 0;
    mapped(input, Arc::new(schema), move |batch| {
        let first = rows;
        rows += batch.num_rows() as u64;
        Ok([batch.columns(), &[Arc::new(UInt64Array::from_iter_values(first..rows))]].concat())
    })
}

/// The key that is the column `at` of `schema`.
pub(crate) fn by_column(schema: &Schema, at: usize, descending: bool) -> PhysicalSortExpr {
    let options = SortOptions { descending, nulls_first: true };
    PhysicalSortExpr::new(Arc::new(Column::new(schema.field(at).name(), at)), options)
}

/// There must be at least one key. With `fetch`, it gives only that many rows.
pub(crate) fn sorted_with_spills(
    input: SendableRecordBatchStream,
    keys: impl IntoIterator<Item = PhysicalSortExpr>,
    fetch: Option<usize>,
    context: &Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let schema = input.schema();
    let source = Arc::new(ReadOnce(schema.clone(), Mutex::new(Some(input))));
    let source = StreamingTableExec::try_new(schema, vec![source], None, [], false, None)?;
    SortExec::new(LexOrdering::new(keys).expect("there is a key"), Arc::new(source))
        .with_fetch(fetch)
        .execute(0, context.clone())
}

/// Presents a running stream as the source of a plan.
struct ReadOnce(SchemaRef, Mutex<Option<SendableRecordBatchStream>>);

impl fmt::Debug for ReadOnce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ReadOnce")
    }
}

impl PartitionStream for ReadOnce {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.1.lock().take().expect("a sort reads its input once")
    }
}
