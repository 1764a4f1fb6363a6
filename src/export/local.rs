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

/// Checks the target, and makes the hidden staging folder beside it.
pub(super) fn begin(target: &ExportTarget) -> Result<TempDir> {
    let path = check(target)?;
    let failed = |cause| Error::io(target.path.display(), cause);
    let parent = path.parent().unwrap_or(&path);
    let is_mount_point = path
        .metadata()
        .is_ok_and(|own| own.is_dir() && parent.metadata().is_ok_and(|parent| parent.dev() != own.dev()));
    if is_mount_point {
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

/// Checks that the target may be written, and returns the absolute path that the export is to take.
fn check(target: &ExportTarget) -> Result<PathBuf> {
    let path = &target.path;
    let failed = |cause| Error::io(path.display(), cause);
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

/// The files in `folder`, and with `descend` those in its subfolders, as relative paths. An export is at most
/// two levels deep, so a folder at the second level is listed by its name and a slash, and is not entered.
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

/// Checks the target again, and moves the staged files there. A folder is first put together inside the
/// staging folder, so that one rename makes all of it appear.
pub(super) fn commit(target: &ExportTarget, staging_folder: &Path, written: &[StagedFile]) -> Result<()> {
    let path = check(target)?;
    let staged_path = |file: &StagedFile| match &file.held {
        StagedData::File(path) => path.clone(),
        StagedData::Parts(_) => unreachable!("the target is local"),
    };
    let keep_permissions =
        |new: &Path| path.metadata().map_or(Ok(()), |old| fs::set_permissions(new, old.permissions()));
    let put_in_place = || {
        if !target.is_folder {
            let file = TempPath::try_from_path(staged_path(&written[0]))?;
            keep_permissions(&file)?;
            return Ok(if target.overwrite { file.persist(&path) } else { file.persist_noclobber(&path) }?);
        }
        let whole = staging_folder.join("whole");
        for file in written {
            let own = whole.join(&file.name);
            fs::create_dir_all(own.parent().expect("it is in `whole`"))?;
            fs::rename(staged_path(file), own)?;
        }
        fs::read_dir(&whole)?.try_for_each(|entry| File::open(entry?.path())?.sync_all())?;
        File::open(&whole)?.sync_all()?;
        keep_permissions(&whole)?;
        if target.overwrite && path.exists() {
            swap(&whole, &path, staging_folder)
        } else {
            fs::rename(&whole, &path)
        }
    };
    put_in_place().map_err(|cause| Error::io(target.path.display(), cause))?;
    // The output is whole either way. This makes the rename outlast a power cut.
    let _ = File::open(staging_folder.with_file_name("")).and_then(|parent| parent.sync_all());
    Ok(())
}

/// Replaces the folder at `path` with `new`. The old folder ends up in the staging folder, and is removed
/// with it.
fn swap(new: &Path, path: &Path, staging_folder: &Path) -> io::Result<()> {
    match renameat_with(CWD, new, CWD, path, RenameFlags::EXCHANGE) {
        // NFS cannot exchange two folders. Between the first two renames nothing is at `path`, but the old
        // folder is whole, under another name.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
            let old = staging_folder.with_extension("old");
            fs::rename(path, &old)?;
            if let Err(error) = fs::rename(new, path) {
                let _ = fs::rename(&old, path);
                return Err(error);
            }
            fs::rename(old, new)
        }
        outcome => Ok(outcome?),
    }
}
