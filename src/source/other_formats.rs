//! Names the format of a file that was taken for CSV and is something else.

use std::io::Read;
use std::path::Path;

use colfeed_common::sql_text;

use super::files::{InputFile, inner_extension, known_format};
use super::json::is_json_object;
use super::libsvm::are_libsvm_rows;
use crate::error::{Error, Location, Result};
use crate::exec::Segment;

const UNPACK: &str = "Unpack it first";
const CONVERT: &str = "Save the table as CSV or Parquet";

/// The first `bytes` of the file's text.
fn start_of(file: &InputFile, bytes: u64) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    let text = file.open_text(None, Segment::EVERYTHING)?;
    text.take(bytes).read_to_end(&mut start).map_err(|cause| Error::io(&file.name, cause))?;
    Ok(start)
}

/// What a file with this extension is, and what to do with it.
fn describe(extension: &str) -> Option<(&'static str, &'static str)> {
    Some(match extension {
        "xlsx" | "xlsm" | "xlsb" | "xls" => ("an Excel workbook", "Save the sheet as CSV"),
        "ods" => ("an OpenDocument spreadsheet", "Save the sheet as CSV"),
        "tar" | "tgz" => ("a tar archive", UNPACK),
        "7z" => ("a 7-Zip archive", UNPACK),
        "rar" => ("a RAR archive", UNPACK),
        "zip" => ("a zip archive", "Unpack it, or give it the extension .zip if it is in no other zip"),
        "gz" => ("compressed with gzip", "Give it the extension .gz"),
        "zst" => ("compressed with zstd", "Give it the extension .zst"),
        "bz2" => ("compressed with bzip2", "Give it the extension .bz2"),
        "xz" => ("compressed with xz", "Give it the extension .xz"),
        "npy" | "npz" => ("a NumPy file", CONVERT),
        "h5" | "hdf5" | "hdf" => ("an HDF5 file", CONVERT),
        "nc" => ("a NetCDF file", CONVERT),
        "pkl" | "pickle" => ("a Python pickle", CONVERT),
        "pt" | "pth" | "safetensors" => ("a file of PyTorch tensors", CONVERT),
        "tfrecord" | "tfrecords" => ("a TFRecord file", CONVERT),
        "mat" => ("a MATLAB file", CONVERT),
        "rds" | "rda" | "rdata" => ("an R data file", CONVERT),
        "dta" => ("a Stata file", CONVERT),
        "sav" => ("an SPSS file", CONVERT),
        "sas7bdat" | "xpt" => ("a SAS file", CONVERT),
        "sqlite" | "sqlite3" => ("an SQLite database", CONVERT),
        "duckdb" => ("a DuckDB database", CONVERT),
        "avro" => ("an Avro file", CONVERT),
        "orc" => ("an ORC file", CONVERT),
        _ => return None,
    })
}

/// A better error for a file that has failed to be read as text, if it is in a binary format that can be named.
pub(super) fn binary_format_error(file: &InputFile) -> Option<Error> {
    // The test for a zero byte matters: many a file named `.xls` is text, and some words are magic numbers.
    let start = start_of(file, 8 << 10).ok().filter(|start| start.contains(&0))?;
    let (name, extension) = (&file.name, inner_extension(Path::new(&file.name)));
    if let Some((what, fix)) = describe(&extension) {
        return Some(Error::data(format!("{name} is {what}, which cannot be read as a table. {fix}")));
    }
    let found = infer::get(&start)?.extension();
    let (what, fix) = describe(found)
        .map_or_else(|| (format!("a {found} file"), CONVERT), |(what, fix)| (what.into(), fix));
    Some(
        Error::data(format!("the file is not UTF-8 text, but {what}. {fix}"))
            .at(Location::new(name, 1, None)),
    )
}

/// Fails if the first line of `file` shows a text format that needs a function of its own.
pub(super) fn refuse_other_text(file: &InputFile, path: &Path) -> Result<()> {
    // An error is left for the CSV reader, which will meet it too.
    let Ok(start) = start_of(file, 4 << 10) else {
        return Ok(());
    };
    let mut lines = start.split(|byte| matches!(byte, b'\r' | b'\n')).map(<[u8]>::trim_ascii);
    let mut lines = lines.by_ref().filter(|line| !line.is_empty() && !line.starts_with(b"#"));
    let Some(first) = lines.next() else {
        return Ok(());
    };
    // An ORC file can start with the line `ORC`, which the CSV reader would accept as a header.
    if first.starts_with(b"ORC")
        && let Some(error) = binary_format_error(file)
    {
        return Err(error);
    }
    let path = sql_text(&path.to_string_lossy());
    let fix = if is_json_object(first) {
        format!("is JSON Lines. Read it with read_json({path})")
    } else if first == b"{" || first.starts_with(b"[{\"") || first == b"[" {
        super::json::ONE_DOCUMENT.to_owned()
    } else if known_format(Path::new(&file.name)).is_none()
        && are_libsvm_rows([first].into_iter().chain(lines))
    {
        format!("looks like LIBSVM. Read it with read_libsvm({path}), or if it is not, with read_csv({path})")
    } else if first.starts_with(b"%%MatrixMarket") {
        format!("is a Matrix Market file, which cannot be read as a table. {CONVERT}")
    } else if first.starts_with(b"version https://git-lfs") {
        "is only a pointer of Git LFS. Fetch its content with git lfs pull".to_owned()
    } else if first.starts_with(b"<?xml")
        || first.to_ascii_lowercase().starts_with(b"<!doctype html")
        || first.starts_with(b"<") && matches!(&*inner_extension(Path::new(&file.name)), "html" | "htm")
    {
        "is XML or a web page, which cannot be read as a table. If it was downloaded, check the link"
            .to_owned()
    } else {
        return Ok(());
    };
    Err(Error::data(format!("{} {fix}", file.name)))
}
