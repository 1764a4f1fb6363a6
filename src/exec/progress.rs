//! A progress bar, which is drawn only when standard error is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that counts rows, labelled with `activity`. `rows` is the expected total. Without one, the bar is a
/// spinner.
pub(crate) fn progress_bar(activity: &'static str, rows: Option<u64>) -> ProgressBar {
    let (bar, template) = match rows {
        Some(rows) => {
            (ProgressBar::new(rows), "{msg} {wide_bar} {human_pos} of about {human_len} rows, {eta} left")
        }
        None => (ProgressBar::no_length(), "{msg} {spinner} {human_pos} rows, {elapsed}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("a valid template"))
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear)
}
