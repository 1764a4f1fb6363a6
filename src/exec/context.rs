//! What one run of a query shares among its scans and functions.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use colfeed_tensor::OutputPool;
use datafusion::common::config::ConfigOptions;
use rayon::ThreadPool;

use super::random::EpochKey;
use super::{Metrics, ScanAssignment, WarningCounts};
use crate::error::{Error, Result};

/// The rows that a caller has given to a transform.
pub(crate) struct GivenRows {
    pub count: usize,
    /// An entry for each column of the table that they stand for. Those that the plan reads have values.
    pub columns: Vec<Option<ArrayRef>>,
}

/// The threads, buffers and counters of one run. A clone shares them with the original.
#[derive(Clone)]
pub(crate) struct RunContext {
    pub workers: Arc<ThreadPool>,
    /// Supplies the buffers that output tensors are written to.
    pub pool: OutputPool,
    /// Where they can, scans end their chunks (the pieces of input that they read as one batch) at multiples
    /// of this many rows.
    pub row_multiple: usize,
    /// No scan gives more rows than this at once. Tests lower it, and so does [`Self::for_rows_of`].
    pub max_batch_rows: usize,
    /// Whether a row takes far more memory than its text, so that a job must not read several files.
    pub has_bulky_rows: bool,
    /// Whether to give the rows in the order of release 0.1.0, in which older loader states count. A join
    /// then streams its right side, all SQL runs on the query thread, and no batch has rows of two files.
    pub old_order: bool,
    /// Whether the order of the result can depend on where the scans' batches end, as ties in a sort do.
    /// Saved states count in that order, so the batches must then stay as earlier releases cut them.
    pub order_rests_on_batches: bool,
    /// Whether every sort keeps tied rows in the order of its input. See `Plan::has_stable_sorts`.
    pub has_stable_sorts: bool,
    /// The bytes that sorts, joins and aggregates may use.
    pub memory_limit: Option<usize>,
    /// Decides the values of the functions that are drawn anew each epoch.
    pub epoch_key: EpochKey,
    /// The part of the input to read. As a rule it is empty, which means all input.
    pub assignment: Arc<ScanAssignment>,
    /// In a run of a transform, what the scans of its stand-in table read.
    pub given_rows: Option<Arc<GivenRows>>,
    /// Whether `workers` must be left alone, because the run may be in a forked child that does not have them.
    pub stays_on_caller: bool,
    /// The warnings that the run has met so far.
    pub report: Arc<WarningCounts>,
    pub metrics: Arc<Metrics>,
}

impl RunContext {
    pub fn new(workers: &Arc<ThreadPool>) -> Self {
        Self {
            workers: workers.clone(),
            pool: OutputPool::default(),
            row_multiple: 1,
            max_batch_rows: usize::MAX,
            has_bulky_rows: false,
            old_order: false,
            order_rests_on_batches: false,
            has_stable_sorts: false,
            memory_limit: None,
            epoch_key: EpochKey::default(),
            assignment: Arc::default(),
            given_rows: None,
            stays_on_caller: false,
            report: Arc::default(),
            metrics: Arc::default(),
        }
    }

    /// The context for a scan of sparse text, whose rows have `values` values each however short their lines
    /// are.
    pub fn for_rows_of(&self, values: usize) -> Self {
        const MAX_VALUES_PER_BATCH: usize = 2 << 20;
        let mut rows = MAX_VALUES_PER_BATCH.div_ceil(values);
        if rows > self.row_multiple {
            rows -= rows % self.row_multiple;
        }
        Self { max_batch_rows: self.max_batch_rows.min(rows), has_bulky_rows: values > 100, ..self.clone() }
    }

    /// Finds the context that the run has stored in DataFusion's options. It is kept there because the
    /// options are the one thing that DataFusion hands to both scans and functions.
    pub fn of(options: &ConfigOptions) -> Result<&Self> {
        (options.extensions.get()).ok_or_else(|| Error::sql("this expression cannot be evaluated here"))
    }
}

impl fmt::Debug for RunContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RunContext")
    }
}

/// Lets a value of `$type` travel with a run in DataFusion's options, under a `$prefix` of its own. It has no
/// settings.
macro_rules! run_extension {
    ($type:ty, $prefix:literal) => {
        impl datafusion::common::config::ConfigExtension for $type {
            const PREFIX: &'static str = $prefix;
        }

        impl datafusion::common::config::ExtensionOptions for $type {
            fn as_any(&self) -> &dyn std::any::Any {
                self
            }

            fn as_any_mut(&mut self) -> &mut dyn std::any::Any {
                self
            }

            fn cloned(&self) -> Box<dyn datafusion::common::config::ExtensionOptions> {
                Box::new(self.clone())
            }

            fn set(&mut self, key: &str, _: &str) -> datafusion::error::Result<()> {
                datafusion::common::not_impl_err!("there is no setting {key}")
            }

            fn entries(&self) -> Vec<datafusion::common::config::ConfigEntry> {
                Vec::new()
            }
        }
    };
}

pub(crate) use run_extension;

run_extension!(RunContext, "colfeed");
