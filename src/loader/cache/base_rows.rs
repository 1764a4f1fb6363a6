//! Moves the base rows of windows into a cache file, and out of it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::concat_batches;
use arrow::datatypes::UInt64Type;
use colfeed_tensor::bytes_per_row;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::file::{BlockEntry, BlockSink, CacheFile};
use crate::error::Result;
use crate::exec::cancel;
use crate::late::BaseRows;

/// Smaller segments are joined, since each block has a header.
const MIN_BLOCK_BYTES: usize = 256 << 10;
/// How many blocks each worker handles between two checks for Ctrl-C.
const BLOCKS_PER_CHECK: usize = 16;

fn on_workers<T: Sync, U: Send>(
    workers: &ThreadPool,
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let mut results = Vec::new();
    for some in items.chunks(BLOCKS_PER_CHECK * workers.current_num_threads()) {
        cancel::check()?;
        results.extend(workers.install(|| some.par_iter().map(&work).collect::<Result<Vec<U>>>())?);
    }
    Ok(results)
}

/// Returns the blocks as [`super::CacheContents::bases`] lists them.
pub(in crate::loader) fn write_base_rows(
    base: &BaseRows,
    sink: &BlockSink,
    workers: &ThreadPool,
) -> Result<Vec<BlockEntry>> {
    let base = base.read();
    let starts: ArrayRef = Arc::new(UInt64Array::from_iter_values(base.partition_starts()));
    let starts = RecordBatch::try_from_iter([("first_row", starts)])?;
    let (mut groups, mut bytes) = (vec![vec![&starts]], MIN_BLOCK_BYTES);
    for segment in base.batches() {
        if bytes >= MIN_BLOCK_BYTES {
            groups.push(Vec::new());
            bytes = 0;
        }
        bytes += segment.num_rows() * bytes_per_row(segment.schema_ref().fields());
        groups.last_mut().expect("there is a group").push(segment);
    }
    on_workers(workers, &groups, |group| {
        sink.write(&concat_batches(group[0].schema_ref(), group.iter().copied())?)
    })
}

/// Fills `base`, which must be empty, with rows that stay in the mapped file.
pub(in crate::loader) fn read_base_rows(
    base: &BaseRows,
    file: &CacheFile,
    blocks: &[BlockEntry],
    workers: &ThreadPool,
) -> Result<()> {
    let mut batches = on_workers(workers, blocks, |block| file.block(block))?.into_iter();
    let starts = batches.next().ok_or_else(|| file.damaged())?;
    let mut base = base.write();
    base.start_partitions(starts.column(0).as_primitive::<UInt64Type>().values().iter().copied());
    batches.for_each(|batch| base.push(batch));
    Ok(())
}
