//! `colfeed export`, which writes a query's result as Parquet or CSV.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use super::args::QueryArgs;
use super::{CommandResult, note};
use crate::Compression;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// A Parquet or .csv file, or a folder of Parquet with --shards, --by-split or --cluster. It may be s3://, gs:// or az://
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// Replace an earlier export
    #[arg(long)]
    overwrite: bool,
    /// Write each element of a tensor as an ordinary column, named after its source
    #[arg(long)]
    flat: bool,
    /// zstd, snappy, lz4, gzip or none
    #[arg(long, value_name = "CODEC", default_value = "zstd")]
    compression: Compression,
    /// Write N files, whose row counts differ by at most one. On a cluster, up to N of any size
    #[arg(long, value_name = "N")]
    shards: Option<NonZeroUsize>,
    /// Write a folder for each value of the column `split`
    #[arg(long)]
    by_split: bool,
    /// Write the rows in the order of a shuffled loader's first epoch
    #[arg(long, conflicts_with = "cluster")]
    shuffle: bool,
    /// Decides the shuffled order
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Have this scheduler's executors do the work
    #[arg(long, value_name = "URL")]
    cluster: Option<String>,
}

pub fn run(args: &Args) -> CommandResult {
    if args.query.is_in(&args.output) {
        return Err(format!("the export would replace its own query, {}", args.output.display()).into());
    }
    let mut export = (args.query.plan()?.export(&args.output))
        .overwrite(args.overwrite)
        .flat(args.flat)
        .compression(args.compression)
        .by_split(args.by_split)
        .shuffle(args.shuffle)
        .seed(args.seed);
    if let Some(shards) = args.shards {
        export = export.shards(shards.get());
    }
    if let Some(url) = &args.cluster {
        export = export.cluster(url);
    }
    let rows = export.write()?;
    note(format_args!("wrote {rows} rows to {}", args.output.display()));
    Ok(())
}
