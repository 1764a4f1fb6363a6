//! Finds the files behind a path, a folder or a pattern.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use colfeed_common::counted;

use super::files::{InputFile, known_format};
use crate::error::{Error, Result};
use crate::formats::export::UnfinishedMarker;
use crate::store::{Bucket, Object, inside, is_url};

const WILDCARDS: [char; 3] = ['*', '?', '['];
const MATCHING: glob::MatchOptions = glob::MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// The files that a path, folder or pattern stands for, in order of name.
pub(super) fn list(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<InputFile>> {
    let written = path.to_string_lossy();
    if let Some(local) = written.strip_prefix("file://") {
        return list(Path::new(local), warnings);
    }
    if is_url(&written) && !path.exists() {
        return list_remote(&written, warnings);
    }
    let mut paths = if path.is_dir() {
        let paths = matching(&format!("{}/**/*", glob::Pattern::escape(written.trim_end_matches('/'))))?;
        let depth = path.components().filter(|part| part.as_os_str() != ".").count();
        let inside = |path: &PathBuf| path.iter().filter(|part| *part != ".").skip(depth).collect();
        data_files(&written, paths, inside, warnings)?
    } else if !path.exists() && written.contains(WILDCARDS) {
        some(&written, matching(&written)?)?
    } else {
        vec![path.to_owned()]
    };
    paths.sort();
    paths.iter().map(|path| InputFile::at(path)).collect()
}

fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let paths = glob::glob_with(pattern, MATCHING).map_err(|cause| Error::io(pattern, cause))?;
    let paths = paths.filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()));
    paths.collect::<Result<_, _>>().map_err(|cause| Error::io(pattern, cause))
}

fn some<T>(pattern: &str, matches: Vec<T>) -> Result<Vec<T>> {
    if matches.is_empty() { Err(Error::io_message(pattern, "no file matches")) } else { Ok(matches) }
}

/// Those of a folder's `files` that hold its rows. `inside` gives a file's path from the folder.
fn data_files<T>(
    folder: &str,
    mut files: Vec<T>,
    inside: impl Fn(&T) -> PathBuf,
    warnings: &mut Vec<String>,
) -> Result<Vec<T>> {
    // Spark and others keep their markers and unfinished work under such names.
    files
        .retain(|file| !inside(file).iter().any(|part| matches!(part.as_encoded_bytes(), [b'_' | b'.', ..])));
    let (known, others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| known_format(&inside(file)).is_some());
    match (known.is_empty(), others.first()) {
        (true, None) => return Err(Error::io_message(folder, "the folder has no files")),
        (true, Some(_)) => return Ok(others),
        (false, None) => {}
        (false, Some(first)) => warnings.push(format!(
            "{folder}: left out {} with no CSV, Parquet or Arrow extension, such as {}. To choose the files, use a pattern",
            counted(others.len() as u64, "file"),
            Path::new(folder).join(inside(first)).display()
        )),
    }
    Ok(known)
}

fn list_remote(url: &str, warnings: &mut Vec<String>) -> Result<Vec<InputFile>> {
    let (bucket, key) = Bucket::connect(url)?;
    if bucket.is_web() {
        let whole = || InputFile::spool(&bucket.name(""), |copy| bucket.download("", copy));
        return Ok(vec![bucket.find_on_web()?.map_or_else(whole, |object| Ok(InputFile::remote(object)))?]);
    }
    let exact = if url.ends_with('/') { None } else { bucket.find(&key)? };
    let wildcard = match key.find(WILDCARDS) {
        Some(_) if bucket.is_folder(&key)? => None,
        found => found,
    };
    let mut objects = match (exact, wildcard) {
        // An empty object is how some tools mark a folder.
        (Some(object), _) if object.version.bytes > 0 || known_format(Path::new(&key)).is_some() => {
            vec![object]
        }
        (_, Some(wildcard)) => {
            let pattern = glob::Pattern::new(&key).map_err(|cause| Error::io(url, cause))?;
            let folder = key[..wildcard].rsplit_once('/').map_or("", |(folder, _)| folder);
            let mut objects = under(&bucket, folder, |key| pattern.matches_with(key, MATCHING))?;
            objects.retain(|object| pattern.matches_with(&object.key, MATCHING));
            some(url, objects)?
        }
        (_, None) => match under(&bucket, &key, |_| true)? {
            none if none.is_empty() => {
                return Err(Error::io_message(url, "there is no such object or folder"));
            }
            objects => data_files(url, objects, |object| inside(&key, &object.key).into(), warnings)?,
        },
    };
    objects.sort_by(|one, other| Path::new(&one.key).cmp(Path::new(&other.key)));
    Ok(objects.into_iter().map(InputFile::remote).collect())
}

/// The objects in a folder. An export that was cut short matters only if some key of it is `wanted`.
fn under(bucket: &Arc<Bucket>, folder: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<Object>> {
    let objects = bucket.list(folder)?;
    let wanted_in = |marker: &Object| {
        let beside = |object: &&Object| Path::new(&object.key).parent() == Path::new(&marker.key).parent();
        objects.iter().filter(beside).any(|object| wanted(&object.key))
    };
    let Some(marker) =
        objects.iter().find(|object| UnfinishedMarker::is_at(&object.key) && wanted_in(object))
    else {
        return Ok(objects);
    };
    let unfinished =
        Error::io_message(marker.name(), "an export to this folder has not finished. Run it again");
    let whole = UnfinishedMarker::whole(folder, objects)?;
    if whole.is_empty() { Err(unfinished) } else { Ok(whole) }
}
