//! Runs exports on a cluster, with Apache DataFusion Ballista.
//!
//! The *client* is the process that starts an export. It divides the export, which is the *job*, into
//! *tasks*. Ballista's *scheduler* hands those to *executors*, and each task's *reply* comes back to the
//! client.
//!
//! Our plans hold open tables and fitted state, and cannot be sent. So Ballista gets a table of tasks, one in
//! each partition, under one operator of ours. An executor plans the SQL again, runs it on its task's share
//! of the input, and stages the files. The client then commits them.

#[cfg(feature = "cluster")]
mod client;
#[cfg(feature = "cluster")]
mod operator;
#[cfg(feature = "cluster")]
mod services;
#[cfg(feature = "cluster")]
mod tasks;

#[cfg(feature = "cluster")]
use client::export;
#[cfg(feature = "cluster")]
pub use services::{Executor, Scheduler};

use crate::export::Export;

impl Export {
    /// Has the executors of the scheduler at `url` do the work. It needs the `cluster` feature.
    pub fn cluster(self, url: &str) -> Self {
        let url = url.to_owned();
        self.written_elsewhere(move |query, settings, output| export(query, settings, &url, output))
    }
}

#[cfg(not(feature = "cluster"))]
fn export(
    _: &crate::Query,
    _: &crate::export::ExportSettings,
    _: &str,
    _: &mut crate::export::PendingExport,
) -> crate::Result<()> {
    Err(crate::Error::setting("this build of colfeed has no cluster. Build it with --features cluster"))
}

/// Turns `HOST:PORT`, with any scheme or none, into an `http://` URL, since Ballista's client takes only a
/// URL.
#[cfg(feature = "cluster")]
fn with_scheme(address: &str) -> String {
    format!("http://{}", address.split_once("://").map_or(address, |(_, rest)| rest).trim_end_matches('/'))
}
