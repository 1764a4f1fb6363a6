//! Threads, and what the work on them shares: the order of results, cancellation, metrics and warnings.
//!
//! A *run* is one execution of a query, and [`RunContext`] is the state that its parts share.
//!
//! # Which threads there are
//!
//! The threads and pools that colfeed builds itself are all built by code in this module:
//!
//! - Each [`Engine`] has a rayon pool of *workers* (`colfeed-N`), which read, parse, run the SQL
//!   that goes row by row, fit, gather and encode.
//! - An engine starts a *query thread* (`colfeed-query`) for each future that it is given, such as planning
//!   or a run.
//! - Each [`IoRuntime`] has tokio's threads (`colfeed-io`). An engine owns one such runtime. So does each
//!   connection to a bucket (`store`), and a cluster's scheduler or executor (`cluster::services`).
//! - [`cancel::abandonable`] starts one thread for each call.
//!
//! Those are not all the threads in the process. `cluster::operator` runs each task on tokio's blocking pool,
//! the spinner in `cluster::client` has indicatif start a thread, and libraries such as libtorch and Ballista
//! start their own. docs/architecture.md shows which thread owns what.

mod assignment;
mod batches;
pub(crate) mod cancel;
mod context;
mod detached;
mod engine;
mod metrics;
mod ordered;
mod progress;
pub(crate) mod random;
mod report;
mod runtime;
mod slabs;
mod task;

pub(crate) use assignment::{ScanAssignment, Segment};
pub(crate) use batches::{BatchStarts, batch_of, evaluate, slices};
pub(crate) use context::{GivenRows, RunContext, run_extension};
pub(crate) use engine::Engine;
pub(crate) use metrics::{Metrics, untimed};
pub(crate) use ordered::{Job, Jobs, Parts, in_order, map_jobs, opened_later};
pub use progress::Progress;
pub(crate) use progress::ProgressSink;
pub(crate) use report::{WarningCount, WarningCounts, WarningKind, WarningSink};
pub(crate) use runtime::IoRuntime;
pub(crate) use slabs::{batch_pool, file_backed_pool, huge_page_pool};
pub(crate) use task::{BackgroundTask, TaskQueue, jobs_in_flight, on_worker, with_helpers};
