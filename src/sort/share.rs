//! Lets several of DataFusion's sorts run at once under a memory limit.
//!
//! In one pool, the first sort to merge its runs takes all the memory that is free, and the next then fails.
//! So each gets a pool of its own, and batches that are small beside that.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use colfeed_tensor::bytes_per_row;
use datafusion::error::Result;
use datafusion::execution::memory_pool::GreedyMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{TryStreamExt, stream};

use super::spilling::sorted_with_spills;

/// A merge holds a few batches of each run, and each counts several times over.
const BATCHES_PER_SHARE: usize = 64;

/// Sorts `input` in about `bytes` of memory, which the caller has reserved.
pub(crate) fn sorted_within(
    bytes: usize,
    input: SendableRecordBatchStream,
    keys: impl IntoIterator<Item = PhysicalSortExpr>,
    context: &TaskContext,
) -> Result<SendableRecordBatchStream> {
    let (schema, mut config) = (input.schema(), context.session_config().clone());
    let batch_rows = (bytes / BATCHES_PER_SHARE / bytes_per_row(schema.fields())).clamp(8, 8192);
    config.options_mut().execution.sort_spill_reservation_bytes = bytes / 8;
    let runtime = RuntimeEnvBuilder::from_runtime_env(&context.runtime_env());
    let runtime = runtime.with_memory_pool(Arc::new(GreedyMemoryPool::new(bytes))).build_arc()?;
    let own =
        TaskContext::default().with_session_config(config.with_batch_size(batch_rows)).with_runtime(runtime);
    // A slice would count for all the memory of its batch, so the pieces are copies.
    let pieces = input.map_ok(move |batch: RecordBatch| {
        let rows = batch.num_rows() as u32;
        let piece = move |first: u32| {
            Ok(take_record_batch(
                &batch,
                &UInt32Array::from_iter_values(first..rows.min(first + batch_rows as u32)),
            )?)
        };
        stream::iter((0..rows).step_by(batch_rows).map(piece))
    });
    sorted_with_spills(
        Box::pin(RecordBatchStreamAdapter::new(schema, pieces.try_flatten())),
        keys,
        None,
        &Arc::new(own),
    )
}
