//! Writes a file so that it appears whole or not at all.

use std::fs::File;
use std::io;
use std::path::Path;

/// Has `write` fill a temporary file beside `path`, then syncs that file and renames it to `path`. Unless
/// `replace` is set, it is an error if `path` exists. After any error, the temporary file is removed.
pub(crate) fn write_whole<E: From<io::Error>>(
    path: &Path,
    replace: bool,
    write: impl FnOnce(&File) -> Result<(), E>,
) -> Result<(), E> {
    let with_path = |cause: io::Error| io::Error::new(cause.kind(), format!("{}: {cause}", path.display()));
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    // The leading dot keeps an unfinished file out of folders and patterns that are read.
    let mut builder = tempfile::Builder::new();
    let partial = builder
        .prefix(".colfeed-")
        .suffix(".partial")
        .make_in(folder, |path| File::create_new(path))
        .map_err(with_path)?;
    write(partial.as_file())?;
    partial.as_file().sync_all().map_err(with_path)?;
    let renamed = if replace { partial.persist(path) } else { partial.persist_noclobber(path) };
    Ok(renamed.map(drop).map_err(|error| with_path(error.error))?)
}
