//! Puts an export in place on a file system, by one rename.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use tempfile::{TempDir, TempPath};

use super::output::{ExportTarget, StagedData, StagedFile};
use crate::error::{Error, Result};

/// Checks the target, and makes a folder beside it that nothing reads.
pub(super) fn begin(target: &ExportTarget) -> Result<TempDir> {
    let path = check(target)?;
    let failed = |cause| Error::io(target.path.display(), cause);
    let parent = path.parent().unwrap_or(&path);
    if path
        .metadata()
        .is_ok_and(|own| own.is_dir() && parent.metadata().is_ok_and(|parent| parent.dev() != own.dev()))
    {
        return Err(target.refusal("is a mount point, which cannot be replaced. Give a folder inside it"));
    }
    if std::env::current_dir().is_ok_and(|current| current.starts_with(&path)) {
        return Err(target.refusal(
            "is the working folder, which would be replaced under the shell. Give a folder inside it",
        ));
    }
    parent.metadata().map_err(failed)?;
    tempfile::Builder::new().prefix(".colfeed-").suffix(".partial").tempdir_in(parent).map_err(failed)
}

/// Returns the path that is to be replaced.
fn check(target: &ExportTarget) -> Result<PathBuf> {
    let (path, failed) = (&target.path, |cause| Error::io(target.path.display(), cause));
    match (target.is_folder, path.is_dir()) {
        (false, true) => return Err(target.not_a_file()),
        (true, false) if path.exists() => {
            return Err(target.not_a_folder());
        }
        (false, false) if path.exists() && !path.is_file() => {
            return Err(target.refusal("is not a regular file"));
        }
        (true, true) => {
            target.check_folder(files_in(path, true).map_err(failed)?.iter().map(String::as_str))?;
            return path.canonicalize().map_err(failed);
        }
        (_, false) => target.check_file(path.exists())?,
    }
    std::path::absolute(path).map_err(failed)
}

/// An export is two levels deep at most, so a folder at the second counts as a file.
fn files_in(folder: &Path, descend: bool) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.file_type()?.is_dir() {
            true if descend => {
                files.extend(files_in(&entry.path(), false)?.iter().map(|file| format!("{name}/{file}")))
            }
            true => files.push(name + "/"),
            false => files.push(name),
        }
    }
    Ok(files)
}

pub(super) fn commit(target: &ExportTarget, hidden: &Path, written: &[StagedFile]) -> Result<()> {
    let path = check(target)?;
    let held = |file: &StagedFile| match &file.held {
        StagedData::File(path) => path.clone(),
        StagedData::Parts(_) => unreachable!("the target is local"),
    };
    let keep_permissions =
        |new: &Path| path.metadata().map_or(Ok(()), |old| fs::set_permissions(new, old.permissions()));
    let put_in_place = || {
        if !target.is_folder {
            let file = TempPath::try_from_path(held(&written[0]))?;
            keep_permissions(&file)?;
            return Ok(if target.overwrite { file.persist(&path) } else { file.persist_noclobber(&path) }?);
        }
        let whole = hidden.join("whole");
        for file in written {
            let own = whole.join(&file.name);
            fs::create_dir_all(own.parent().expect("it is in `whole`"))?;
            fs::rename(held(file), own)?;
        }
        fs::read_dir(&whole)?.try_for_each(|entry| File::open(entry?.path())?.sync_all())?;
        File::open(&whole)?.sync_all()?;
        keep_permissions(&whole)?;
        if target.overwrite && path.exists() {
            swap(&whole, &path, hidden)
        } else {
            fs::rename(&whole, &path)
        }
    };
    put_in_place().map_err(|cause| Error::io(target.path.display(), cause))?;
    // The output is whole either way. This makes the rename outlast a power cut.
    let _ = File::open(hidden.with_file_name("")).and_then(|parent| parent.sync_all());
    Ok(())
}

/// The old folder ends up in `hidden`, and goes with it.
fn swap(new: &Path, path: &Path, hidden: &Path) -> io::Result<()> {
    match renameat_with(CWD, new, CWD, path, RenameFlags::EXCHANGE) {
        // NFS cannot exchange. Between these two renames the old folder is whole, under another name.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
            let old = hidden.with_extension("old");
            fs::rename(path, &old)?;
            fs::rename(new, path).inspect_err(|_| drop(fs::rename(&old, path)))?;
            fs::rename(old, new)
        }
        outcome => Ok(outcome?),
    }
}
