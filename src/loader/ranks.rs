//! How each step's positions are shared among ranks.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranks {
    pub rank: usize,
    pub world_size: usize,
    pub even: bool,
    pub drop_last: bool,
    /// A rank's workers take its steps in turn.
    pub worker: usize,
    pub workers: usize,
}

impl Ranks {
    /// The positions that one step takes over all ranks, unless the epoch ends first.
    pub fn full_step(self, batch_size: usize) -> u64 {
        (batch_size as u64).saturating_mul(self.world_size as u64)
    }

    /// The position that lies `steps` whole steps after `position`.
    pub fn skip(self, position: u64, steps: usize, batch_size: usize) -> u64 {
        position.saturating_add(self.full_step(batch_size).saturating_mul(steps as u64))
    }

    /// This rank's part of a step. `None` if every rank leaves the step out.
    pub fn share(self, step: Range<u64>, batch_size: usize) -> Option<Range<u64>> {
        let (rows, ranks, rank) = (step.end - step.start, self.world_size as u64, self.rank as u64);
        if self.drop_last && rows < self.full_step(batch_size) || self.even && rows < ranks {
            return None;
        }
        let start = |rank: u64| step.start + rank * (rows / ranks) + rank.min(rows % ranks);
        Some(start(rank)..start(rank + 1))
    }

    /// This rank's batches in an epoch of `rows`.
    pub fn batches(self, rows: u64, batch_size: usize) -> u64 {
        let step = self.full_step(batch_size);
        rows / step + u64::from(self.share(0..rows % step, batch_size).is_some_and(|own| !own.is_empty()))
    }
}
