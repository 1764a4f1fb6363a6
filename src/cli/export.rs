//! `colfeed export`.

use std::path::PathBuf;

use super::args::QueryArgs;
use super::{Outcome, note};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// The Parquet file to write
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
}

pub fn run(args: &Args) -> Outcome {
    let rows = args.query.plan()?.export(&args.output).overwrite(args.overwrite).write()?;
    note(format_args!("wrote {rows} rows to {}", args.output.display()));
    Ok(())
}
