//! Opens the tables that a query names, each of them once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use colfeed_csv::{ColumnType, CsvOptions};
use encoding_rs::Encoding;
use rayon::ThreadPool;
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

/// How a query asks for the files at a path to be read.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum TableReader {
    /// A plain path or name. The files' extension decides the format, and an unknown one means CSV.
    ByExtension,
    /// `read_csv(...)`, with its options.
    Csv(CsvOptions),
    /// `read_text(...)`, with the encoding if one was named.
    Text(Option<&'static Encoding>),
}

/// The files and tables that a script has opened. A path is listed only once, so every statement and every
/// new plan sees the same files.
#[derive(Default)]
pub(crate) struct OpenTables {
    /// The files behind each path, by the path as it was written.
    pub(super) listed: HashMap<PathBuf, Arc<[InputFile]>>,
    /// Each table as it was first opened. One path can be opened with several readers.
    pub(super) opened: HashMap<(PathBuf, TableReader), Arc<dyn Table>>,
    /// Column types that came with a snapshot, and take the place of guesses. The keys are those of
    /// `opened`.
    pub(super) fixed: HashMap<(PathBuf, TableReader), Vec<ColumnType>>,
    /// The warnings that came up while tables were opened.
    pub warnings: Vec<String>,
}

impl OpenTables {
    pub fn in_memory(name: &str, schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Arc<dyn Table>> {
        Ok(Arc::new(ColumnarTable::in_memory(name, schema, batches)?))
    }

    /// The table at `path`. If it is open already, it comes with any types that have been widened since.
    pub fn open(&mut self, path: &Path, reader: TableReader, workers: &ThreadPool) -> Result<Arc<dyn Table>> {
        let key = (path.to_owned(), reader);
        if let Some(table) = self.opened.get(&key) {
            return Ok(table.widened().unwrap_or_else(|| table.clone()));
        }
        let files = match self.listed.get(path) {
            Some(files) => files.clone(),
            None => list(path, workers, &mut self.warnings)?.into(),
        };
        self.listed.insert(path.to_owned(), files.clone());
        let fixed = self.fixed.get(&key).cloned();
        let table: Arc<dyn Table> = match &key.1 {
            TableReader::Text(encoding) => Arc::new(TextTable::new(files, *encoding)),
            TableReader::Csv(options) => {
                Arc::new(CsvTable::open(files, options.clone(), fixed, workers, &mut self.warnings)?)
            }
            TableReader::ByExtension => match common_format(&files)? {
                FileFormat::Csv => Arc::new(CsvTable::open(
                    files,
                    CsvOptions::default(),
                    fixed,
                    workers,
                    &mut self.warnings,
                )?),
                FileFormat::Parquet | FileFormat::Ipc => Arc::new(ColumnarTable::open(files)?),
            },
        };
        self.opened.insert(key, table.clone());
        Ok(table)
    }

    /// Whether `path` is one of the listed files, or a folder that holds one at any depth. Commands ask this
    /// before they write to `path`, so that they do not replace their own input.
    pub fn reads(&self, path: &Path) -> bool {
        // Local files are compared by canonical path, which sees through links and `..`. A path that does
        // not exist has none, and holds no input.
        let local_target = path.canonicalize().ok();
        // URLs are compared without their scheme, because one store has several: `s3://bucket/a.csv` and
        // `s3a://bucket/a.csv` are the same object. Equal names in two different stores match too, which
        // errs on the safe side.
        let remote_target = without_scheme(&path.to_string_lossy());

        self.listed.values().flat_map(|files| files.iter()).any(|file| match &file.content {
            FileContent::Local(local) => local_target.as_ref().is_some_and(|target| {
                // For standard input, `local.path` is only our temporary copy. If the shell redirected it
                // from a file (`< data.csv`), /dev/stdin resolves to that file, which is the real input.
                let is_stdin = file.name == STANDARD_INPUT_NAME;
                let input = if is_stdin { Path::new("/dev/stdin") } else { local.path.as_path() };
                input.canonicalize().is_ok_and(|input| input.starts_with(target))
            }),
            FileContent::Remote(object) => remote_target.as_ref().is_some_and(|target| {
                without_scheme(&object.url()).is_some_and(|input| input.starts_with(target))
            }),
        })
    }
}

/// What follows `://`, as a path, so that it is compared by whole components. `None` if `url` is no URL.
fn without_scheme(url: &str) -> Option<PathBuf> {
    url.split_once("://").map(|(_, rest)| PathBuf::from(rest))
}

/// The format that all of `files` have, or an error if they differ.
fn common_format(files: &[InputFile]) -> Result<FileFormat> {
    let first = &files[0];
    match files.iter().find(|file| file.format() != first.format()) {
        None => Ok(first.format()),
        Some(other) => Err(Error::data(format!(
            "{} and {} are of different formats. Choose one with a pattern, such as '*.csv'",
            first.name, other.name
        ))),
    }
}
