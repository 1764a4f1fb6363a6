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

use super::archive::is_archive;
use super::columnar::ColumnarTable;
use super::csv_table::CsvTable;
use super::delta::DeltaFolder;
use super::file_list::file_list;
use super::files::{FileContent, FileFormat, InputFile, STANDARD_INPUT_NAME, known_format};
use super::json::{JsonOptions, JsonTable};
use super::libsvm::{LibsvmOptions, LibsvmTable};
use super::listing::{Listing, as_pattern, list, list_files};
use super::other_formats::refuse_other_text;
use super::parquet::starts_and_ends_like_parquet;
use super::partitions::partition_columns;
use super::text_table::TextTable;
use super::{Extended, Table};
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
    /// A plain path or name. The files' extension decides the format, and an unknown one means CSV unless
    /// the content is Parquet. A folder with a Delta log is that table.
    ByExtension,
    /// `read_csv(...)`, with its options.
    Csv(CsvOptions),
    /// `read_text(...)`, with the encoding if one was named.
    Text(Option<&'static Encoding>),
    /// `read_parquet(...)`.
    Parquet,
    /// `read_delta(...)`, with the version if one was named.
    Delta(Option<u64>),
    /// `read_json(...)`, with its options.
    Json(JsonOptions),
    /// `read_libsvm(...)`, with its options.
    Libsvm(LibsvmOptions),
    /// `read_files(...)`.
    Files,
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
    /// The version that each Delta table had when it was first opened with none named.
    pub(super) latest_versions: HashMap<PathBuf, u64>,
    /// On an executor, the working folder of the process that started the export. The paths that a snapshot does
    /// not list, which are those of Delta tables and images, start from there if they are relative.
    pub working_folder: Option<Arc<Path>>,
    /// The warnings that came up while tables were opened.
    pub warnings: Vec<String>,
}

