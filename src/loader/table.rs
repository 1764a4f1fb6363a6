//! All of a query's rows, parsed once, in memory or in a cache file.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use colfeed_tensor::OutputPool;

use super::cache::CacheFile;
use super::chunks::{RowChunk, gather};
use crate::error::Result;
use crate::exec::Metrics;

/// The longest that a gather from memory takes for each row, and for each 4 KiB that it copies. A slower one
/// is taken to be waiting for the disk.
const SLOWEST_FROM_MEMORY: Duration = Duration::from_micros(8);

/// A query's whole result, from which any rows can be gathered. It is stored as *blocks*, each of which is
/// one Arrow batch of consecutive rows.
pub(crate) struct CachedTable {
    /// The first row of each block, followed by the total number of rows.
    starts: Vec<u64>,
    /// Entry `i` is the block that holds row `i << lookup_shift`. The search for a row's block starts there
    /// and walks forward, seldom by more than one block.
    block_lookup: Vec<u32>,
    lookup_shift: u32,
    /// The blocks. Those of a file are checked and decoded when they are first used.
    blocks: Vec<OnceLock<Result<RowChunk>>>,
    file: Option<CacheFile>,
    /// Whether the last gather was so slow that the file seems not to be in the page cache.
    paging: AtomicBool,
}

impl CachedTable {
    pub(super) fn in_memory(batches: Vec<RecordBatch>) -> Self {
        let table = Self::new(batches.iter().map(|batch| batch.num_rows() as u64), None);
        for (index, batch) in batches.into_iter().enumerate() {
            table.blocks[index].get_or_init(|| Ok(RowChunk::new(table.starts[index], batch)));
        }
        table
    }

    pub(super) fn on_disk(file: CacheFile) -> Self {
        let rows: Vec<u64> = file.contents.rows_by_block().collect();
        Self::new(rows.into_iter(), Some(file))
    }

    fn new(rows_by_block: impl Iterator<Item = u64>, file: Option<CacheFile>) -> Self {
        let mut starts = vec![0];
        let mut rows = 0;
        for block_rows in rows_by_block {
            rows += block_rows;
            starts.push(rows);
        }
        let block_count = starts.len() - 1;
        // This gives about 8 to 16 lookup entries for each block.
        let lookup_shift = (rows / (8 * block_count as u64 + 1)).max(1).ilog2();
        let block_of = |row: u64| starts.partition_point(|start| *start <= row) as u32 - 1;
        let block_lookup = (0..=rows >> lookup_shift).map(|entry| block_of(entry << lookup_shift)).collect();
        let blocks = (0..block_count).map(|_| OnceLock::new()).collect();
        Self { starts, block_lookup, lookup_shift, blocks, file, paging: AtomicBool::new(false) }
    }

    pub fn rows(&self) -> u64 {
        self.starts[self.blocks.len()]
    }

    fn buffer(&self, index: usize) -> Result<&RowChunk> {
        let load = || {
            Ok(RowChunk::new(
                self.starts[index],
                self.file.as_ref().expect("blocks in memory are set").batch(index)?,
            ))
        };
        self.blocks[index].get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Fails if the table is in a file that another program has changed.
    fn check_file(&self) -> Result<()> {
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

    /// Copies `rows`, of which there must be at least one, into a new batch.
    pub fn gather(&self, rows: &[u64], pool: &OutputPool, metrics: &Arc<Metrics>) -> Result<RecordBatch> {
        let locate = |row: &u64| {
            let mut index = self.block_lookup[(row >> self.lookup_shift) as usize] as usize;
            while self.starts[index + 1] <= *row {
                index += 1;
            }
            Ok((self.buffer(index)?, (row - self.starts[index]) as usize))
        };
        let picks: Vec<_> = metrics.read.time(|| {
            self.check_file()?;
            rows.iter().map(locate).collect::<Result<_>>()
        })?;
        let Some(file) = &self.file else {
            return metrics.gather.time(|| gather(&picks, pool));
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
            gather(&picks, pool)
        })?;
        let rows_and_pages = rows.len() + batch.get_array_memory_size() / 4096;
        let was_slow = start.elapsed() > SLOWEST_FROM_MEMORY.mul_f64(rows_and_pages as f64);
        self.paging.store(was_slow, Ordering::Relaxed);
        Ok(batch)
    }
}
