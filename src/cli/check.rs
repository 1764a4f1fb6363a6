//! `colfeed check`.

use std::io::{self, Write};

use colfeed::Severity;

use super::args::QueryArgs;
use super::{Outcome, note};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// Print one JSON line for each finding
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let findings = args.query.plan()?.check()?;
    let print = |finding: &colfeed::Finding| match args.json {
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
