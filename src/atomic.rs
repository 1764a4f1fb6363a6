//! Files that appear whole or not at all.

use std::fs::File;
use std::path::Path;

use crate::error::{Error, Result};

/// Has `write` fill a temporary file beside `path`, and renames it.
pub(crate) fn write_whole<T>(
    path: &Path,
    replace: bool,
    write: impl FnOnce(&File) -> Result<T>,
) -> Result<T> {
    let failed = |cause: std::io::Error| Error::io(path.display(), cause);
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    // The leading dot keeps an unfinished file out of folders and patterns that are read.
    let mut builder = tempfile::Builder::new();
    let partial = builder
        .prefix(".colfeed-")
        .suffix(".partial")
        .make_in(folder, |path| File::create_new(path))
        .map_err(failed)?;
    let written = write(partial.as_file())?;
    partial.as_file().sync_all().map_err(failed)?;
    let renamed = if replace { partial.persist(path) } else { partial.persist_noclobber(path) };
    renamed.map(|_| written).map_err(|error| failed(error.error))
}
