//! Deals the blocks of one epoch to its lanes, and says which positions of a step a rank takes.

use std::ops::Range;

use super::index::{Block, BlockIndex};
use crate::loader::order::RowOrder;
use crate::loader::ranks::Ranks;

/// Which lane each position of an epoch belongs to.
///
/// The lanes take turns in the order of their numbers with the bits reversed: 0, 4, 2, 6, 1, 5, 3, 7 for eight. So
/// every other position is in the first half of the lanes, every fourth in the first quarter, and any stretch of
/// positions is spread almost evenly over any range of lanes. A position's *depth* is its number within its lane.
#[derive(Clone, Copy)]
pub(super) struct Turns {
    /// A power of two, and at least 2.
    pub lanes: u64,
}

impl Turns {
    /// Reversing twice changes nothing, so this also gives the first position of a lane.
    #[inline]
    pub fn lane_at(self, position: u64) -> usize {
        (position.reverse_bits() >> (u64::BITS - self.lanes.ilog2())) as usize
    }

    #[inline]
    pub fn depth_at(self, position: u64) -> u64 {
        position >> self.lanes.ilog2()
    }

    /// How many of the positions before `end` belong to `lane`.
    pub fn rows_before(self, lane: usize, end: u64) -> u64 {
        end.saturating_sub(self.lane_at(lane as u64) as u64).div_ceil(self.lanes)
    }

    /// The positions of `step` that make a rank's batch, in order. `share` is what [`Ranks::share`] gives, and only
    /// says how many they are, and how many the ranks before it get.
    pub fn positions_for(self, ranks: Ranks, step: &Range<u64>, share: &Range<u64>) -> Vec<u64> {
        if ranks.world_size.is_power_of_two() {
            return (step.start + ranks.rank as u64..step.end).step_by(ranks.world_size).collect();
        }
        let by_lane = (0..self.lanes as usize).flat_map(|lane| {
            let first = self.rows_before(lane, step.start) * self.lanes + self.lane_at(lane as u64) as u64;
            (first..step.end).step_by(self.lanes as usize)
        });
        let own = by_lane.skip((share.start - step.start) as usize).take((share.end - share.start) as usize);
        let mut positions: Vec<u64> = own.collect();
        positions.sort_unstable();
        positions
    }
}

/// Consecutive rows of a lane, which are permuted among themselves.
pub(super) struct Window<'i> {
    pub lane: usize,
    /// The depths of its rows in the lane.
    pub depths: Range<u64>,
    /// Its blocks, each with the rows of it that belong here. Only the first and the last block of a lane can have
    /// other rows, which are the neighbouring lane's.
    pub blocks: Vec<(&'i Block, Range<u64>)>,
}

/// The blocks in the order in which they are cut into lanes.
///
/// The units are grouped, in the order of the input, into *stretches* of about one lane's length. The stretches are
/// shuffled, and so are the units within each. So at any time the lanes are in different parts of the input, and the
/// classes of a sorted table are mixed more evenly than chance would mix them.
fn sequence(index: &BlockIndex, order: RowOrder) -> Vec<&Block> {
    let mut stretches: Vec<Vec<&[Block]>> = vec![Vec::new(); index.lanes as usize];
    let mut rows_before = 0;
    for unit in index.blocks.chunk_by(|one, other| one.unit == other.unit) {
        stretches[(u128::from(rows_before) * u128::from(index.lanes) / u128::from(index.rows)) as usize]
            .push(unit);
        rows_before += unit.iter().map(|block| block.rows).sum::<u64>();
    }
    let mut draws = order.draws(0);
    draws.shuffle(&mut stretches);
    let mut sequence = Vec::with_capacity(index.blocks.len());
    for mut units in stretches {
        draws.shuffle(&mut units);
        // A lane that has only a few units would reach each of their rows at the same few times in every epoch. So
        // those units start at a random block, and go on from their first after their last.
        let is_rotated = units.len() <= 4;
        for unit in units {
            let (before, after) = unit.split_at(if is_rotated { draws.below(unit.len()) } else { 0 });
            sequence.extend(after.iter().chain(before));
        }
    }
    sequence
}

/// The windows of all the lanes of an epoch, lane by lane.
pub(super) fn windows(index: &BlockIndex, order: RowOrder) -> Vec<Window<'_>> {
    let turns = Turns { lanes: index.lanes };
    let sequence = sequence(index, order);
    let (mut next_block, mut rows_taken) = (0, 0);
    let mut windows: Vec<Window> = Vec::new();
    for lane in 0..index.lanes as usize {
        let length = turns.rows_before(lane, index.rows);
        let mut depth = 0;
        while depth < length {
            let block = sequence[next_block];
            let rows = rows_taken..block.rows.min(rows_taken + length - depth);
            let end = depth + rows.end - rows.start;
            (next_block, rows_taken) =
                if rows.end == block.rows { (next_block + 1, 0) } else { (next_block, rows.end) };
            match windows.last_mut() {
                Some(last) if last.lane == lane && end - last.depths.start <= index.window_rows => {
                    last.depths.end = end;
                    last.blocks.push((block, rows));
                }
                _ => windows.push(Window { lane, depths: depth..end, blocks: vec![(block, rows)] }),
            }
            depth = end;
        }
    }
    windows
}
