//! What an epoch records once its consumer has had a batch: the loader's position, the stats and the warnings.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Epoch;
use crate::exec::{WarningCount, WarningKind};

/// What happens to the loader once the consumer has had something from the epoch.
pub(super) enum Step {
    Batch { rows: usize, next_position: u64, warnings: Vec<(WarningKind, WarningCount)> },
    End { left_out_rows: u64 },
}

impl<B: 'static> Epoch<B> {
    /// Moves the loader by `step`, and counts it in the stats. The consumer has been waiting since `asked`.
    pub(super) fn take(&mut self, step: Step, asked: Instant) {
        let (report, mut progress) = (&self.run.report, self.shared.progress.lock());
        let rows = match step {
            Step::Batch { rows, next_position, warnings } => {
                progress.current.position = next_position;
                if !warnings.is_empty() {
                    report.absorb(warnings, |earlier, later| earlier + later);
                    progress.stats.blank_images = report.blank_images();
                }
                Some(rows)
            }
            Step::End { left_out_rows } => {
                progress.finish_epoch(left_out_rows);
                None
            }
        };
        self.clock.record(asked, rows, &self.shared.metrics, &mut progress.stats);
        drop(progress);
        if rows.is_none() {
            self.shared.query.repeat_warnings(&report.warnings(true));
        }
    }

    /// From now on, `next` leaves the loader where it is, until [`Self::confirm`] is called for each of its results.
    /// So a caller can work on batches ahead of its own consumer, and a state still names that consumer's next row.
    /// Returns the number of the query's workers.
    pub(crate) fn hold_back(&mut self) -> usize {
        self.unconfirmed = Some(VecDeque::new());
        self.shared.query.thread_pool().current_num_threads()
    }

    /// Takes the oldest step that was held back, for which the consumer has `waited`. Returns whether it was that
    /// of a batch. It is false at the end of the epoch, and if the loader has been moved since the pass began.
    pub(crate) fn confirm(&mut self, waited: Duration) -> bool {
        let is_current = self.shared.progress.lock().generation == self.generation;
        let Some(step) = self.unconfirmed.as_mut().and_then(VecDeque::pop_front).filter(|_| is_current)
        else {
            return false;
        };
        let is_batch = matches!(step, Step::Batch { .. });
        self.take(step, Instant::now() - waited);
        is_batch
    }
}

/// A pass that is given up still warns of what its batches had.
impl<B> Drop for Epoch<B> {
    fn drop(&mut self) {
        self.shared.query.repeat_warnings(&self.run.report.warnings(false));
    }
}
