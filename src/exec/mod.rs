//! What one execution of a query shares among its scans and functions.

mod ordered;
mod progress;
mod report;
mod share;
mod task;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::not_impl_err;
use rayon::ThreadPool;

pub(crate) use ordered::{Job, Jobs, in_order};
pub(crate) use progress::progress_bar;
#[cfg(feature = "cluster")]
pub(crate) use report::Tally;
pub(crate) use report::{Report, Topic, Warner};
pub(crate) use share::{Segment, Share};
pub(crate) use task::Task;

use crate::error::{Error, Result};
use crate::memory::Pool;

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
pub(crate) struct Meters {
    pub read: Stopwatch,
    pub parse: Stopwatch,
    pub gather: Stopwatch,
    pub transfer: Stopwatch,
    pub skipped_rows: AtomicU64,
}

impl Meters {
    /// Each pass over the input counts its skipped rows from zero.
    pub fn restart(&self) {
        self.skipped_rows.store(0, Ordering::Relaxed);
    }
}

#[derive(Clone)]
pub(crate) struct Run {
    pub workers: Arc<ThreadPool>,
    pub pool: Pool,
    /// Scans end their chunks at multiples of this many rows, where they can.
    pub row_multiple: usize,
    /// No scan gives more rows than this at once. Only tests lower it.
    pub max_batch_rows: usize,
    pub share: Arc<Share>,
    pub report: Arc<Report>,
    pub meters: Arc<Meters>,
}

impl Run {
    pub fn new(workers: &Arc<ThreadPool>) -> Self {
        Self {
            workers: workers.clone(),
            pool: Pool::default(),
            row_multiple: 1,
            max_batch_rows: usize::MAX,
            share: Arc::default(),
            report: Arc::default(),
            meters: Arc::default(),
        }
    }

    /// The options are the one thing that DataFusion hands to both scans and functions.
    pub fn of(options: &ConfigOptions) -> Result<&Self> {
        (options.extensions.get()).ok_or_else(|| Error::sql("this expression cannot be evaluated here"))
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Run")
    }
}

impl ConfigExtension for Run {
    const PREFIX: &'static str = "colfeed";
}

impl ExtensionOptions for Run {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, _: &str) -> datafusion::error::Result<()> {
        not_impl_err!("there is no setting {key}")
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}
