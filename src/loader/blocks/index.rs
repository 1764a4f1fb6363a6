//! Cuts a query's input into blocks, and counts the rows of each.
//!
//! The footers of Parquet files tell both, unless the query leaves rows out. Otherwise it takes a pass over
//! the input, whose result is kept as a small entry in the disk cache. One rank builds that while the others
//! wait.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::datatypes::UInt64Type;
use colfeed_common::counted;
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use crate::error::{Error, Result};
use crate::exec::{RunContext, Segment};
use crate::loader::cache::{CacheContents, DiskCache, FORMAT_VERSION};
use crate::query::{BlockScan, Query, restarting};
use crate::source::{RowGroup, text_blocks};

/// More lanes mix better. With the fewest, ten sorted classes are still all in each batch in about equal
/// shares.
const USUAL_LANES: std::ops::RangeInclusive<u64> = 32..=256;
/// There are more lanes than the fewest as far as each still gets a window of this many rows. A Parquet lane
/// is in the middle of a page of each column, and a resumed epoch has to read that page again.
const PARQUET_WINDOW_ROWS: u64 = 8192;
const TEXT_WINDOW_ROWS: u64 = 512;
/// A smaller block would cost more to open than to read.
const MIN_BLOCK_ROWS: u64 = 64;
/// The row groups that are open at once may take this much memory, or twice as much as the buffer. If they
/// would take more there are fewer lanes, down to `MIN_LANES`.
const READING_BYTES: u64 = 2 << 30;
const MIN_LANES: u64 = 4;

pub(super) struct Block {
    pub segment: Segment,
    /// Consecutive blocks with the same number here are one unit.
    pub unit: u64,
    /// How many rows the query gives for it.
    pub rows: u64,
}

pub(in crate::loader) struct BlockIndex {
    /// The name of the scan that is read in blocks.
    pub(super) scan: String,
    /// A power of two.
    pub(super) lanes: u64,
    /// The most rows in a window, unless a single block gives more.
    pub(super) window_rows: u64,
    /// In the order of the input. None is without rows.
    pub(super) blocks: Vec<Block>,
    /// Whether any rows of a block can be read without the others, because they are the rows of its segment.
    pub(super) can_cut_blocks: bool,
    pub rows: u64,
}

fn lanes_for(buffer_rows: u64, window_rows: u64) -> u64 {
    1 << (buffer_rows / window_rows).clamp(*USUAL_LANES.start(), *USUAL_LANES.end()).ilog2()
}

/// The most lanes whose row groups fit in memory together.
fn affordable_lanes(groups: &[RowGroup], buffer_rows: u64) -> u64 {
    let total =
        |of_group: fn(&RowGroup) -> u64| groups.iter().map(|group| u128::from(of_group(group))).sum::<u128>();
    let rows = total(|group| group.rows.end - group.rows.start).max(1);
    let buffer_bytes = total(|group| group.uncompressed_bytes).saturating_mul(buffer_rows.into()) / rows;
    let allowed = buffer_bytes.saturating_mul(2).max(READING_BYTES.into());
    // Lanes that are in the same row group share what they hold of it.
    match total(|group| group.reading_bytes) {
        all if all <= allowed => u64::MAX,
        all => 1 << ((allowed * groups.len() as u128 / all) as u64).max(MIN_LANES).ilog2(),
    }
}

/// Cuts each row group into equal blocks of at most `block_rows`.
fn cut_row_groups(groups: &[RowGroup], block_rows: u64) -> Vec<Block> {
    let mut blocks = Vec::new();
    for (unit, group) in (0..).zip(groups) {
        let rows = group.rows.end - group.rows.start;
        let parts = rows.div_ceil(block_rows);
        let start_of =
            |part: u64| group.rows.start + (u128::from(rows) * u128::from(part) / u128::from(parts)) as u64;
        blocks.extend((0..parts).map(|part| {
            let own = start_of(part)..start_of(part + 1);
            Block { rows: own.end - own.start, segment: Segment::of_rows(group.file, own), unit }
        }));
    }
    blocks
}

impl BlockIndex {
    /// How many rows the windows of all the lanes hold together.
    pub fn buffer_rows(&self) -> usize {
        (self.window_rows * self.lanes).min(self.rows) as usize
    }

