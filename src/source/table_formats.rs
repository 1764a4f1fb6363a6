//! Recognises the folders of Delta, Iceberg and Hudi tables. Such a folder keeps the files of deleted and
//! replaced rows, and only its metadata says which files count.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::store::Object;

const DELTA_LOG: &str = "_delta_log";
const HUDI_FOLDER: &str = ".hoodie";
const ICEBERG_FOLDER: &str = "metadata";
pub(super) const METADATA_FOLDERS: [&str; 3] = [DELTA_LOG, HUDI_FOLDER, ICEBERG_FOLDER];

/// A Delta table may have the metadata of the others too, for their readers. So the first here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TableFormat {
    Delta,
    Iceberg,
    Hudi,
}

impl fmt::Display for TableFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

fn is_iceberg_metadata(name: &OsStr) -> bool {
    name.to_string_lossy().contains(".metadata.json")
}

impl TableFormat {
    pub fn of_folder(folder: &Path) -> Option<Self> {
        let in_metadata = || folder.join(ICEBERG_FOLDER).read_dir().into_iter().flatten().flatten();
        if folder.join(DELTA_LOG).is_dir() {
            Some(Self::Delta)
        } else if in_metadata().any(|entry| is_iceberg_metadata(&entry.file_name())) {
            Some(Self::Iceberg)
        } else {
            folder.join(HUDI_FOLDER).is_dir().then_some(Self::Hudi)
        }
    }

    pub fn require_delta(self, folder: &str) -> Result<()> {
        let reader = match self {
            Self::Delta => return Ok(()),
            Self::Iceberg => "PyIceberg",
            Self::Hudi => "Spark",
        };
        Err(Error::data(format!(
            "{folder} is a table of Apache {self}, which colfeed cannot read. Its files may hold deleted rows, so \
             write it out as Parquet or Delta first, for instance with {reader}"
        )))
    }
}

/// The tables whose metadata is among `objects`, by the key of their folder.
pub(super) fn tables_among(objects: &[Object]) -> BTreeMap<PathBuf, TableFormat> {
    let mut tables = BTreeMap::new();
    for key in objects.iter().map(|object| Path::new(&object.key)) {
        for folder in key.ancestors().skip(1) {
            let format = match folder.file_name().and_then(OsStr::to_str) {
                Some(DELTA_LOG) => TableFormat::Delta,
                Some(ICEBERG_FOLDER) if key.file_name().is_some_and(is_iceberg_metadata) => {
                    TableFormat::Iceberg
                }
                Some(HUDI_FOLDER) => TableFormat::Hudi,
                _ => continue,
            };
            let known = tables.entry(folder.parent().unwrap_or(folder).to_owned()).or_insert(format);
            *known = format.min(*known);
        }
    }
    tables
}

/// Whether a wildcard of `pattern` has led into a Delta log, whose checkpoints are Parquet files and hold no rows.
pub(super) fn has_strayed_into_log(pattern: &str, file: &Path) -> bool {
    !pattern.contains(DELTA_LOG) && file.iter().any(|part| part == DELTA_LOG)
}

fn warning(written: &str, table: &Path, format: TableFormat) -> String {
    let advice =
        if format == TableFormat::Delta { ". Name the table's own folder, and use WHERE" } else { "" };
    format!(
        "{written} takes files of the {format} table {} as they are, with any rows that it has deleted or \
         replaced{advice}",
        table.display()
    )
}

/// A warning if one of `files`, which the path `written` has led to, lies within a table's folder.
pub(super) fn warning_about_local_files(written: &str, files: &[PathBuf]) -> Option<String> {
    let folders: BTreeSet<&Path> = files.iter().flat_map(|file| file.ancestors().skip(1)).collect();
    folders.into_iter().find_map(|folder| Some(warning(written, folder, TableFormat::of_folder(folder)?)))
}

/// Like [`warning_about_local_files`], for the `tables` that a listing has shown.
pub(super) fn warning_about_objects(
    written: &str,
    tables: &BTreeMap<PathBuf, TableFormat>,
    objects: &[Object],
) -> Option<String> {
    let mut folders = objects.iter().flat_map(|object| Path::new(&object.key).ancestors().skip(1));
    folders.find_map(|folder| Some(warning(written, folder, *tables.get(folder)?)))
}
