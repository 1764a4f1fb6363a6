//! `colfeed summarize`, which describes each column and each tensor element of a query's result.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::util::pretty::pretty_format_batches;
use colfeed_common::shorten;

use super::CommandResult;
use super::args::QueryArgs;
use crate::{ColumnSummary, Extreme};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// Print one JSON line for each, with its histogram
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> CommandResult {
    let summaries = args.query.plan()?.summarize()?;
    if args.json {
        return Ok(summaries
            .iter()
            .try_for_each(|own| writeln!(io::stdout(), "{}", serde_json::json!(own)))?);
    }
    let column = |cell: fn(&ColumnSummary) -> String| -> ArrayRef {
        Arc::new(StringArray::from_iter_values(summaries.iter().map(cell)))
    };
    let table = RecordBatch::try_from_iter([
        (
            "column",
            column(|own| {
                own.element.map_or(own.column.clone(), |at| format!("{}[{at}] {}", own.column, own.source))
            }),
        ),
        ("type", column(|own| own.type_name.clone())),
        ("missing", column(|own| format!("{}%", shown(Some(&Extreme::Float(100.0 * own.missing)))))),
        ("min", column(|own| shown(own.min.as_ref()))),
        ("max", column(|own| shown(own.max.as_ref()))),
        ("mean", column(|own| shown(own.mean.map(Extreme::Float).as_ref()))),
        (
            "distinct",
            column(|own| format!("{}{}", if own.distinct_is_exact { "" } else { "about " }, own.distinct)),
        ),
    ])?;
    Ok(writeln!(io::stdout(), "{}", pretty_format_batches(&[table])?)?)
}

/// A float is shown with about seven digits.
fn shown(value: Option<&Extreme>) -> String {
    match value {
        Some(Extreme::Float(value)) => format!("{:?}", *value as f32),
        Some(Extreme::Integer(value)) => value.to_string(),
        Some(Extreme::Text(text)) => shorten(text, 30),
        None => String::new(),
    }
}
