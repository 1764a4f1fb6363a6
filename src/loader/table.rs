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

/// A gather that takes longer than this for each row, and each 4 KB, is waiting for the disk.
const SLOWEST_FROM_MEMORY: Duration = Duration::from_micros(8);

pub(crate) struct CachedTable {
    /// The first row of each block, and then the number of rows.
    starts: Vec<u64>,
    /// For every `1 << shift` rows, the block that holds the first of them.
    guide: Vec<u32>,
    shift: u32,
    blocks: Vec<OnceLock<Result<RowChunk>>>,
    file: Option<CacheFile>,
    paging: AtomicBool,
}

impl CachedTable {
    pub(super) fn in_memory(batches: Vec<RecordBatch>) -> Self {
        let table = Self::new(batches.iter().map(|batch| batch.num_rows() as u64), None);
        for (at, batch) in batches.into_iter().enumerate() {
            table.blocks[at].get_or_init(|| Ok(RowChunk::new(table.starts[at], batch)));
        }
        table
    }

    pub(super) fn on_disk(file: CacheFile) -> Self {
        let rows: Vec<u64> = file.contents.rows_by_block().collect();
        Self::new(rows.into_iter(), Some(file))
    }

    fn new(rows_by_block: impl Iterator<Item = u64>, file: Option<CacheFile>) -> Self {
        let mut starts = vec![0];
        rows_by_block.for_each(|rows| starts.push(starts[starts.len() - 1] + rows));
        let (blocks, rows) = (starts.len() - 1, starts[starts.len() - 1]);
        let shift = (rows / (8 * blocks as u64 + 1)).max(1).ilog2();
        let guide = (0..=rows >> shift)
            .map(|part| starts.partition_point(|start| *start <= part << shift) as u32 - 1);
        let (guide, blocks) = (guide.collect(), (0..blocks).map(|_| OnceLock::new()).collect());
        Self { starts, guide, shift, blocks, file, paging: AtomicBool::new(false) }
    }

    pub fn rows(&self) -> u64 {
        self.starts[self.blocks.len()]
    }

    fn block(&self, at: usize) -> Result<&RowChunk> {
        let load = || {
            Ok(RowChunk::new(
                self.starts[at],
                self.file.as_ref().expect("blocks in memory are set").batch(at)?,
            ))
        };
        self.blocks[at].get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Every block in order. They share the table's memory, so they must not be changed.
    pub fn batches(&self) -> impl Iterator<Item = Result<&RecordBatch>> {
        (0..self.blocks.len()).map(|at| {
            self.file.iter().try_for_each(CacheFile::check)?;
            Ok(&self.block(at)?.batch)
        })
    }

    /// Copies `rows` into a new batch.
    pub fn gather(&self, rows: &[u64], pool: &OutputPool, metrics: &Arc<Metrics>) -> Result<RecordBatch> {
        let locate = |row: &u64| {
            let mut at = self.guide[(row >> self.shift) as usize] as usize;
            while self.starts[at + 1] <= *row {
                at += 1;
            }
            Ok((self.block(at)?, (row - self.starts[at]) as usize))
        };
        let places: Vec<_> = metrics.read.time(|| {
            self.file.iter().try_for_each(CacheFile::check)?;
            rows.iter().map(locate).collect::<Result<_>>()
        })?;
        let Some(file) = &self.file else {
            return metrics.gather.time(|| gather(&places, pool));
        };
        let (start, paging) = (Instant::now(), self.paging.load(Ordering::Relaxed));
        let batch = if paging { &metrics.read } else { &metrics.gather }.time(|| {
            // Asking for every row first lets the disk fetch them all at once.
            if paging {
                places
                    .iter()
                    .flat_map(|(chunk, row)| chunk.numbers_in_row(*row))
                    .for_each(|bytes| file.will_need(bytes));
            }
            gather(&places, pool)
        })?;
        let pieces = rows.len() + batch.get_array_memory_size() / 4096;
        self.paging.store(start.elapsed() > SLOWEST_FROM_MEMORY.mul_f64(pieces as f64), Ordering::Relaxed);
        Ok(batch)
    }
}
