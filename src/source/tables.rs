//! Opens the tables that a query names, each of them once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use colfeed_csv::{ColumnType, CsvOptions};
use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use super::Table;
use super::columnar::ColumnarTable;
use super::csv_table::CsvTable;
use super::files::{FileContent, FileFormat, InputFile, STANDARD_INPUT_NAME};
use super::listing::list;
use super::text_table::TextTable;
use crate::error::{Error, Result};

/// What a table's name is bound to.
#[derive(Clone, Serialize, Deserialize)]
pub enum TableData {
    /// A file, a folder, a pattern or a URL.
    Path(PathBuf),
    /// A table in memory, which cannot be sent to another machine.
    #[serde(skip)]
    Batches(SchemaRef, Vec<RecordBatch>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum TableReader {
    ByExtension,
    Csv(CsvOptions),
    Text(Option<&'static Encoding>),
}

#[derive(Default)]
pub(crate) struct OpenTables {
    pub(super) listed: HashMap<PathBuf, Arc<[InputFile]>>,
    pub(super) opened: HashMap<(PathBuf, TableReader), Arc<dyn Table>>,
    /// Column types that are given and not guessed. The keys are those of `opened`.
    pub(super) fixed: HashMap<(PathBuf, TableReader), Vec<ColumnType>>,
    /// What opening the tables had to say.
    pub warnings: Vec<String>,
}

impl OpenTables {
    pub fn in_memory(name: &str, schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Arc<dyn Table>> {
        Ok(Arc::new(ColumnarTable::in_memory(name, schema, batches)?))
    }

    pub fn open(&mut self, path: &Path, reader: TableReader) -> Result<Arc<dyn Table>> {
        let key = (path.to_owned(), reader);
        if let Some(table) = self.opened.get(&key) {
            return Ok(table.widened().unwrap_or_else(|| table.clone()));
        }
        let files = match self.listed.get(path) {
            Some(files) => files.clone(),
            None => list(path, &mut self.warnings)?.into(),
        };
        self.listed.insert(path.to_owned(), files.clone());
        let fixed = self.fixed.get(&key).cloned();
        let table: Arc<dyn Table> = match &key.1 {
            TableReader::Text(encoding) => Arc::new(TextTable::new(files, *encoding)),
            TableReader::Csv(options) => {
                Arc::new(CsvTable::open(files, options.clone(), fixed, &mut self.warnings)?)
            }
            TableReader::ByExtension => match one_format(&files)? {
                FileFormat::Csv => {
                    Arc::new(CsvTable::open(files, CsvOptions::default(), fixed, &mut self.warnings)?)
                }
                FileFormat::Parquet | FileFormat::Ipc => Arc::new(ColumnarTable::open(files)?),
            },
        };
        self.opened.insert(key, table.clone());
        Ok(table)
    }

    /// Whether one of the listed files is the file at `path`, or in the folder there.
    pub fn reads(&self, path: &Path) -> bool {
        // The schemes of one store name the same objects.
        let unschemed = |url: &str| url.split_once("://").map(|(_, rest)| PathBuf::from(rest));
        let (local, remote) = (path.canonicalize().ok(), unschemed(&path.to_string_lossy()));
        self.listed.values().flat_map(|files| files.iter()).any(|file| {
            let (own, wanted) = match &file.content {
                // It may be redirected from a file.
                FileContent::Local(_) if file.name == STANDARD_INPUT_NAME => {
                    (Path::new("/dev/stdin").canonicalize().ok(), &local)
                }
                FileContent::Local(file) => {
                    (local.as_ref().and_then(|_| file.path.canonicalize().ok()), &local)
                }
                FileContent::Remote(object) => (unschemed(&object.url()), &remote),
            };
            own.zip(wanted.as_ref()).is_some_and(|(own, wanted)| own.starts_with(wanted))
        })
    }
}

fn one_format(files: &[InputFile]) -> Result<FileFormat> {
    let first = &files[0];
    match files.iter().find(|file| file.format() != first.format()) {
        None => Ok(first.format()),
        Some(other) => Err(Error::data(format!(
            "{} and {} are of different formats. Choose one with a pattern, such as '*.csv'",
            first.name, other.name
        ))),
    }
}
