//! Shows how far a long job has come: as a bar if standard error is a terminal, or through a handler.

use std::cell::Cell;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// How far a fit, a cache build or an export has come. See [`Session::on_progress`](crate::Session::on_progress).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// `fitting`, `caching`, `exporting` or `summarizing`.
    pub activity: &'static str,
    /// The rows that are done.
    pub rows: u64,
    /// An estimate of the rows in all, if there is one.
    pub total: Option<u64>,
    /// Whether this is the last report of its job, which may also have failed.
    pub has_ended: bool,
}

/// Where a query's progress goes. With no handler, that is the terminal.
#[derive(Clone, Default)]
pub(crate) struct ProgressSink(pub Option<Arc<dyn Fn(Progress) + Send + Sync>>);

/// Counts the rows of one job. Dropping it ends the job.
pub(crate) struct ProgressCounter {
    sink: ProgressSink,
    bar: ProgressBar,
    progress: Cell<Progress>,
}

impl ProgressSink {
    pub fn start(&self, activity: &'static str, total: Option<u64>) -> ProgressCounter {
        let bar = if self.0.is_some() { ProgressBar::hidden() } else { terminal_bar(activity, total) };
        let progress = Progress { activity, rows: 0, total, has_ended: false }.into();
        let counter = ProgressCounter { sink: self.clone(), bar, progress };
        counter.add(0);
        counter
    }
}

impl ProgressCounter {
    pub fn add(&self, rows: usize) {
        self.bar.inc(rows as u64);
        self.progress.update(|before| Progress { rows: before.rows + rows as u64, ..before });
        if let Some(handler) = &self.sink.0 {
            handler(self.progress.get());
        }
    }
}

impl Drop for ProgressCounter {
    fn drop(&mut self) {
        self.progress.get_mut().has_ended = true;
        self.add(0);
    }
}

/// With no `total`, the bar is a spinner.
fn terminal_bar(activity: &'static str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(rows) => {
            (ProgressBar::new(rows), "{msg} {wide_bar} {human_pos} of about {human_len} rows, {eta} left")
        }
        None => (ProgressBar::no_length(), "{msg} {spinner} {human_pos} rows, {elapsed}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("a valid template"))
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear)
}
