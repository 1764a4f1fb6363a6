//! Threads, and what the work on them shares: the order of results, cancellation, metrics and warnings.
//!
//! Every thread of colfeed's own is started here. docs/architecture.md draws which of them owns what.

pub(crate) mod cancel;
mod context;
mod engine;
mod metrics;
mod ordered;
mod progress;
mod report;
mod runtime;
mod share;
mod task;

pub(crate) use context::RunContext;
pub(crate) use engine::Engine;
pub(crate) use metrics::Metrics;
pub(crate) use ordered::{Job, Jobs, in_order};
pub(crate) use progress::progress_bar;
#[cfg(feature = "cluster")]
pub(crate) use report::WarningCount;
pub(crate) use report::{WarningCounts, WarningKind, WarningSink};
pub(crate) use runtime::IoRuntime;
pub(crate) use share::{ScanAssignment, Segment};
pub(crate) use task::BackgroundTask;
