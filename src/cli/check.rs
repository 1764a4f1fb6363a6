//! `colfeed check`, which looks for leaks and bad features in a query's result.

use std::io::{self, Write};

use super::args::QueryArgs;
use super::{CommandResult, note};
use crate::Severity;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// Print one JSON line for each finding
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> CommandResult {
    let findings = args.query.plan()?.check()?;
    let print = |finding: &crate::Finding| match args.json {
        true => writeln!(io::stdout(), "{}", serde_json::json!(finding)),
        false => writeln!(io::stdout(), "{finding}"),
    };
    // An error in printing is held back, so that a leak sets the exit status even if the reader has closed
    // the pipe.
    let printed = findings.iter().try_for_each(print);
    match findings.iter().filter(|finding| finding.severity == Severity::Leak).count() {
        0 => note("found no leak"),
        1 => return Err("found 1 leak".into()),
        leaks => return Err(format!("found {leaks} leaks").into()),
    }
    Ok(printed?)
}
