//! Runs the row-by-row part of a plan on the workers, each on its own morsel of the input.
//!
//! A *pipeline* is a scan and the operators above it that need no more than one batch at a time: filters,
//! projections and the probes of hash joins. These are its *stages*. The worker that has parsed a morsel
//! takes it through all the stages while it is in that core's cache, and the query thread only puts the
//! results in order. Whatever stands above a pipeline, such as a sort, is left to DataFusion on the query
//! thread.
//!
//! | File | What it does |
//! |---|---|
//! | `operator.rs` | finds the pipelines in a physical plan, and stands for each as an operator |
//! | `stages.rs` | what a worker does with a morsel |
//! | `output.rs` | what the query thread does with the results |
//! | `prepared.rs` | runs a transform's pipeline on the caller's thread |
//! | `join_sides.rs` | decides which side of each join is streamed |
//! | `join_table.rs`, `join_keys.rs` | the side of a hash join that is kept in memory |
//! | `probe.rs` | joins one batch with it |
//! | `as_of/` | `ASOF JOIN` |

mod as_of;
mod join_keys;
mod join_sides;
mod join_table;
mod operator;
mod output;
mod prepared;
mod probe;
mod stages;
mod streamed_scan;

pub(crate) use as_of::{AsOfJoinExec, AsOfMatch, Compared};
pub(crate) use join_sides::StreamLargerSide;
pub(crate) use operator::{RunOnWorkers, runs_on_workers};
pub(crate) use prepared::PreparedPipeline;
pub(crate) use streamed_scan::streamed_scan;
