//! Sends each row to its file: by split, and then by how full each shard is.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::compute::{cast, take_record_batch};
use arrow::datatypes::{DataType, SchemaRef};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::file::ParquetWriter;
use super::layout::{ExportSettings, ParquetLayout};
use super::output::{StagedFile, Staging};
use crate::error::{Error, Result};
use crate::query::Query;

/// Each has a file open, with row groups in memory.
const MAX_SPLITS: usize = 32;

/// The folder of a split, or nothing if there are no such folders.
pub(super) type Folder = String;

/// Something for each folder.
pub(super) type ByFolder<T> = BTreeMap<Folder, T>;

/// No value can climb out of the export, be taken for a hidden name, or share another's folder.
pub(super) fn folder_of(split: Option<&str>) -> Folder {
    const UNUSUAL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    match split.map(|split| utf8_percent_encode(split, UNUSUAL).to_string()) {
        None => "(null)".to_owned(),
        Some(name) if name.is_empty() => "(empty)".to_owned(),
        Some(name) => name.strip_prefix('_').map_or(name.clone(), |rest| format!("%5F{rest}")),
    }
}

pub(super) fn check_splits(splits: usize) -> Result<()> {
    match splits <= MAX_SPLITS {
        true => Ok(()),
        false => Err(Error::setting(format!(
            "the column split has over {MAX_SPLITS} values, and each would be a folder"
        ))),
    }
}

/// The rows of `batch` that go to each folder.
pub(super) fn rows_by_folder(batch: &RecordBatch, split: usize) -> Result<ByFolder<Vec<u64>>> {
    let (splits, mut rows) = (cast(batch.column(split), &DataType::Utf8)?, BTreeMap::<_, Vec<u64>>::new());
    for (split, row) in splits.as_string::<i32>().iter().zip(0..) {
        rows.entry(split).or_default().push(row);
    }
    Ok(rows.into_iter().map(|(split, rows)| (folder_of(split), rows)).collect())
}

#[derive(Default)]
struct Series {
    finished: usize,
    open: Option<ParquetWriter>,
}

/// The files that one process writes.
pub(crate) struct Shards<'a> {
    query: &'a Query,
    settings: &'a ExportSettings,
    staging: &'a Staging,
    written: &'a mut Vec<StagedFile>,
    /// Each folder's rows, if it is to have `settings.shards` files and not one.
    pub(super) counts: Option<ByFolder<u64>>,
    /// That of the first file in a folder.
    pub number: usize,
    layout: Option<Arc<ParquetLayout>>,
    series: ByFolder<Series>,
}

impl<'a> Shards<'a> {
    pub fn new(
        query: &'a Query,
        settings: &'a ExportSettings,
        staging: &'a Staging,
        written: &'a mut Vec<StagedFile>,
    ) -> Self {
        Self {
            query,
            settings,
            staging,
            written,
            counts: None,
            number: 0,
            layout: None,
            series: ByFolder::new(),
        }
    }

    pub fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let Some(split) = self.settings.split_column(batch.schema_ref())? else {
            return self.write_to("", batch);
        };
        for (folder, rows) in rows_by_folder(&batch, split)? {
            let whole = rows.len() == batch.num_rows();
            self.write_to(
                &folder,
                if whole { batch.clone() } else { take_record_batch(&batch, &UInt64Array::from(rows))? },
            )?;
        }
        Ok(())
    }

    fn shards(&self) -> usize {
        self.settings.shards.filter(|_| self.counts.is_some()).unwrap_or(1)
    }

    fn write_to(&mut self, folder: &str, mut batch: RecordBatch) -> Result<()> {
        while batch.num_rows() > 0 {
            let shard = self.series.get(folder).map_or(0, |series| series.finished) as u64;
            let shards = self.shards() as u64;
            // The last shard takes whatever comes, so that no row can be lost to a wrong count.
            let count =
                self.counts.as_ref().and_then(|counts| counts.get(folder)).filter(|_| shard + 1 < shards);
            let quota = count.map_or(u64::MAX, |rows| rows / shards + u64::from(shard < rows % shards));
            let file = self.file(folder, batch.schema_ref())?;
            let taken = (quota - file.rows).min(batch.num_rows() as u64) as usize;
            file.write(batch.slice(0, taken))?;
            batch = batch.slice(taken, batch.num_rows() - taken);
            if file.rows == quota {
                self.close(folder)?;
            }
        }
        Ok(())
    }

    /// Types can widen until the first batch is there, so the first one decides the layout.
    fn file(&mut self, folder: &str, schema: &SchemaRef) -> Result<&mut ParquetWriter> {
        let layout = match &self.layout {
            Some(layout) => layout,
            None => self.layout.insert(Arc::new(ParquetLayout::new(self.query, schema, self.settings)?)),
        };
        check_splits(self.series.len() + usize::from(!self.series.contains_key(folder)))?;
        let series = self.series.entry(folder.to_owned()).or_default();
        if series.open.is_none() {
            let sink = self.staging.create(folder, self.number + series.finished)?;
            series.open = Some(ParquetWriter::new(sink, layout, self.query.workers())?);
        }
        Ok(series.open.as_mut().expect("opened above"))
    }

    fn close(&mut self, folder: &str) -> Result<()> {
        let series = self.series.get_mut(folder).expect("it has a file");
        series.finished += 1;
        self.written.push(series.open.take().expect("it has a file").finish()?);
        Ok(())
    }

    /// Closes the files, and writes the shards that have no rows. `even_if_empty` asks for a file
    /// with the schema when there was no row at all.
    pub fn finish(mut self, even_if_empty: bool) -> Result<()> {
        let mut folders: Vec<Folder> = self.series.keys().cloned().collect();
        folders.extend((folders.is_empty() && even_if_empty).then(Folder::new));
        for folder in folders {
            while self.series.get(&folder).is_none_or(|series| series.finished < self.shards()) {
                self.file(&folder, &self.query.schema())?;
                self.close(&folder)?;
            }
        }
        Ok(())
    }
}
