//! A progress bar, which is drawn only when standard error is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(crate) fn progress_bar(doing: &'static str, rows: Option<u64>) -> ProgressBar {
    let (bar, template) = match rows {
        Some(rows) => {
            (ProgressBar::new(rows), "{msg} {wide_bar} {human_pos} of about {human_len} rows, {eta} left")
        }
        None => (ProgressBar::no_length(), "{msg} {spinner} {human_pos} rows, {elapsed}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("a valid template"))
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear)
}
