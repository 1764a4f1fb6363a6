//! Counters that show where the time of a run goes.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

// The time that this thread's calls of `Stopwatch::time` have counted so far.
thread_local!(static COUNTED: Cell<Duration> = const { Cell::new(Duration::ZERO) });

/// Adds up the nanoseconds that a stage takes, over all threads.
#[derive(Default)]
pub(crate) struct Stopwatch(AtomicU64);

impl Stopwatch {
    /// Counts the time of `work`, less what it counts on other stopwatches by this same method.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let (start, counted_before) = (Instant::now(), COUNTED.get());
        let result = work();
        let elapsed = start.elapsed();
        let counted_inside = COUNTED.replace(counted_before + elapsed) - counted_before;
        self.add(elapsed.saturating_sub(counted_inside));
        result
    }

    /// Counts only the time for which `work` runs on a core, and not that for which it waits.
    pub fn time_on_cpu<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = thread_cpu_time();
        let result = work();
        self.add(thread_cpu_time().saturating_sub(start));
        result
    }

    fn add(&self, time: Duration) {
        self.0.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed))
    }
}

/// Runs `wait`, whose time belongs to no stage.
pub(crate) fn untimed<T>(wait: impl FnOnce() -> T) -> T {
    Stopwatch::default().time(wait)
}

fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`, which is valid. If it fails, the time stays zero.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The time spent in each stage between a file and a batch, and the number of rows that were skipped.
#[derive(Default)]
pub(crate) struct Metrics {
    /// Reading input, decompressing it, and finding its rows.
    pub read: Stopwatch,
    /// Turning input into Arrow arrays.
    pub parse: Stopwatch,
    /// The SQL after the scan, on the workers and on the query thread.
    pub query: Stopwatch,
    /// Copying rows into batches, or into the cache.
    pub gather: Stopwatch,
    /// Sending batches to their device.
    pub transfer: Stopwatch,
    /// The CPU time of the reading that has to be done in order.
    pub serial_read: Stopwatch,
    /// The CPU time of the query thread.
    pub serial_query: Stopwatch,
    /// The CPU time in which the consumer's thread plans batches and hands them over.
    pub serial_gather: Stopwatch,
    /// The bad rows that scans have skipped.
    pub skipped_rows: AtomicU64,
}

impl Metrics {
    /// Resets the count of skipped rows, for a new pass over the input. The times go on adding up.
    pub fn restart(&self) {
        self.skipped_rows.store(0, Ordering::Relaxed);
    }
}
