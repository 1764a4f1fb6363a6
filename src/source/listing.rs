//! Finds the files behind a path, a folder or a pattern.

use std::path::{Path, PathBuf};

use colfeed_common::counted;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::archive::{is_archive, members, split_at_archive};
use super::delta::DeltaFolder;
use super::files::{InputFile, rank_as_data};
use super::remote_listing::{decoded, list_remote};
use super::table_formats::{TableFormat, has_strayed_into_log, warning_about_local_files};
use crate::error::{Error, Result, catch_expected_panic};
use crate::store::{Bucket, is_url};

pub(super) const WILDCARDS: [char; 3] = ['*', '?', '['];
pub(super) const MATCHING: glob::MatchOptions = glob::MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// What a path stands for.
pub(super) enum Listing {
    /// In order of name. There is at least one.
    Files(Vec<InputFile>),
    Delta(DeltaFolder),
}

/// Finds what a path, folder, pattern or URL stands for. A file that exists is taken by its name, even if that
/// looks like a pattern or a URL. A zip stands for the table in it.
pub(super) fn list(path: &Path, workers: &ThreadPool, warnings: &mut Vec<String>) -> Result<Listing> {
    let is_zip = |file: &InputFile| is_archive(Path::new(&file.name));
    let mut listed = None;
    // In a bucket or a pattern, a name that ends in `.zip` may yet be a folder.
    if let Some((archive, within)) = split_at_archive(path)
        && let Ok(Listing::Files(files)) = list_stored(archive, workers, &mut Vec::new())
        && files.iter().all(is_zip)
    {
        listed = Some((Listing::Files(files), Some(within)));
    }
    let (files, within) =
        match listed.map_or_else(|| list_stored(path, workers, warnings).map(|own| (own, None)), Ok)? {
            (Listing::Files(files), within) => (files, within),
            (delta, _) => return Ok(delta),
        };
    let mut unpacked = Vec::with_capacity(files.len());
    for file in decoded(files)? {
        match is_zip(&file) {
            true => unpacked.extend(members(&file, within, warnings)?),
            false => unpacked.push(file),
        }
    }
    Ok(Listing::Files(unpacked))
}

/// If `path` is a folder, the pattern for all the files under it. Otherwise `path` itself.
pub(super) fn as_pattern(path: &Path) -> Result<PathBuf> {
    let written = path.to_string_lossy();
    let written = written.strip_prefix("file://").unwrap_or(&written);
    let is_folder = match is_url(written) {
        true => Bucket::connect(written)
            .and_then(|(bucket, key)| Ok(!bucket.is_web() && bucket.is_folder(&key)?))?,
        false => Path::new(written).is_dir(),
    };
    Ok(if is_folder { everything_under(written).into() } else { path.to_owned() })
}

fn everything_under(folder: &str) -> String {
    format!("{}/**/*", glob::Pattern::escape(folder.trim_end_matches('/')))
}

/// The files of any kind that a result of [`as_pattern`] stands for, in order of name.
pub(super) fn list_files(pattern: &Path, workers: &ThreadPool) -> Result<Vec<InputFile>> {
    // The warnings are about reading the files as one table.
    match list_stored(pattern, workers, &mut Vec::new())? {
        Listing::Files(files) => Ok(files),
        Listing::Delta(_) => Err(Error::io_message(pattern.display(), "it is a table, and not a file")),
    }
}

/// Like [`list`], without looking into archives.
fn list_stored(path: &Path, workers: &ThreadPool, warnings: &mut Vec<String>) -> Result<Listing> {
    let written = path.to_string_lossy();
    if let Some(local) = written.strip_prefix("file://") {
        return list_stored(Path::new(local), workers, warnings);
    }
    if is_url(&written) && !path.exists() {
        return list_remote(&written, warnings);
    }
    let mut paths = if path.is_dir() {
        if let Some(format) = TableFormat::of_folder(path) {
            return format.require_delta(&written).map(|()| {
                Listing::Delta(DeltaFolder::Local { written: path.to_owned(), folder: path.to_owned() })
            });
        }
        let paths = matching_files(&everything_under(&written), workers)?;
        let depth = path.components().filter(|part| part.as_os_str() != ".").count();
        let relative_path = |path: &PathBuf| path.iter().filter(|part| *part != ".").skip(depth).collect();
        data_files(&written, paths, relative_path, warnings)?
    } else if !path.exists() && written.contains(WILDCARDS) {
        let mut paths = matching_files(&written, workers)?;
        paths.retain(|path| !has_strayed_into_log(&written, path));
        require_match(&written, paths)?
    } else {
        return Ok(Listing::Files(vec![InputFile::at(path)?]));
    };
    paths.sort();
    warnings.extend(warning_about_local_files(&written, &paths));
    let files: Vec<_> = workers.install(|| paths.par_iter().map(|path| InputFile::at(path)).collect());
    files.into_iter().collect::<Result<_>>().map(Listing::Files)
}

fn matching_files(pattern: &str, workers: &ThreadPool) -> Result<Vec<PathBuf>> {
    let paths = glob::glob_with(pattern, MATCHING).map_err(|cause| Error::io(pattern, cause))?;
    // glob panics on a name that is not UTF-8, when it looks for a leading dot.
    let paths = catch_expected_panic(|| paths.collect::<Result<Vec<PathBuf>, _>>())
        .map_err(|_| {
            Error::io_message(pattern, "a file or folder there has a name that is not UTF-8. Rename it")
        })?
        .map_err(|cause| Error::io(pattern, cause))?;
    Ok(workers.install(|| paths.into_par_iter().filter(|path| !path.is_dir()).collect()))
}

pub(super) fn require_match<T>(pattern: &str, matches: Vec<T>) -> Result<Vec<T>> {
    if matches.is_empty() { Err(Error::io_message(pattern, "no file matches")) } else { Ok(matches) }
}

/// Spark and others keep their markers and unfinished work under names that start with `_` or `.`.
pub(super) fn is_hidden(relative_path: &Path) -> bool {
    relative_path.iter().any(|part| matches!(part.as_encoded_bytes(), [b'_' | b'.', ..]))
}

/// Picks the files that hold a folder's rows: of all that are not hidden, those with the highest
/// [`rank_as_data`]. `relative_path` gives a file's path from the folder.
pub(super) fn data_files<T>(
    folder: &str,
    mut files: Vec<T>,
    relative_path: impl Fn(&T) -> PathBuf,
    warnings: &mut Vec<String>,
) -> Result<Vec<T>> {
    files.retain(|file| !is_hidden(&relative_path(file)));
    let rank = |file: &T| rank_as_data(&relative_path(file));
    let highest =
        files.iter().map(rank).max().ok_or_else(|| Error::io_message(folder, "the folder has no files"))?;
    let (known, others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| rank(file) == highest);
    if let Some(first) = others.first() {
        warnings.push(format!(
            "{folder}: left out {} of another kind than the table's, such as {}. To choose the \
             files, use a pattern",
            counted(others.len() as u64, "file"),
            Path::new(folder).join(relative_path(first)).display()
        ));
    }
    Ok(known)
}
