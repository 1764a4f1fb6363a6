//! All of a query's rows, parsed once, in memory or in a cache file.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use colfeed_tensor::OutputPool;

use super::cache::CacheFile;
use super::chunks::{RowChunk, gather_where};
use crate::error::Result;
use crate::exec::{BatchStarts, Metrics};
use crate::late::LateColumns;

/// The longest that a gather from memory takes for each row, and for each 4 KiB that it copies. A slower one
/// is taken to be waiting for the disk.
const SLOWEST_FROM_MEMORY: Duration = Duration::from_micros(8);

/// A query's whole result, from which any rows can be gathered. It is stored as *blocks*, each of which is
/// one Arrow batch of consecutive rows.
pub(crate) struct CachedTable {
    starts: BatchStarts,
    /// The blocks. Those of a file are checked and decoded when they are first used.
    blocks: Vec<OnceLock<Result<RowChunk>>>,
    file: Option<CacheFile>,
    /// Whether the last gather was so slow that the file seems not to be in the page cache.
    paging: AtomicBool,
    /// Turns its rows into batches.
    pub(super) late: Arc<LateColumns>,
}

impl CachedTable {
    pub(super) fn in_memory(batches: Vec<RecordBatch>, late: Arc<LateColumns>) -> Self {
        let table =
            Self::new(BatchStarts::new(batches.iter().map(|batch| batch.num_rows() as u64)), None, late);
        for (index, batch) in batches.into_iter().enumerate() {
            table.blocks[index].get_or_init(|| Ok(RowChunk::new(table.starts.first_row(index), batch)));
        }
        table
    }

    pub(super) fn on_disk(file: CacheFile, late: Arc<LateColumns>) -> Self {
        Self::new(BatchStarts::new(file.contents.rows_by_block()), Some(file), late)
    }

    fn new(starts: BatchStarts, file: Option<CacheFile>, late: Arc<LateColumns>) -> Self {
        let blocks = (0..starts.batches()).map(|_| OnceLock::new()).collect();
        Self { starts, blocks, file, paging: AtomicBool::new(false), late }
    }

    pub fn rows(&self) -> u64 {
        self.starts.rows()
    }

    fn buffer(&self, index: usize) -> Result<&RowChunk> {
        let load = || {
            Ok(RowChunk::new(
                self.starts.first_row(index),
                self.file.as_ref().expect("blocks in memory are set").batch(index)?,
            ))
        };
        self.blocks[index].get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Fails if the table is in a file that another program has changed.
    pub(super) fn check_file(&self) -> Result<()> {
        match &self.file {
            Some(file) => file.check(),
            None => Ok(()),
        }
    }

    /// Every block in order. They share the table's memory, so they must not be changed.
    pub fn batches(&self) -> impl Iterator<Item = Result<&RecordBatch>> {
        (0..self.blocks.len()).map(|index| {
            self.check_file()?;
            Ok(&self.buffer(index)?.batch)
        })
    }

    /// Copies `rows`, of which there must be at least one, into a new batch of stored rows.
    pub fn gather(&self, rows: &[u64], pool: &OutputPool, metrics: &Arc<Metrics>) -> Result<RecordBatch> {
        self.gather_where(rows, |_| true, pool, metrics)
    }

    /// Like [`Self::gather`], with an empty column in place of each that is not `wanted`.
    pub(super) fn gather_where(
        &self,
        rows: &[u64],
        wanted: impl Fn(usize) -> bool,
        pool: &OutputPool,
        metrics: &Arc<Metrics>,
    ) -> Result<RecordBatch> {
        let locate = |row: &u64| {
            let (index, row) = self.starts.locate(*row);
            Ok((self.buffer(index)?, row))
        };
        let picks: Vec<_> = metrics.read.time(|| {
            self.check_file()?;
            rows.iter().map(locate).collect::<Result<_>>()
        })?;
        let Some(file) = &self.file else {
            return metrics.gather.time(|| gather_where(&picks, wanted, pool));
        };
        let start = Instant::now();
        let paging = self.paging.load(Ordering::Relaxed);
        // Time spent waiting for the disk counts as reading.
        let stopwatch = if paging { &metrics.read } else { &metrics.gather };
        let batch = stopwatch.time(|| {
            // Asking for every row first lets the disk fetch them all at once.
            if paging {
                for bytes in picks.iter().flat_map(|(chunk, row)| chunk.numbers_in_row(*row)) {
                    file.will_need(bytes);
                }
            }
            gather_where(&picks, wanted, pool)
        })?;
        let rows_and_pages = rows.len() + batch.get_array_memory_size() / 4096;
        let was_slow = start.elapsed() > SLOWEST_FROM_MEMORY.mul_f64(rows_and_pages as f64);
        self.paging.store(was_slow, Ordering::Relaxed);
        Ok(batch)
    }
}
