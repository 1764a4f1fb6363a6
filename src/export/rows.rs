//! Feeds a query's rows to an export that this process writes, in the query's order or shuffled.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use colfeed_tensor::{OutputPool, bytes_per_row};

use super::csv::CsvFile;
use super::layout::ExportSettings;
use super::output::PendingExport;
use super::shards::{ByFolder, Folder, Shards, check_splits, folder_of, rows_by_folder};
use crate::error::Result;
use crate::exec::cancel;
use crate::loader::{CachedTable, RowOrder, Shuffle};
use crate::query::{OutputForm, Query};

/// The size of the batches that are gathered from a spooled table.
const GATHER_BYTES: usize = 4 << 20;

/// Writes the query's rows to staged files in `output`. With a `seed`, the rows are shuffled.
pub(super) fn write(
    query: &Query,
    settings: &ExportSettings,
    seed: Option<u64>,
    output: &mut PendingExport,
) -> Result<()> {
    let mut shards = Shards::new(query, settings, &output.staging, &mut output.written);
    let needs_count = settings.shards.is_some_and(|shards| shards > 1);
    // The result is first spooled to a temporary file if it is to be shuffled, or if it has to be counted
    // and a second run could give other rows.
    let needs_spool = seed.is_some() || needs_count && !query.is_repeatable();
    let table = if needs_spool { Some(query.spool()?) } else { None };
    let folders = table.as_ref().map(|table| folder_rows(table, settings)).transpose()?;
    shards.counts = match &folders {
        Some(folders) => Some(folders.iter().map(|(folder, rows)| (folder.clone(), rows.count)).collect()),
        None if needs_count => Some(count_by_folder(query, settings)?),
        None => None,
    };
    let total = shards.counts.as_ref().map(|counts| counts.values().sum());
    feed(query, table.zip(folders), seed, total, |batch| shards.write(batch))?;
    shards.finish(true)
}

/// Like [`write`], for one CSV file.
pub(super) fn write_csv(
    query: &Query,
    settings: &ExportSettings,
    seed: Option<u64>,
    output: &mut PendingExport,
) -> Result<()> {
    let mut file = CsvFile::new(query, settings.flat, output)?;
    let table = seed.map(|_| query.spool()).transpose()?;
    let folders = table.as_ref().map(|table| folder_rows(table, settings)).transpose()?;
    feed(query, table.zip(folders), seed, None, |batch| file.write(batch))?;
    file.finish(output)
}

/// Gives `write` the rows of the spooled table, one folder after another, or else those of a run of the query.
/// `total` is their number, if it is known.
fn feed(
    query: &Query,
    spooled: Option<(CachedTable, ByFolder<FolderRows>)>,
    seed: Option<u64>,
    total: Option<u64>,
    mut write: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let progress =
        query.progress().start("exporting", total.or_else(|| query.estimated_rows(&OutputForm::AsQueried)));
    let mut write = |batch: Result<RecordBatch>| {
        let batch = cancel::check().and(batch)?;
        progress.add(batch.num_rows());
        write(batch)
    };
    match spooled {
        None => query.batches().try_for_each(write)?,
        Some((table, folders)) => {
            let order = seed
                .map_or(RowOrder::new(Shuffle::Off, 0, 0), |seed| RowOrder::new(Shuffle::Global, seed, 0));
            let batch_rows =
                (GATHER_BYTES / bytes_per_row(query.schema().fields()).max(1)).clamp(1, 32 << 10);
            let pool = OutputPool::default();
            let metrics = Arc::default();
            for FolderRows { count, rows: listed } in folders.into_values() {
                for start in (0..count).step_by(batch_rows) {
                    let mut rows = order.rows(start..count.min(start + batch_rows as u64), count);
                    // `order` counts within the folder, and `gather` takes row numbers in the table.
                    if let Some(listed) = &listed {
                        for row in &mut rows {
                            *row = listed[*row as usize];
                        }
                    }
                    write(table.gather(&rows, &pool, &metrics))?;
                }
            }
        }
    }
    Ok(())
}

/// The rows of a table that go to one folder.
#[derive(Default)]
struct FolderRows {
    count: u64,
    /// The numbers of those rows in the table, or `None` if the folder gets every row.
    rows: Option<Vec<u64>>,
}

fn folder_rows(table: &CachedTable, settings: &ExportSettings) -> Result<ByFolder<FolderRows>> {
    if !settings.by_split {
        return Ok([(Folder::new(), FolderRows { count: table.rows(), rows: None })].into());
    }
    let mut folders = ByFolder::<FolderRows>::new();
    let mut first_row = 0;
    for batch in table.batches() {
        let batch = batch?;
        let split = settings.split_column(batch.schema_ref())?.expect("it is by split");
        for (folder, rows) in rows_by_folder(batch, split)? {
            let in_folder = folders.entry(folder).or_default();
            in_folder.count += rows.len() as u64;
            in_folder.rows.get_or_insert_default().extend(rows.iter().map(|row| first_row + row));
        }
        first_row += batch.num_rows() as u64;
        check_splits(folders.len())?;
    }
    Ok(folders)
}

/// Runs a query that counts the rows that each folder will get.
fn count_by_folder(query: &Query, settings: &ExportSettings) -> Result<ByFolder<u64>> {
    if !settings.by_split {
        return Ok([(Folder::new(), query.count(None)?)].into());
    }
    let mut counts = ByFolder::new();
    for batch in query.sql("SELECT CAST(split AS VARCHAR), count(*) FROM result GROUP BY 1")?.collect()? {
        let rows = batch.column(1).as_primitive::<Int64Type>().values().iter().map(|rows| *rows as u64);
        counts.extend(batch.column(0).as_string::<i32>().iter().map(folder_of).zip(rows));
    }
    check_splits(counts.len()).map(|()| counts)
}
