//! `colfeed inspect`.

use std::io::{self, Write};
use std::path::PathBuf;

use colfeed::Session;

use super::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// A file, folder or pattern, or - for standard input
    path: PathBuf,
}

pub fn run(args: &Args) -> Outcome {
    Ok(writeln!(io::stdout(), "{}", Session::new().inspect(&args.path)?)?)
}
