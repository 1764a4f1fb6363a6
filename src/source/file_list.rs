//! The table behind `read_files`, which has a row for each file and reads none of them.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};

use super::files::{FileContent, InputFile};
use super::{OpenTables, Table};
use crate::error::Result;

/// `name` is the path or the pattern that `files` were listed from.
pub(super) fn file_list(name: &str, files: &[InputFile]) -> Result<Arc<dyn Table>> {
    let texts = |text_of: fn(&InputFile) -> Option<String>| -> ArrayRef {
        Arc::new(files.iter().map(text_of).collect::<StringArray>())
    };
    let sizes: Int64Array = files.iter().map(|file| file.bytes() as i64).collect();
    let rows = RecordBatch::try_from_iter_with_nullable([
        ("path", texts(|file| Some(address_of(file))), true),
        ("name", texts(|file| last_part(Path::new(&file.name))), true),
        ("folder", texts(folder_of), true),
        ("size", Arc::new(sizes), true),
    ])?;
    OpenTables::in_memory(name, &rows.schema(), &[rows])
}

/// Unlike a web file's name, this has the query that a signed URL needs.
fn address_of(file: &InputFile) -> String {
    match &file.content {
        FileContent::Remote(object) => object.url(),
        FileContent::Local(_) => file.name.clone(),
    }
}

/// A relative path need not name its folder, so a local file's comes from the absolute one.
fn folder_of(file: &InputFile) -> Option<String> {
    let path = match &file.content {
        FileContent::Local(local) if local.spool.is_none() => &local.path,
        _ => Path::new(&file.name),
    };
    last_part(path.parent()?)
}

fn last_part(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().into_owned())
}
