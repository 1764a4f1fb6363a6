//! Files that appear whole or not at all.

use std::fs::File;
use std::io;
use std::path::Path;

/// Has `write` fill a temporary file beside `path`, and renames it.
pub(crate) fn write_whole<E: From<io::Error>>(
    path: &Path,
    replace: bool,
    write: impl FnOnce(&File) -> Result<(), E>,
) -> Result<(), E> {
    let named = |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()));
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    // The leading dot keeps an unfinished file out of folders and patterns that are read.
    let mut builder = tempfile::Builder::new();
    let partial = builder
        .prefix(".colfeed-")
        .suffix(".partial")
        .make_in(folder, |path| File::create_new(path))
        .map_err(named)?;
    write(partial.as_file())?;
    partial.as_file().sync_all().map_err(named)?;
    let renamed = if replace { partial.persist(path) } else { partial.persist_noclobber(path) };
    Ok(renamed.map(drop).map_err(|error| named(error.error))?)
}
