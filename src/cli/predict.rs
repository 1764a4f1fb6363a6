//! `colfeed predict`, which scores new rows with the query and the model in a checkpoint.

use std::io;
use std::path::{Path, PathBuf};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::FieldRef;

use super::args::SessionArgs;
use super::query::{PrintFormat, print};
use super::{CommandResult, note};
use crate::atomic::write_whole;
use crate::exec::RunContext;
use crate::features::inverse::Inverse;
use crate::query::restarting;
use crate::roles::{Role, Roles};
use crate::source::is_name_of;
use crate::train::{Checkpoint, Predictor};
use crate::{Device, Query, Session};

/// The name of the column that has the prediction in the label's own units.
const OWN_UNITS: &str = "prediction_unscaled";

#[derive(clap::Args)]
pub struct Args {
    /// The folder that train --out wrote
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    session: SessionArgs,
    /// A .csv, .jsonl or .parquet file to write, in place of printing
    #[arg(short, long, value_name = "PATH", conflicts_with = "format")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "output")]
    overwrite: bool,
    /// How to print the predictions
    #[arg(long, value_enum, default_value_t = PrintFormat::Table)]
    format: PrintFormat,
    /// cpu, cuda, cuda:N or auto
    #[arg(long, value_name = "D", default_value = "cpu")]
    device: Device,
}

pub fn run(args: &Args) -> CommandResult {
    let format = args.output.as_deref().map(format_of).transpose()?;
    let checkpoint = Checkpoint::load(&args.folder)?;
    let predictor = Predictor::new(&checkpoint, args.device.resolve()?)?;
    let session = args.session.session()?;
    let tables = rebind_tables(checkpoint.record.query.tables.clone(), &args.session.table)?;
    let query = session.plan(checkpoint.record.spec_for_prediction(tables, &session.spec)?)?;
    if let Some(path) =
        args.output.as_deref().filter(|path| query.reads(path) || path.exists() && !args.overwrite)
    {
        let why = if query.reads(path) {
            "is an input. Choose another path"
        } else {
            "exists. To replace it, use --overwrite"
        };
        return Err(format!("{} {why}", path.display()).into());
    }

    let mut scored = restarting(|| score(&query, &predictor))??;
    if let Err(cause) = add_own_units(&query, &mut scored) {
        note(format_args!("warning: there is no column {OWN_UNITS}: {cause}"));
    }
    let unscored: usize = scored
        .iter()
        .filter_map(|batch| batch.column_by_name("prediction"))
        .map(|column| column.null_count())
        .sum();
    if unscored > 0 {
        note(format_args!("warning: the prediction is NULL for rows with a missing feature: {unscored}"));
    }
    let result = Session::new().batches("scored", scored[0].schema(), scored).sql("SELECT * FROM scored")?;
    match args.output.as_ref().zip(format) {
        Some((path, None)) => Ok(result.export(path).overwrite(args.overwrite).write().map(drop)?),
        Some((path, Some(format))) => {
            write_whole(path, args.overwrite, |mut file| print(&result, format, &mut file))
        }
        None => print(&result, args.format, &mut io::stdout().lock()),
    }
}

/// Scores all the query's rows, and returns at least one batch, so that there is a schema. The outer error is
/// the query's, after which it may restart. The inner one is the model's.
fn score(query: &Query, predictor: &Predictor) -> crate::Result<CommandResult<Vec<RecordBatch>>> {
    let mut scored = Vec::new();
    for batch in query.batches() {
        match predictor.score(&batch?) {
            Ok(batch) => scored.push(batch),
            Err(error) => return Ok(Err(error)),
        }
    }
    if scored.is_empty() {
        return Ok(predictor.score(&RecordBatch::new_empty(query.schema())).map(|empty| vec![empty]));
    }
    Ok(Ok(scored))
}

/// Adds the column [`OWN_UNITS`] to each batch, if the query has changed the label's units.
fn add_own_units(query: &Query, scored: &mut [RecordBatch]) -> CommandResult {
    let inverse = query.with_whole_plan(|plan| {
        let label = Roles::of(plan.schema.fields()).find(Role::Label);
        label.map(|at| plan.inverses(&RunContext::new(query.thread_pool())).swap_remove(at)).transpose()
    })?;
    let Some(inverse) = inverse.filter(Inverse::changes_units) else {
        return Ok(());
    };
    let with_own_units = |batch: &RecordBatch| -> CommandResult<RecordBatch> {
        let key = |field: &FieldRef| {
            let name = field.name();
            batch.column_by_name(name).cloned().ok_or_else(|| {
                format!("the label is scaled for each {name}, which the query does not select")
            })
        };
        let keys: Vec<ArrayRef> =
            inverse.group_keys().take(1).flatten().map(key).collect::<Result<_, _>>()?;
        let names = batch.schema_ref().fields().iter().map(|field| field.name().as_str());
        let mut columns: Vec<_> =
            names.zip(batch.columns()).map(|(name, column)| (name, column.clone(), true)).collect();
        let (_, predictions, _) =
            columns.iter().rfind(|(name, ..)| *name == "prediction").expect("`score` adds it");
        columns.push((OWN_UNITS, inverse.apply("label", predictions, &keys)?, true));
        Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
    };
    let extended: Vec<RecordBatch> = scored.iter().map(with_own_units).collect::<CommandResult<_>>()?;
    scored.clone_from_slice(&extended);
    Ok(())
}

/// Gives the saved tables the paths from `--table`. A table that the query names by a path can be given by
/// that path or by its file's stem. If there is one table and one `--table`, any name matches.
fn rebind_tables(
    mut tables: Vec<(String, PathBuf)>,
    given: &[(String, PathBuf)],
) -> CommandResult<Vec<(String, PathBuf)>> {
    for (name, path) in given {
        let only = (tables.len() == 1 && given.len() == 1).then_some(0);
        let Some(at) = tables.iter().position(|(saved, _)| is_name_of(name, saved)).or(only) else {
            let names: Vec<&str> = tables.iter().map(|(name, _)| name.as_str()).collect();
            return Err(format!("the saved query has no table {name}. It has {}", names.join(", ")).into());
        };
        tables[at].1 = path.clone();
    }
    Ok(tables)
}

/// The text format that the extension of `path` asks for, or `None` for Parquet.
fn format_of(path: &Path) -> CommandResult<Option<PrintFormat>> {
    match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
        "parquet" => Ok(None),
        "csv" => Ok(Some(PrintFormat::Csv)),
        "jsonl" => Ok(Some(PrintFormat::Jsonl)),
        _ => Err(format!("{} must end in .csv, .jsonl or .parquet", path.display()).into()),
    }
}
