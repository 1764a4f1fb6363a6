//! Reads the windows that one rank needs, and gathers its batches from them.
//!
//! The query is run on the windows' blocks, in the order in which the windows begin. A *stream row* is a row's
//! number in the result of that run.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::RecordBatch;
use colfeed_tensor::OutputPool;

use super::index::BlockIndex;
use super::lanes::{Turns, windows};
use crate::error::{Error, Result};
use crate::exec::{ScanAssignment, Segment};
use crate::loader::chunks::{RowChunk, gather};
use crate::loader::order::RowOrder;
use crate::loader::ranks::Ranks;
use crate::loader::streamed::StreamedRows;
use crate::query::Batches;

/// A window that this rank reads.
struct StreamedWindow {
    lane: usize,
    depths: Range<u64>,
    /// The stream row of its first row.
    first_row: u64,
    /// The stream row after its last block.
    end_of_blocks: u64,
    /// It is made by the first batch that needs it, and dropped when the epoch has passed the window.
    permutation: Mutex<Option<Arc<[u32]>>>,
}

/// What the tasks that gather batches share.
struct Schedule {
    turns: Turns,
    order: RowOrder,
    ranks: Ranks,
    /// In the order of the stream, which is that of their first depths.
    windows: Vec<StreamedWindow>,
    /// For each lane, the positions of its windows in `windows`.
    by_lane: Vec<Vec<usize>>,
}

/// One rank's rows of an epoch of a block shuffle, from some position on.
pub(in crate::loader) struct BlockStream {
    schedule: Arc<Schedule>,
    rows: StreamedRows,
    /// The rows of the whole epoch, over all ranks.
    epoch_rows: u64,
    window_rows: u64,
    /// How many of the schedule's windows have been passed.
    passed: usize,
    /// The chunks that the last batch could pick from, and the stream rows that they were chosen for.
    chunks: (Range<u64>, Arc<[Arc<RowChunk>]>),
}

/// For each lane, the lowest depth that a rank takes in the steps from `position` on, if it takes any.
fn first_depths(
    turns: Turns,
    ranks: Ranks,
    batch_size: usize,
    position: u64,
    epoch_rows: u64,
) -> Vec<Option<u64>> {
    let step_rows = ranks.full_step(batch_size);
    let steps = epoch_rows.saturating_sub(position).div_ceil(step_rows);
    // Full steps start at the same turn again after this many, and then take the same lanes.
    let period = turns.lanes >> step_rows.trailing_zeros().min(turns.lanes.ilog2());
    let mut depths = vec![None; turns.lanes as usize];
    for step in (0..steps.min(period)).chain(steps.checked_sub(1)) {
        let start = position + step * step_rows;
        let step = start..epoch_rows.min(start.saturating_add(step_rows));
        let Some(share) = ranks.share(step.clone(), batch_size) else {
            continue;
        };
        for position in turns.positions_for(ranks, &step, &share) {
            depths[turns.lane_at(position)].get_or_insert(turns.depth_at(position));
        }
    }
    depths
}

impl BlockStream {
    /// `start_query` gets the segments to read.
    pub fn new(
        index: &BlockIndex,
        order: RowOrder,
        ranks: Ranks,
        batch_size: usize,
        position: u64,
        start_query: impl FnOnce(ScanAssignment) -> Batches,
    ) -> Self {
        let turns = Turns { lanes: index.lanes };
        let first_depths = first_depths(turns, ranks, batch_size, position, index.rows);
        let mut needed = windows(index, order);
        needed.retain(|window| first_depths[window.lane].is_some_and(|depth| depth < window.depths.end));
        needed.sort_by_key(|window| window.depths.start);

        let mut segments = Vec::new();
        let mut schedule = Schedule {
            turns,
            order,
            ranks,
            windows: Vec::new(),
            by_lane: vec![Vec::new(); index.lanes as usize],
        };
        let mut stream_rows = 0;
        for window in needed {
            let first_row = stream_rows + if index.can_cut_blocks { 0 } else { window.blocks[0].1.start };
            for (block, rows) in window.blocks {
                let Segment { file, range, .. } = &block.segment;
                let (segment, count) = match index.can_cut_blocks {
                    true => (
                        Segment::of_rows(*file, range.start + rows.start..range.start + rows.end),
                        rows.end - rows.start,
                    ),
                    false => (block.segment.clone(), block.rows),
                };
                segments.push(segment);
                stream_rows += count;
            }
            schedule.by_lane[window.lane].push(schedule.windows.len());
            let (lane, depths, permutation) = (window.lane, window.depths, Mutex::default());
            schedule.windows.push(StreamedWindow {
                lane,
                depths,
                first_row,
                end_of_blocks: stream_rows,
                permutation,
            });
        }
        Self {
            schedule: Arc::new(schedule),
            rows: StreamedRows::new(start_query(vec![(index.scan.clone(), segments)])),
            epoch_rows: index.rows,
            window_rows: index.window_rows,
            passed: 0,
            chunks: (0..0, Arc::default()),
        }
    }

    /// Whether the stream has all the windows that the rank needs from `position` on, if the batch size changes.
    pub fn can_serve(&self, batch_size: usize, position: u64) -> bool {
        let Schedule { turns, ranks, windows, by_lane, .. } = &*self.schedule;
        let needed = first_depths(*turns, *ranks, batch_size, position, self.epoch_rows);
        needed.into_iter().zip(by_lane).all(|(depth, own)| {
            depth.is_none_or(|depth| own.first().is_some_and(|first| windows[*first].depths.start <= depth))
        })
    }