impl OpenTables {
    pub fn in_memory(name: &str, schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Arc<dyn Table>> {
        Ok(Arc::new(ColumnarTable::in_memory(name, schema, batches)?))
    }

    /// The table at `path`. If it is open already, it comes with any types that have been widened since.
    pub fn open(
        &mut self,
        path: &Path,
        reader: TableReader,
        workers: &Arc<ThreadPool>,
    ) -> Result<Arc<dyn Table>> {
        let key = (path.to_owned(), reader);
        if let Some(table) = self.opened.get(&key) {
            return Ok(table.widened().unwrap_or_else(|| table.clone()));
        }
        let table = match self.listed.get(path).cloned() {
            _ if key.1 == TableReader::Files => self.open_file_list(path, workers)?,
            Some(files) => self.open_files(&key, files, workers)?,
            None if let Some(working_folder) = self.working_folder.clone()
                && path.is_relative()
                && !path.to_string_lossy().contains("://") =>
            {
                self.open_delta(
                    &key,
                    DeltaFolder::Local { written: path.to_owned(), folder: working_folder.join(path) },
                )?
            }
            None => match list(path, workers, &mut self.warnings)? {
                Listing::Delta(folder) => self.open_delta(&key, folder)?,
                Listing::Files(files) => {
                    let files: Arc<[InputFile]> = files.into();
                    self.listed.insert(path.to_owned(), files.clone());
                    self.open_files(&key, files, workers)?
                }
            },
        };
        self.opened.insert(key, table.clone());
        Ok(table)
    }

    fn open_file_list(&mut self, path: &Path, workers: &ThreadPool) -> Result<Arc<dyn Table>> {
        let pattern = as_pattern(path)?;
        let files =
            match self.listed.get(&pattern).filter(|files| files.iter().all(|file| file.member.is_none())) {
                Some(files) => files.clone(),
                None => list_files(&pattern, workers)?.into(),
            };
        // A table of the same pattern would be what is inside a zip, so such a list cannot serve for both.
        if !files.iter().any(|file| is_archive(Path::new(&file.name))) {
            self.listed.entry(pattern).or_insert_with(|| files.clone());
        }
        file_list(&path.to_string_lossy(), &files)
    }

    fn open_files(
        &mut self,
        key @ (path, reader): &(PathBuf, TableReader),
        files: Arc<[InputFile]>,
        workers: &Arc<ThreadPool>,
    ) -> Result<Arc<dyn Table>> {
        let partitions = partition_columns(path, &files);
        let fixed = self.fixed.get(key).cloned();
        let mut csv =
            |files, options| CsvTable::open(files, options, fixed.clone(), workers, &mut self.warnings);
        let table: Arc<dyn Table> = match reader {
            TableReader::Text(encoding) => return Ok(Arc::new(TextTable::new(files, *encoding))),
            TableReader::Files => unreachable!("`open` lists those itself"),
            TableReader::Delta(_) => {
                return Err(Error::data(format!(
                    "{} is no Delta table: it has no folder _delta_log",
                    path.display()
                )));
            }
            TableReader::Csv(options) => Arc::new(csv(files, options.clone())?),
            TableReader::Parquet => Arc::new(ColumnarTable::of_parquet(files, workers)?),
            TableReader::Json(options) => Arc::new(JsonTable::open(files, options, &mut self.warnings)?),
            TableReader::Libsvm(options) => {
                Arc::new(LibsvmTable::open(files, *options, workers, &mut self.warnings)?)
            }
            TableReader::ByExtension => match common_format(&files)? {
                FileFormat::Csv => {
                    refuse_other_text(&files[0], path)?;
                    Arc::new(csv(files, CsvOptions::default())?)
                }
                FileFormat::Parquet => Arc::new(ColumnarTable::of_parquet(files, workers)?),
                FileFormat::Ipc => Arc::new(ColumnarTable::of_ipc(files)?),
                FileFormat::JsonLines => {
                    Arc::new(JsonTable::open(files, &JsonOptions::default(), &mut self.warnings)?)
                }
            },
        };
        Ok(Extended::with(table, partitions.into_iter()))
    }

    fn open_delta(
        &mut self,
        (path, reader): &(PathBuf, TableReader),
        folder: DeltaFolder,
    ) -> Result<Arc<dyn Table>> {
        let name = path.to_string_lossy();
        let named_version = match reader {
            TableReader::Delta(version) => *version,
            TableReader::ByExtension | TableReader::Parquet => None,
            _ => {
                return Err(Error::data(format!(
                    "{name} is a Delta table, and not text. Read it with read_delta()"
                )));
            }
        };
        let table = folder.open(named_version.or(self.latest_versions.get(path).copied()))?;
        if named_version.is_none() {
            self.latest_versions.insert(path.clone(), table.version);
        }
        Ok(Arc::new(ColumnarTable::of_delta(&name, table)))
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

        let of_tables = self.opened.values().filter(|table| table.version().is_some());
        let of_delta_tables = of_tables.flat_map(|table| table.origin().files());
        self.listed.values().flat_map(|files| files.iter()).chain(of_delta_tables).any(|file| {
            let is_local_target = |local: &super::files::LocalFile| {
                // For standard input, `local.path` is only our temporary copy. If the shell redirected it
                // from a file (`< data.csv`), /dev/stdin resolves to that file, which is the real input.
                let is_stdin = file.name == STANDARD_INPUT_NAME;
                let input = if is_stdin { Path::new("/dev/stdin") } else { local.path.as_path() };
                local_target
                    .as_ref()
                    .is_some_and(|target| input.canonicalize().is_ok_and(|own| own.starts_with(target)))
            };
            // An object that had to be copied is a local file with a URL for its name.
            let url = file.object().map_or_else(|| file.name.clone(), |object| object.url());
            matches!(&file.content, FileContent::Local(local) if is_local_target(local))
                || remote_target
                    .as_ref()
                    .zip(without_scheme(&url))
                    .is_some_and(|(target, own)| own.starts_with(target))
        })
    }
}

/// What follows `://`, as a path, so that it is compared by whole components. `None` if `url` is no URL.
fn without_scheme(url: &str) -> Option<PathBuf> {
    url.split_once("://").map(|(_, rest)| PathBuf::from(rest))
}

/// The format that all of `files` have, or an error if they differ. Hive and Athena give Parquet files no
/// extension, so the first such file is looked into.
fn common_format(files: &[InputFile]) -> Result<FileFormat> {
    let first = &files[0];
    let is_named = |file: &InputFile| known_format(Path::new(&file.name)).is_some();
    if !files.iter().all(is_named)
        && files.iter().all(|file| !is_named(file) || file.format() == FileFormat::Parquet)
        && starts_and_ends_like_parquet(files.iter().find(|file| !is_named(file)).unwrap_or(first))?
    {
        return Ok(FileFormat::Parquet);
    }
    match files.iter().find(|file| file.format() != first.format()) {
        None => Ok(first.format()),
        Some(other) => Err(Error::data(format!(
            "{} and {} are of different formats. Choose one with a pattern, such as '*.csv'",
            first.name, other.name
        ))),
    }
}
