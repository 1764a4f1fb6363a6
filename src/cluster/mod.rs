//! Exports on Apache DataFusion Ballista. The services are public for the `colfeed` command alone.
//!
//! Our plans hold open tables and fitted state, and cannot be sent. So Ballista gets a table of
//! tasks, one in each partition, under one operator of ours. An executor plans the SQL again, runs
//! it on its task's share of the input, and writes the files.

mod client;
mod exec;
mod services;
mod tasks;

pub(crate) use client::export;
pub use services::{Executor, Scheduler};

/// Ballista's client takes only a URL.
fn with_scheme(address: &str) -> String {
    format!("http://{}", address.split_once("://").map_or(address, |(_, rest)| rest).trim_end_matches('/'))
}
