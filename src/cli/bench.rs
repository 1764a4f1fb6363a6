//! `colfeed bench`, which times the loader over whole epochs.

use std::io::{self, Write};
use std::num::NonZeroU64;
use std::time::Instant;

use serde_json::json;

use super::CommandResult;
use super::args::{LoaderArgs, QueryArgs};
use crate::roles::Role;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value = "1")]
    epochs: NonZeroU64,
    /// Also add up `features` in float64
    #[arg(long)]
    checksum: bool,
    /// Print one JSON line for each epoch
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loader: LoaderArgs,
}

pub fn run(args: &Args) -> CommandResult {
    // The first epoch's time includes planning the query and building the loader.
    let mut start = Instant::now();
    let mut loader = args.loader.apply(&args.query.plan()?).build()?;
    for epoch in 1..=args.epochs.get() {
        let mut first_batch = None;
        let mut checksum = 0.0;
        for batch in loader.epoch() {
            let batch = batch?;
            first_batch.get_or_insert_with(|| start.elapsed().as_secs_f64());
            if args.checksum {
                checksum +=
                    sum_of_features(&batch)?.ok_or("--checksum needs a numeric column named features")?;
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        let stats = loader.stats();
        let (rows, batches) = (stats.rows, stats.batches);
        let first_batch = first_batch.unwrap_or(seconds);
        if args.json {
            let mut line = json!({
                "epoch": epoch,
                "rows": rows,
                "batches": batches,
                "seconds": seconds,
                "first_batch_seconds": first_batch,
            });
            if args.checksum {
                line["checksum"] = checksum.into();
            }
            writeln!(io::stdout(), "{line}")?;
        } else {
            let checksum = if args.checksum { format!(", checksum {checksum}") } else { String::new() };
            writeln!(
                io::stdout(),
                "epoch {epoch}: {rows} rows in {batches} batches, {seconds:.3} s, {:.0} rows/s, \
                 first batch after {:.1} ms{checksum}\n  {stats}",
                rows as f64 / seconds,
                first_batch * 1e3
            )?;
        }
        start = Instant::now();
    }
    Ok(())
}

#[cfg(feature = "torch")]
fn sum_of_features(batch: &crate::Batch) -> CommandResult<Option<f64>> {
    let sum = |features: &tch::Tensor| features.f_sum(tch::Kind::Double)?.f_double_value(&[]);
    Ok(batch.tensor(Role::Features.name()).map(sum).transpose()?)
}

#[cfg(not(feature = "torch"))]
fn sum_of_features(batch: &arrow::array::RecordBatch) -> CommandResult<Option<f64>> {
    use arrow::array::AsArray;
    use arrow::compute::{cast, sum};
    use arrow::datatypes::{DataType, Float64Type};

    let Some(features) = batch.column_by_name(Role::Features.name()) else {
        return Ok(None);
    };
    let elements = features.as_fixed_size_list_opt().map_or(features, |tensor| tensor.values());
    let doubles = cast(elements, &DataType::Float64)?;
    Ok(sum(doubles.as_primitive::<Float64Type>()))
}
