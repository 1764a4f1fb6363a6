//! Where the time of a run goes.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// Adds up the time that a stage takes, over all threads.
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

/// Where the time goes, and how many rows were skipped.
#[derive(Default)]
pub(crate) struct Metrics {
    pub read: Stopwatch,
    pub parse: Stopwatch,
    pub gather: Stopwatch,
    pub transfer: Stopwatch,
    pub skipped_rows: AtomicU64,
}

impl Metrics {
    /// Each pass over the input counts its skipped rows from zero.
    pub fn restart(&self) {
        self.skipped_rows.store(0, Ordering::Relaxed);
    }
}
