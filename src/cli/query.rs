//! `colfeed query`, which prints a query's result as a table, CSV or JSON lines.

use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches_with_options;
use arrow::{csv, json};

use super::args::QueryArgs;
use super::{CommandResult, note};
use crate::Query;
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
    let mut bytes = Vec::new();
    if format == PrintFormat::Csv {
        csv::WriterBuilder::new()
            .with_header(with_header)
            .build(&mut bytes)
            .write(&lists_as_text(batch, usize::MAX)?)?;
    } else {
        let mut writer = json::WriterBuilder::new()
            .with_explicit_nulls(true)
            .build::<_, json::writer::LineDelimited>(&mut bytes);
        writer.write(batch)?;
        writer.finish()?;
    }
    Ok(bytes)
}

fn print_table(query: &Query, out: &mut impl Write) -> CommandResult {
    let (mut shown, rows) = restarting(|| first_rows(query))?;
    if shown.is_empty() {
        shown.push(RecordBatch::new_empty(query.schema()));
    }
    let shown: Vec<_> =
        shown.iter().map(|batch| lists_as_text(batch, TABLE_ELEMENTS)).collect::<CommandResult<_>>()?;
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

/// Turns nested columns into text. A tensor of more than `max_elements` shows only its first four and its
/// length.
fn lists_as_text(batch: &RecordBatch, max_elements: usize) -> CommandResult<RecordBatch> {
    let options = FormatOptions::new().with_null("NULL");
    let as_text = |column: &ArrayRef| -> CommandResult<ArrayRef> {
        if !column.data_type().is_nested() {
            return Ok(column.clone());
        }
        let long =
            column.as_fixed_size_list_opt().filter(|tensor| tensor.value_length() as usize > max_elements);
        let values = ArrayFormatter::try_new(long.map_or(column, |tensor| tensor.values()), &options)?;
        let text = |row: usize| match long.map(|tensor| tensor.value_length() as usize) {
            Some(width) => {
                let first: Vec<String> =
                    (0..4).map(|at| values.value(row * width + at).to_string()).collect();
                format!("[{}, ... {width} values]", first.join(", "))
            }
            None => values.value(row).to_string(),
        };
        Ok(Arc::new(
            (0..column.len()).map(|row| column.is_valid(row).then(|| text(row))).collect::<StringArray>(),
        ))
    };
    let schema = batch.schema();
    let columns = schema
        .fields()
        .iter()
        .zip(batch.columns())
        .map(|(field, column)| Ok((field.name(), as_text(column)?, true)));
    Ok(RecordBatch::try_from_iter_with_nullable(columns.collect::<CommandResult<Vec<_>>>()?)?)
}
