//! The counts and times of an epoch, which show whether the training loop is waiting for data, and why.

use std::fmt;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use colfeed_common::counted;

use crate::exec::Metrics;

const STAGES: usize = 5;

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
    /// Images in those batches that `on_bad_image => 'blank'` has replaced. Only the warning counts any that were
    /// decoded below a join or the like.
    pub blank_images: u64,
    /// Time that the consumer spent waiting for a batch.
    pub waited: Duration,
    /// Time that the consumer spent between batches.
    pub worked: Duration,
    /// Time spent reading files or the cache, decompressing, and finding rows, added up over threads.
    pub read: Duration,
    /// Time spent parsing and decoding images, added up over threads.
    pub parse: Duration,
    /// Time spent in the SQL after the scan, added up over threads.
    pub query: Duration,
    /// Time spent copying rows into batches, added up over threads.
    pub gather: Duration,
    /// Time spent making tensors and starting their transfer, added up over threads.
    pub transfer: Duration,
    /// The CPU time of the work that only one thread could do. More threads cannot make an epoch quicker than
    /// its largest part. It leaves out planning and fitting, which come before the epoch.
    pub serial: Duration,
    /// The index in `stages` of the one that holds the epoch back most.
    slowest: usize,
}

impl Stats {
    /// The share of the epoch, from 0 to 1, in which the consumer waited for data.
    pub fn wait_share(&self) -> f64 {
        self.waited.as_secs_f64() / (self.waited + self.worked).as_secs_f64().max(f64::MIN_POSITIVE)
    }

    /// The stage that holds the epoch back most: `read`, `parse`, `query`, `gather` or `transfer`. Time that
    /// only one thread could spend counts in full, and the rest is divided by the number of threads.
    pub fn slowest_stage(&self) -> &'static str {
        self.stages()[self.slowest].0
    }

    fn stages(&self) -> [(&'static str, Duration); STAGES] {
        [
            ("read", self.read),
            ("parse", self.parse),
            ("query", self.query),
            ("gather", self.gather),
            ("transfer", self.transfer),
        ]
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages = self.stages().map(|(stage, time)| format!("{stage} {:.3} s", time.as_secs_f64()));
        write!(
            f,
            "waited {:.3} s for data ({:.1}%), worked {:.3} s; slowest stage: {} ({}); serial {:.3} s",
            self.waited.as_secs_f64(),
            100.0 * self.wait_share(),
            self.worked.as_secs_f64(),
            self.slowest_stage(),
            stages.join(", "),
            self.serial.as_secs_f64()
        )?;
        for (rows, what) in [(self.skipped_rows, "skipped"), (self.left_out_rows, "left out")] {
            if rows > 0 {
                write!(f, "; {what} {}", counted(rows, "row"))?;
            }
        }
        if self.blank_images > 0 {
            write!(f, "; {}", counted(self.blank_images, "blank image"))?;
        }
        Ok(())
    }
}

/// Keeps an epoch's stats up to date.
pub(super) struct Clock {
    /// When the consumer last got control.
    returned: Instant,
    /// The times when the epoch began. [`Metrics`] adds up over all of a loader's epochs.
    before: StageTimes,
    threads: u32,
}

/// The times of the stages, in the order of `Stats::stages`.
struct StageTimes {
    total: [Duration; STAGES],
    serial: [Duration; STAGES],
}

impl StageTimes {
    fn of(metrics: &Metrics) -> Self {
        let Metrics {
            read, parse, query, gather, transfer, serial_read, serial_query, serial_gather, ..
        } = metrics;
        let none = Duration::ZERO;
        Self {
            total: [read, parse, query, gather, transfer].map(|stage| stage.total()),
            serial: [serial_read.total(), none, serial_query.total(), serial_gather.total(), none],
        }
    }
}

impl Clock {
    pub fn start(metrics: &Metrics, threads: usize) -> Self {
        Self { returned: Instant::now(), before: StageTimes::of(metrics), threads: threads as u32 }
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
        let now = StageTimes::of(metrics);
        let total: [Duration; STAGES] =
            std::array::from_fn(|stage| now.total[stage] - self.before.total[stage]);
        let serial: [Duration; STAGES] =
            std::array::from_fn(|stage| now.serial[stage] - self.before.serial[stage]);
        [stats.read, stats.parse, stats.query, stats.gather, stats.transfer] = total;
        stats.serial = serial.iter().sum();
        let delay =
            |stage: &usize| serial[*stage] + total[*stage].saturating_sub(serial[*stage]) / self.threads;
        stats.slowest = (0..STAGES).max_by_key(delay).unwrap_or(0);
    }
}
