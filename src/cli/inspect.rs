//! `colfeed inspect`, which describes a file's dialect, columns and types.

use std::io::{self, Write};
use std::path::PathBuf;

use super::CommandResult;
use crate::Session;

#[derive(clap::Args)]
pub struct Args {
    /// A file, folder or pattern, or - for standard input
    path: PathBuf,
}

pub fn run(args: &Args) -> CommandResult {
    Ok(writeln!(io::stdout(), "{}", Session::new().inspect(&args.path)?)?)
}
