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

/// The splits are limited because each has a file open, with row groups in memory.
const MAX_SPLITS: usize = 32;
/// A footer with this many column chunks takes about 50 MB to write, and as much in each process that reads it.
const LARGE_FOOTER_ENTRIES: usize = 100_000;

/// The name of a split's subfolder. The empty name is the export's root, for an export that is not by split.
pub(super) type Folder = String;

/// A value for each folder, in the order of the folders' names.
pub(super) type ByFolder<T> = BTreeMap<Folder, T>;

/// The folder for a value of the column `split`. The value is escaped, so that it cannot climb out of the
/// export, be taken for a hidden name, or share another value's folder.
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
    let splits = cast(batch.column(split), &DataType::Utf8)?;
    let mut rows = BTreeMap::<_, Vec<u64>>::new();
    for (split, row) in splits.as_string::<i32>().iter().zip(0..) {
        rows.entry(split).or_default().push(row);
    }
    Ok(rows.into_iter().map(|(split, rows)| (folder_of(split), rows)).collect())
}

/// How many of one folder's files are finished, and the file that is being written there.
#[derive(Default)]
struct FolderFiles {
    finished: usize,
    open: Option<ParquetWriter>,
}

/// Writes one process's rows to staged files, and adds each finished file to `written`.
pub(crate) struct Shards<'a> {
    query: &'a Query,
    settings: &'a ExportSettings,
    staging: &'a Staging,
    written: &'a mut Vec<StagedFile>,
    /// How many rows each folder will get. With these counts, a folder's rows are spread evenly over
    /// `settings.shards` files. Without them, each folder gets one file.
    pub(super) counts: Option<ByFolder<u64>>,
    /// The shard number of the first file in each folder. On a cluster, it is the task's number.
    pub number: usize,
    layout: Option<Arc<ParquetLayout>>,
    by_folder: ByFolder<FolderFiles>,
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
            by_folder: ByFolder::new(),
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

    fn shards_per_folder(&self) -> usize {
        self.settings.shards.filter(|_| self.counts.is_some()).unwrap_or(1)
    }

    fn write_to(&mut self, folder: &str, mut batch: RecordBatch) -> Result<()> {
        while batch.num_rows() > 0 {
            let shard = self.by_folder.get(folder).map_or(0, |files| files.finished) as u64;
            let shards = self.shards_per_folder() as u64;
            // The last shard takes whatever comes, so that no row can be lost to a wrong count.
            let count =
                self.counts.as_ref().and_then(|counts| counts.get(folder)).filter(|_| shard + 1 < shards);
            let quota = count.map_or(u64::MAX, |rows| rows / shards + u64::from(shard < rows % shards));
            let query = self.query;
            let file = self.open_file(folder, batch.schema_ref())?;
            let entries_before = file.footer_entries();
            let taken = (quota - file.rows).min(batch.num_rows() as u64) as usize;
            file.write(batch.slice(0, taken))?;
            batch = batch.slice(taken, batch.num_rows() - taken);
            if entries_before <= LARGE_FOOTER_ENTRIES && file.footer_entries() > LARGE_FOOTER_ENTRIES {
                query.warn(
                    "a file of this export has so many columns and rows that its footer is growing large, and with \
                     it the memory that writing and reading the file take. Write more shards, or tensors in place \
                     of flat columns",
                );
            }
            if file.rows == quota {
                self.close(folder)?;
            }
        }
        Ok(())
    }

    /// The folder's open file, which is started if there is none. Types can widen until the first batch has
    /// arrived, so the `schema` of the first call decides the layout of all files.
    fn open_file(&mut self, folder: &str, schema: &SchemaRef) -> Result<&mut ParquetWriter> {
        let layout = match &self.layout {
            Some(layout) => layout,
            None => self.layout.insert(Arc::new(ParquetLayout::new(self.query, schema, self.settings)?)),
        };
        check_splits(self.by_folder.len() + usize::from(!self.by_folder.contains_key(folder)))?;
        let files = self.by_folder.entry(folder.to_owned()).or_default();
        if files.open.is_none() {
            let sink = self.staging.create(folder, self.number + files.finished)?;
            files.open = Some(ParquetWriter::new(sink, layout, self.query.thread_pool())?);
        }
        Ok(files.open.as_mut().expect("opened above"))
    }

    fn close(&mut self, folder: &str) -> Result<()> {
        let files = self.by_folder.get_mut(folder).expect("it has a file");
        files.finished += 1;
        self.written.push(files.open.take().expect("it has a file").finish()?);
        Ok(())
    }

    /// Closes the files, and writes the shards that have no rows. `even_if_empty` asks for a file
    /// with the schema when there was no row at all.
    pub fn finish(mut self, even_if_empty: bool) -> Result<()> {
        let mut folders: Vec<Folder> = self.by_folder.keys().cloned().collect();
        if folders.is_empty() && even_if_empty {
            folders.push(Folder::new());
        }
        for folder in folders {
            while self.by_folder.get(&folder).is_none_or(|files| files.finished < self.shards_per_folder()) {
                self.open_file(&folder, &self.query.schema())?;
                self.close(&folder)?;
            }
        }
        Ok(())
    }
}
