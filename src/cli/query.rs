//! `colfeed query`, which prints a query's result as a table, CSV or JSON lines.

use std::io::{self, Write};

use arrow::array::RecordBatch;
use arrow::json;
use arrow::util::display::FormatOptions;
use arrow::util::pretty::pretty_format_batches_with_options;

use super::args::QueryArgs;
use super::{CommandResult, note};
use crate::Query;
use crate::export::{as_csv, lists_as_text};
use crate::query::restarting;

/// A table is for a person to read, so it shows only this many rows. The other formats print everything.
const TABLE_ROWS: usize = 1000;
/// A table abbreviates a tensor that has more elements than this.
const TABLE_ELEMENTS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: QueryArgs,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = PrintFormat::Table)]
    format: PrintFormat,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum PrintFormat {
    Table,
    Csv,
    Jsonl,
}

pub fn run(args: &Args) -> CommandResult {
    print(&args.query.plan()?, args.format, &mut io::stdout().lock())
}

pub fn print(query: &Query, format: PrintFormat, out: &mut impl Write) -> CommandResult {
    if format == PrintFormat::Table {
        return print_table(query, out);
    }
    let mut is_first = true;
    for batch in query.batches() {
        out.write_all(&encode(&batch?, format, is_first)?)?;
        is_first = false;
    }
    // A result with no rows still gets its CSV header.
    if is_first {
        out.write_all(&encode(&RecordBatch::new_empty(query.schema()), format, true)?)?;
    }
    Ok(out.flush()?)
}

fn encode(batch: &RecordBatch, format: PrintFormat, with_header: bool) -> CommandResult<Vec<u8>> {
    if format == PrintFormat::Csv {
        return Ok(as_csv(batch, with_header)?);
    }
    let mut bytes = Vec::new();
    let mut writer = json::WriterBuilder::new()
        .with_explicit_nulls(true)
        .build::<_, json::writer::LineDelimited>(&mut bytes);
    writer.write(batch)?;
    writer.finish()?;
    Ok(bytes)
}

fn print_table(query: &Query, out: &mut impl Write) -> CommandResult {
    let (mut shown, rows) = restarting(|| first_rows(query))?;
    if shown.is_empty() {
        shown.push(RecordBatch::new_empty(query.schema()));
    }
    let shown: Vec<_> =
        shown.iter().map(|batch| lists_as_text(batch, TABLE_ELEMENTS)).collect::<crate::Result<_>>()?;
    writeln!(
        out,
        "{}",
        pretty_format_batches_with_options(&shown, &FormatOptions::new().with_null("NULL"))?
    )?;
    if rows > TABLE_ROWS {
        note(format_args!("showing {TABLE_ROWS} of {rows} rows. For all of them, use --format csv or jsonl"));
    }
    Ok(())
}

/// The rows that a table shows, and how many there are in all.
fn first_rows(query: &Query) -> crate::Result<(Vec<RecordBatch>, usize)> {
    let (mut shown, mut rows) = (Vec::new(), 0);
    for batch in query.batches() {
        let batch = batch?;
        if rows < TABLE_ROWS {
            shown.push(batch.slice(0, batch.num_rows().min(TABLE_ROWS - rows)));
        }
        rows += batch.num_rows();
    }
    Ok((shown, rows))
}
