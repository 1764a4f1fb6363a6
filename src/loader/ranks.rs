//! How an epoch's positions are shared among ranks, the processes of a distributed job.
//!
//! A *step* is the run of consecutive positions from which every rank takes one batch. `epoch/mod.rs` has an
//! example.

use std::ops::Range;

/// Which share of each epoch this loader takes, and what happens to a last step that is short.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ranks {
    pub rank: usize,
    pub world_size: usize,
    /// Whether to leave out a last step with fewer rows than ranks, so that all ranks get equally many
    /// batches.
    pub even: bool,
    /// Whether to leave out a last step that is not full.
    pub drop_last: bool,
    /// This process's number among the `DataLoader` workers of its rank, which take the rank's steps in turn.
    pub worker: usize,
    /// How many such workers there are. It is 1 without a `DataLoader`.
    pub workers: usize,
}

impl Ranks {
    /// How many positions one step takes over all ranks, unless the epoch ends first.
    pub fn full_step(self, batch_size: usize) -> u64 {
        (batch_size as u64).saturating_mul(self.world_size as u64)
    }

    /// The position that lies `steps` whole steps after `position`.
    pub fn skip(self, position: u64, steps: usize, batch_size: usize) -> u64 {
        position.saturating_add(self.full_step(batch_size).saturating_mul(steps as u64))
    }

    /// The positions of `step` that make this rank's batch, or `None` if every rank leaves the step out.
    /// Without `even`, the range can be empty.
    pub fn share(self, step: Range<u64>, batch_size: usize) -> Option<Range<u64>> {
        let rows = step.end - step.start;
        let world_size = self.world_size as u64;
        let is_short = rows < self.full_step(batch_size);
        if (self.drop_last && is_short) || (self.even && rows < world_size) {
            return None;
        }
        // The first `extra_rows` ranks get one row more than the others.
        let rows_per_rank = rows / world_size;
        let extra_rows = rows % world_size;
        let start_of = |rank: u64| step.start + rank * rows_per_rank + rank.min(extra_rows);
        let rank = self.rank as u64;
        Some(start_of(rank)..start_of(rank + 1))
    }

    /// How many batches this rank gets, over all its workers, in an epoch of `rows` rows.
    pub fn batches(self, rows: u64, batch_size: usize) -> u64 {
        let step = self.full_step(batch_size);
        let has_last_batch = self.share(0..rows % step, batch_size).is_some_and(|share| !share.is_empty());
        rows / step + u64::from(has_last_batch)
    }
}
