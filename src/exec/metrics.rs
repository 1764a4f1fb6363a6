//! Counters that show where the time of a run goes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Adds up the nanoseconds that a stage takes, over all threads.
#[derive(Default)]
pub(crate) struct Stopwatch(AtomicU64);

impl Stopwatch {
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        self.0.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
        result
    }

    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed))
    }
}

/// The time spent in each stage between a file and a batch, and the number of rows that were skipped.
#[derive(Default)]
pub(crate) struct Metrics {
    /// Reading input, which for a scan is the making of its jobs.
    pub read: Stopwatch,
    /// Running a scan's jobs, which turn input into Arrow arrays.
    pub parse: Stopwatch,
    /// Copying rows into batches, or into the cache.
    pub gather: Stopwatch,
    /// Sending batches to their device.
    pub transfer: Stopwatch,
    /// The bad rows that scans have skipped.
    pub skipped_rows: AtomicU64,
}

impl Metrics {
    /// Resets the count of skipped rows, for a new pass over the input. The times go on adding up.
    pub fn restart(&self) {
        self.skipped_rows.store(0, Ordering::Relaxed);
    }
}