    /// `cache` is where to remember a pass over the input.
    pub fn new(
        query: &Query,
        BlockScan { scan, keeps_every_row }: &BlockScan,
        split: Option<&str>,
        buffer_rows: usize,
        cache: Option<&DiskCache>,
    ) -> Result<Self> {
        let (table, buffer_rows) = (&scan.table, buffer_rows as u64);
        let run = RunContext::new(query.thread_pool());
        let groups = table.row_groups(&Vec::from_iter(0..table.origin().count()), &scan.columns(), &run)?;
        let usual = lanes_for(
            buffer_rows,
            if table.has_row_groups() { PARQUET_WINDOW_ROWS } else { TEXT_WINDOW_ROWS },
        );
        let lanes = usual.min(affordable_lanes(&groups, buffer_rows));
        if lanes < *USUAL_LANES.start() {
            query.warn(&format!(
                "the block shuffle reads only {} at a time, because they take much memory. If the table is sorted, \
                 batches will be poorly mixed. Use a larger buffer, fewer columns, or smaller row groups",
                counted(lanes, "row group")
            ));
        }
        let window_rows = (buffer_rows / lanes).clamp(MIN_BLOCK_ROWS, u32::MAX.into());
        let can_cut_blocks =
            table.has_row_groups() && *keeps_every_row && groups.iter().all(|group| !group.has_deleted_rows);
        let count = || -> Result<Vec<Block>> {
            let mut blocks = cut_row_groups(&groups, window_rows);
            if !table.has_row_groups() {
                let segments = (0..).zip(text_blocks(table, window_rows as usize, &run)?);
                blocks.extend(segments.map(|(unit, segment)| Block { segment, unit, rows: 0 }));
            }
            let segments: Vec<Segment> = blocks.iter().map(|block| block.segment.clone()).collect();
            let counts = query.count_in_blocks(split, &scan.name, &segments)?;
            blocks.iter_mut().zip(counts).for_each(|(block, rows)| block.rows = rows);
            blocks.retain(|block| block.rows > 0);
            Ok(blocks)
        };
        let blocks = match can_cut_blocks {
            true => cut_row_groups(&groups, window_rows),
            false => remembered(query, json!([split, window_rows]), cache, count)?,
        };
        let rows = blocks.iter().map(|block| block.rows).sum();
        Ok(Self { scan: scan.name.clone(), lanes, window_rows, blocks, can_cut_blocks, rows })
    }
}

/// The blocks from the cache, into which `count` first puts them if they are not there. `settings` has all
/// that they depend on beside the query.
fn remembered(
    query: &Query,
    settings: serde_json::Value,
    cache: Option<&DiskCache>,
    count: impl Fn() -> Result<Vec<Block>>,
) -> Result<Vec<Block>> {
    // This shuffle is for machines that have no room for a cache, so it must work with none.
    let cache = cache.cloned().or_else(|| DiskCache::from_env().ok()).filter(DiskCache::is_writable);
    let (Some(cache), Some(query_key)) = (cache, query.cache_key()?) else {
        return count();
    };
    restarting(|| {
        // A late cell can widen a column's type, and that can change what a filter keeps. A process that
        // finds the entry does not see that cell, so the counts must be for the types in the key.
        let types = query.guessed_types();
        let key = json!(["blocks", FORMAT_VERSION, env!("CARGO_PKG_VERSION"), settings, query_key, types]);
        let file = cache.entry(Some(xxh3_128(key.to_string().as_bytes())), |writer| {
            let blocks = count()?;
            if query.guessed_types() != types {
                return Err(
                    Error::data("a column's type was widened while the rows were counted").restartable()
                );
            }
            let sink = writer.start()?;
            let contents =
                CacheContents::new(format!("-- block index\n{}", query.text()), Vec::new(), 0, None);
            sink.finish(vec![sink.write(&to_batch(&blocks)?)?], contents)
        })?;
        file.check()?;
        Ok(from_batch(&file.batch(0)?))
    })
}

fn to_batch(blocks: &[Block]) -> Result<RecordBatch> {
    let column = |of_block: fn(&Block) -> u64| {
        Arc::new(UInt64Array::from_iter_values(blocks.iter().map(of_block))) as ArrayRef
    };
    Ok(RecordBatch::try_from_iter([
        ("file", column(|block| block.segment.file as u64)),
        ("start", column(|block| block.segment.range.start)),
        ("end", column(|block| block.segment.range.end)),
        ("first_line", column(|block| block.segment.first_line)),
        ("unit", column(|block| block.unit)),
        ("rows", column(|block| block.rows)),
    ])?)
}

fn from_batch(batch: &RecordBatch) -> Vec<Block> {
    let block = |at: usize| {
        let [file, start, end, first_line, unit, rows] =
            std::array::from_fn(|column| batch.column(column).as_primitive::<UInt64Type>().value(at));
        Block { segment: Segment { file: file as usize, range: start..end, first_line }, unit, rows }
    };
    (0..batch.num_rows()).map(block).collect()
}
