//! Finds the table behind a name in a query.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rayon::ThreadPool;

use super::{OpenTables, Table, TableData, TableReader};
use crate::error::{Error, Result};

/// The tables of one script: what their names are bound to, and those that have been opened.
pub(crate) struct TableRegistry {
    pub bindings: Vec<(String, TableData)>,
    pub tables: Mutex<OpenTables>,
    /// Each name or quoted path that has been read, and the path behind it.
    pub sources: Mutex<Vec<(String, PathBuf)>>,
    /// The threads that list and sample files.
    workers: Arc<ThreadPool>,
}

impl TableRegistry {
    pub fn new(bindings: Vec<(String, TableData)>, tables: OpenTables, workers: Arc<ThreadPool>) -> Self {
        Self { bindings, tables: Mutex::new(tables), sources: Mutex::default(), workers }
    }

    /// Opens the table that `name` is bound to. A name that is not bound is taken as a path.
    pub fn open(&self, name: &str, reader: TableReader) -> Result<Arc<dyn Table>> {
        let path = match self.bindings.iter().find(|(bound, _)| bound == name) {
            Some((_, TableData::Batches(schema, batches))) if reader == TableReader::ByExtension => {
                return OpenTables::in_memory(name, schema, batches);
            }
            Some((_, TableData::Batches(..))) => {
                return Err(Error::sql(format!("{name} is in memory, and has no file to read")));
            }
            Some((_, TableData::Path(path))) => path,
            None => Path::new(name),
        };
        let mut sources = self.sources.lock();
        if sources.iter().all(|(known, _)| known != name) {
            sources.push((name.to_owned(), path.to_owned()));
        }
        self.tables.lock().open(path, reader, &self.workers)
    }
}

/// `path` as it can be found from any working folder.
pub(crate) fn anchored(path: &Path) -> std::io::Result<PathBuf> {
    let is_local = path != Path::new("-") && !path.to_string_lossy().contains("://");
    if is_local { std::path::absolute(path) } else { Ok(path.to_owned()) }
}

/// Whether a name that the user has typed is that of `table`. A path is also known by its file's stem.
pub(crate) fn is_name_of(typed: &str, table: &str) -> bool {
    table.eq_ignore_ascii_case(typed) || Path::new(table).file_prefix().is_some_and(|stem| stem == typed)
}
