//! The counts and times of an epoch, which show whether the training loop is waiting for data, and why.

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use colfeed_common::counted;

use crate::exec::Metrics;

/// Counts and times of one epoch. Its `Display` form is a one-line summary.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Rows that the consumer has taken.
    pub rows: u64,
    /// Batches that the consumer has taken.
    pub batches: u64,
    /// Rows that `on_bad_row => 'skip'` has dropped.
    pub skipped_rows: u64,
    /// Rows at the end of the epoch that no rank got, through `drop_last` or to keep ranks even.
    pub left_out_rows: u64,
    /// Time that the consumer spent waiting for a batch.
    pub waited: Duration,
    /// Time that the consumer spent between batches.
    pub worked: Duration,
    /// Time spent reading files or the cache, decompressing, and finding rows.
    pub read: Duration,
    /// Time spent parsing, added up over threads.
    pub parse: Duration,
    /// Time spent copying rows into batches, added up over threads.
    pub gather: Duration,
    /// Time spent making tensors and starting their transfer, added up over threads.
    pub transfer: Duration,
}

impl Stats {
    /// The share of the epoch, from 0 to 1, in which the consumer waited for data.
    pub fn wait_share(&self) -> f64 {
        self.waited.as_secs_f64() / (self.waited + self.worked).as_secs_f64().max(f64::MIN_POSITIVE)
    }

    /// The stage that took the most time: `read`, `parse`, `gather` or `transfer`.
    pub fn slowest_stage(&self) -> &'static str {
        self.stages().into_iter().max_by_key(|(_, time)| *time).map_or("read", |(stage, _)| stage)
    }

    fn stages(&self) -> [(&'static str, Duration); 4] {
        [("read", self.read), ("parse", self.parse), ("gather", self.gather), ("transfer", self.transfer)]
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages = self.stages().map(|(stage, time)| format!("{stage} {:.3} s", time.as_secs_f64()));
        write!(
            f,
            "waited {:.3} s for data ({:.1}%), worked {:.3} s; slowest stage: {} ({})",
            self.waited.as_secs_f64(),
            100.0 * self.wait_share(),
            self.worked.as_secs_f64(),
            self.slowest_stage(),
            stages.join(", ")
        )?;
        for (rows, what) in [(self.skipped_rows, "skipped"), (self.left_out_rows, "left out")] {
            if rows > 0 {
                write!(f, "; {what} {}", counted(rows, "row"))?;
            }
        }
        Ok(())
    }
}

/// Keeps an epoch's stats up to date.
pub(super) struct Clock {
    /// When the consumer last got control.
    returned: Instant,
    /// The time of each stage when the epoch began. [`Metrics`] adds up over all of a loader's epochs.
    before: [Duration; 4],
}

fn totals(metrics: &Metrics) -> [Duration; 4] {
    [&metrics.read, &metrics.parse, &metrics.gather, &metrics.transfer].map(|stage| stage.total())
}

impl Clock {
    pub fn start(metrics: &Metrics) -> Self {
        Self { returned: Instant::now(), before: totals(metrics) }
    }

    /// Records a call of `next` that began at `asked` and returns now. `rows` is the size of its batch, or
    /// `None` if it gives no batch.
    pub fn record(&mut self, asked: Instant, rows: Option<usize>, metrics: &Metrics, stats: &mut Stats) {
        stats.worked += asked - self.returned;
        self.returned = Instant::now();
        stats.waited += self.returned - asked;
        stats.rows += rows.unwrap_or(0) as u64;
        stats.batches += u64::from(rows.is_some());
        stats.skipped_rows = metrics.skipped_rows.load(Ordering::Relaxed);
        let now = totals(metrics);
        [stats.read, stats.parse, stats.gather, stats.transfer] =
            std::array::from_fn(|stage| now[stage] - self.before[stage]);
    }
}