    /// How many stream rows hold all the windows that begin before the position `end`.
    fn rows_needed(&self, end: u64) -> u64 {
        let Schedule { turns, windows, .. } = &*self.schedule;
        let begun = windows.partition_point(|window| window.depths.start < end.div_ceil(turns.lanes));
        begun.checked_sub(1).map_or(0, |last| windows[last].end_of_blocks)
    }

    /// Reads what the positions before `end` need, and returns the length of the epoch. Without `wait`, the result
    /// is `None` if the rows have not arrived.
    pub fn read_until(&mut self, end: u64, wait: bool) -> Result<Option<u64>> {
        let (needed, all) = (self.rows_needed(end), self.rows_needed(u64::MAX));
        // Asking for one more than all lets the run end, and shows that it has no rows to spare.
        let read = self.rows.read_until(needed + u64::from(needed == all), wait)?;
        if read.is_some_and(|read| read < needed || read > all) {
            return Err(Error::data(
                "the query has given other rows than were counted for the block shuffle. It must choose the same rows \
                 in each run, which a filter on now() does not",
            ));
        }
        Ok(read.map(|_| self.epoch_rows))
    }

    /// Takes in what has arrived of the windows after those at `position`, which lets the query go on to fill them.
    pub fn read_ahead(&mut self, position: u64) -> Result<()> {
        let one_buffer = self.window_rows * self.schedule.turns.lanes;
        self.rows.read_until(self.rows_needed(position.saturating_add(one_buffer)), false).map(drop)
    }

    /// Frees the windows that end before `position`, as far as they are at the front of the stream.
    pub fn release_before(&mut self, position: u64) {
        let Schedule { turns, windows, .. } = &*self.schedule;
        while let Some(window) =
            windows.get(self.passed).filter(|own| own.depths.end <= turns.depth_at(position))
        {
            *window.permutation.lock().unwrap_or_else(PoisonError::into_inner) = None;
            self.rows.release_before(window.end_of_blocks);
            self.passed += 1;
        }
    }

    /// A chunk with the columns of this rank's batch of `step`, and the work of gathering it. `share` is what
    /// [`Ranks::share`] gives.
    pub fn batch(
        &mut self,
        step: Range<u64>,
        share: Range<u64>,
    ) -> (&RowChunk, impl FnOnce(&OutputPool) -> Result<RecordBatch> + use<>) {
        let held = self.schedule.windows[self.passed].first_row..self.rows_needed(step.end);
        if self.chunks.0 != held {
            self.chunks = (held.clone(), self.rows.chunks_holding(held));
        }
        let (schedule, chunks) = (self.schedule.clone(), self.chunks.1.clone());
        let work = move |pool: &OutputPool| {
            gather(
                &schedule.picks(&schedule.turns.positions_for(schedule.ranks, &step, &share), &chunks),
                pool,
            )
        };
        (&self.chunks.1[0], work)
    }
}

/// The window that a lane is in while a batch is gathered.
struct OpenWindow<'c> {
    depths: Range<u64>,
    first_row: u64,
    permutation: Arc<[u32]>,
    /// The chunks that hold its rows.
    chunks: &'c [Arc<RowChunk>],
}

impl Schedule {
    fn open<'c>(&self, lane: usize, depth: u64, chunks: &'c [Arc<RowChunk>]) -> OpenWindow<'c> {
        let of_lane = &self.by_lane[lane];
        let window =
            &self.windows[of_lane[of_lane.partition_point(|at| self.windows[*at].depths.end <= depth)]];
        let (depths, first_row) = (window.depths.clone(), window.first_row);
        let rows = depths.end - depths.start;
        let permute = || {
            let mut permutation: Vec<u32> = (0..rows as u32).collect();
            // Each window has a number of its own. The draws for the blocks have the number 0.
            let number = 1 + depths.start * self.turns.lanes + window.lane as u64;
            self.order.draws(number).shuffle(&mut permutation);
            permutation.into()
        };
        let permutation = window
            .permutation
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get_or_insert_with(permute)
            .clone();
        let chunks = &chunks[chunks.partition_point(|chunk| chunk.rows.end <= first_row)..];
        let chunks = &chunks[..chunks.partition_point(|chunk| chunk.rows.start < first_row + rows)];
        OpenWindow { depths, first_row, permutation, chunks }
    }

    /// The chunk and the row in it that stand at each of `positions`, which must be in order.
    fn picks<'c>(&self, positions: &[u64], chunks: &'c [Arc<RowChunk>]) -> Vec<(&'c RowChunk, usize)> {
        let mut open: Vec<Option<OpenWindow>> = self.by_lane.iter().map(|_| None).collect();
        let pick = |position: &u64| {
            let (lane, depth) = (self.turns.lane_at(*position), self.turns.depth_at(*position));
            let window = match &mut open[lane] {
                Some(window) if depth < window.depths.end => window,
                other => other.insert(self.open(lane, depth, chunks)),
            };
            let row =
                window.first_row + u64::from(window.permutation[(depth - window.depths.start) as usize]);
            let chunk = match window.chunks {
                [only] => only,
                several => &several[several.partition_point(|chunk| chunk.rows.end <= row)],
            };
            (&**chunk, (row - chunk.rows.start) as usize)
        };
        positions.iter().map(pick).collect()
    }
}
