//! Feeds a query's rows to an export on this machine, in the order that was asked for.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use colfeed_tensor::{OutputPool, bytes_per_row};

use super::layout::ExportSettings;
use super::output::PendingExport;
use super::shards::{ByFolder, Folder, Shards, check_splits, folder_of, rows_by_folder};
use crate::error::Result;
use crate::exec::{cancel, progress_bar};
use crate::loader::{CachedTable, RowOrder, Shuffle};
use crate::query::{OutputForm, Query};

const GATHER_BYTES: usize = 4 << 20;

pub(super) fn write(
    query: &Query,
    settings: &ExportSettings,
    seed: Option<u64>,
    output: &mut PendingExport,
) -> Result<()> {
    let mut shards = Shards::new(query, settings, &output.staging, &mut output.written);
    let needs_count = settings.shards.is_some_and(|shards| shards > 1);
    // A query that varies could give other rows after it has been counted.
    let table =
        (seed.is_some() || needs_count && !query.is_repeatable()).then(|| query.spool()).transpose()?;
    let members = table.as_ref().map(|table| members(table, settings)).transpose()?;
    shards.counts = match &members {
        Some(members) => Some(members.iter().map(|(folder, rows)| (folder.clone(), rows.count)).collect()),
        None => needs_count.then(|| count(query, settings)).transpose()?,
    };
    let total = shards.counts.as_ref().map(|counts| counts.values().sum());
    let progress = progress_bar("exporting", total.or_else(|| query.estimated_rows(&OutputForm::AsQueried)));
    let mut write = |batch: Result<RecordBatch>| {
        let batch = cancel::check().and(batch)?;
        progress.inc(batch.num_rows() as u64);
        shards.write(batch)
    };
    match table.zip(members) {
        None => query.batches().try_for_each(write)?,
        Some((table, members)) => {
            let order = seed
                .map_or(RowOrder::new(Shuffle::Off, 0, 0), |seed| RowOrder::new(Shuffle::Global, seed, 0));
            let step = (GATHER_BYTES / bytes_per_row(query.schema().fields()).max(1)).clamp(1, 32 << 10);
            let (pool, metrics) = (OutputPool::default(), Arc::default());
            for FolderRows { count, rows: listed } in members.into_values() {
                for start in (0..count).step_by(step) {
                    let mut rows = order.rows(start..count.min(start + step as u64), count);
                    rows.iter_mut()
                        .for_each(|row| *row = listed.as_ref().map_or(*row, |listed| listed[*row as usize]));
                    write(table.gather(&rows, &pool, &metrics))?;
                }
            }
        }
    }
    shards.finish(true)
}

/// The rows of a table that go to one folder.
#[derive(Default)]
struct FolderRows {
    count: u64,
    /// `None` for all of them.
    rows: Option<Vec<u64>>,
}

fn members(table: &CachedTable, settings: &ExportSettings) -> Result<ByFolder<FolderRows>> {
    if !settings.by_split {
        return Ok([(Folder::new(), FolderRows { count: table.rows(), rows: None })].into());
    }
    let (mut members, mut first_row) = (ByFolder::<FolderRows>::new(), 0);
    for batch in table.batches() {
        let batch = batch?;
        let split = settings.split_column(batch.schema_ref())?.expect("it is by split");
        for (folder, rows) in rows_by_folder(batch, split)? {
            let members = members.entry(folder).or_default();
            members.count += rows.len() as u64;
            members.rows.get_or_insert_default().extend(rows.iter().map(|row| first_row + row));
        }
        first_row += batch.num_rows() as u64;
        check_splits(members.len())?;
    }
    Ok(members)
}

fn count(query: &Query, settings: &ExportSettings) -> Result<ByFolder<u64>> {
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
