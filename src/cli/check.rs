//! `colfeed check`.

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
    // The verdict counts for more than a reader that has gone.
    let printed = findings.iter().try_for_each(print);
    match findings.iter().filter(|finding| finding.severity == Severity::Leak).count() {
        0 => note("found no leak"),
        1 => return Err("found 1 leak".into()),
        leaks => return Err(format!("found {leaks} leaks").into()),
    }
    Ok(printed?)
}
