//! Finds the objects behind a URL, which may name one object, a folder or a pattern.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::delta::DeltaFolder;
use super::files::{InputFile, known_format};
use super::listing::{Listing, MATCHING, WILDCARDS, data_files, require_match};
use super::table_formats::{METADATA_FOLDERS, has_strayed_into_log, tables_among, warning_about_objects};
use crate::error::{Error, Result};
use crate::formats::export::UnfinishedMarker;
use crate::store::{Bucket, Depth, Listed, Object, as_prefix, relative_key};

/// The URL's key is tried as one object, and then as a folder or a pattern.
pub(super) fn list_remote(url: &str, warnings: &mut Vec<String>) -> Result<Listing> {
    let (bucket, key) = Bucket::connect(url)?;
    if bucket.is_web() {
        let file = match bucket.find_on_web()? {
            Some(object) => InputFile::remote(object),
            // The server does not answer requests for ranges, so the whole file is downloaded once.
            None => InputFile::spool(&bucket.name(""), |copy| bucket.download("", copy))?,
        };
        return Ok(Listing::Files(vec![file]));
    }
    warnings.extend(bucket.advice.map(str::to_owned));
    let exact = if url.ends_with('/') { None } else { bucket.find(&key)? };
    // A folder's own name may have a wildcard in it.
    let is_pattern = key.contains(WILDCARDS) && !bucket.is_folder(&key)?;
    let mut objects = match exact {
        // An empty object is how some tools mark a folder.
        Some(object)
            if object.version.bytes > 0
                || known_format(Path::new(&key)).is_some() && !bucket.is_folder(&key)? =>
        {
            vec![object]
        }
        _ if is_pattern => matching_objects(&bucket, url, &key, warnings)?,
        _ => {
            let objects = finished(bucket.list(&key)?, &key, |_| true)?;
            if objects.is_empty() {
                return Err(Error::io_message(url, "there is no such object or folder"));
            }
            let tables = tables_among(&objects);
            if let Some(format) = tables.get(Path::new(&key)) {
                format.require_delta(url)?;
                return Ok(Listing::Delta(DeltaFolder::Remote(url.to_owned(), objects)));
            }
            let objects = without_folder_markers(objects);
            let objects =
                data_files(url, objects, |object| relative_key(&key, &object.key).into(), warnings)?;
            warnings.extend(warning_about_objects(url, &tables, &objects));
            objects
        }
    };
    objects.sort_by(|one, other| Path::new(&one.key).cmp(Path::new(&other.key)));
    Ok(Listing::Files(objects.into_iter().map(InputFile::remote).collect()))
}

/// Leaves out each empty object that has the name of a folder, as Azure's folders and some tools' markers have.
fn without_folder_markers(mut objects: Vec<Object>) -> Vec<Object> {
    let folders = objects.iter().flat_map(|object| Path::new(&object.key).ancestors().skip(1));
    let folders: BTreeSet<_> = folders.collect::<BTreeSet<_>>().into_iter().map(Path::to_owned).collect();
    objects.retain(|object| object.version.bytes > 0 || !folders.contains(Path::new(&object.key)));
    objects
}

fn matching_objects(
    bucket: &Arc<Bucket>,
    url: &str,
    key: &str,
    warnings: &mut Vec<String>,
) -> Result<Vec<Object>> {
    let pattern = glob::Pattern::new(key).map_err(|cause| Error::io(url, cause))?;
    let folder = before_wildcard(key).rsplit_once('/').map_or("", |(folder, _)| folder);
    let is_match = |key: &str| pattern.matches_with(key, MATCHING);
    let mut objects = finished(without_folder_markers(walk(bucket, url, folder, key)?), folder, is_match)?;
    let tables = tables_among(&objects);
    objects.retain(|object| is_match(&object.key) && !has_strayed_into_log(key, Path::new(&object.key)));
    warnings.extend(warning_about_objects(url, &tables, &objects));
    require_match(url, objects)
}

fn before_wildcard(pattern: &str) -> &str {
    pattern.split(WILDCARDS).next().unwrap_or_default()
}

/// Lists what the pattern `key` could match under `root`, a level at a time, so that the rest of a large bucket
/// is never listed. The result also has the markers of unfinished exports on the way, and a sample of any table's
/// metadata there.
fn walk(bucket: &Arc<Bucket>, url: &str, root: &str, key: &str) -> Result<Vec<Object>> {
    let (mut objects, mut folders) = (Vec::new(), vec![as_prefix(root)]);
    let parts: Vec<&str> = relative_key(root, key).split('/').collect();
    for (level, part) in parts.iter().enumerate() {
        if *part == "**" {
            objects.extend(bucket.list_prefixes(&folders, Depth::All)?.objects);
            break;
        }
        // Narrowing a listing by the start of a name hides the markers and the metadata, which then need requests of
        // their own. That pays only at the first level, where there is one folder and it may be the whole bucket.
        let start = if level == 0 { before_wildcard(part) } else { "" };
        let prefixes: Vec<_> = folders.iter().map(|folder| format!("{folder}{start}")).collect();
        let Listed { objects: mut found, folders: mut inner } =
            bucket.list_prefixes(&prefixes, Depth::OneLevel)?;
        let known: BTreeSet<&String> = inner.iter().collect();
        found.retain(|object| object.version.bytes > 0 || !known.contains(&as_prefix(&object.key)));
        objects.extend(found);
        let mut beside = Vec::new();
        for name in METADATA_FOLDERS.map(as_prefix).into_iter().chain([UnfinishedMarker::NAME.to_owned()]) {
            let within = folders.iter().map(|folder| format!("{folder}{name}"));
            beside.extend(within.filter(|prefix| !name.starts_with(start) || known.contains(prefix)));
        }
        objects.extend(bucket.list_prefixes(&beside, Depth::FirstPage)?.objects);
        let pattern = glob::Pattern::new(part).map_err(|cause| Error::io(url, cause))?;
        inner.retain(|folder| {
            folder.rsplit('/').nth(1).is_some_and(|name| pattern.matches_with(name, MATCHING))
        });
        folders = inner;
    }
    objects.sort_by(|one, other| one.key.cmp(&other.key));
    objects.dedup_by(|one, other| one.key == other.key);
    Ok(objects)
}

/// The `objects` under `folder`, without those of an export that has not finished (see [`UnfinishedMarker`]).
/// It is an error if no complete export is left.
///
/// A marker counts only if `is_selected` accepts some key in the marker's own folder, so that a pattern is
/// not held up by an export that it does not touch.
fn finished(objects: Vec<Object>, folder: &str, is_selected: impl Fn(&str) -> bool) -> Result<Vec<Object>> {
    let affects_selection = |marker: &Object| {
        let beside = |object: &&Object| Path::new(&object.key).parent() == Path::new(&marker.key).parent();
        objects.iter().filter(beside).any(|object| is_selected(&object.key))
    };
    let Some(marker) =
        objects.iter().find(|object| UnfinishedMarker::is_at(&object.key) && affects_selection(object))
    else {
        return Ok(objects);
    };
    let unfinished =
        Error::io_message(marker.name(), "an export to this folder has not finished. Run it again");
    let whole = UnfinishedMarker::complete_files(folder, objects)?;
    if whole.is_empty() { Err(unfinished) } else { Ok(whole) }
}

/// Replaces each object that is stored with `Content-Encoding: gzip` by a temporary file of its content. A listing
/// does not show the encoding, so only the first is asked. If a later one differs, reading it is an error.
pub(super) fn decoded(files: Vec<InputFile>) -> Result<Vec<InputFile>> {
    if !files[0].object().map_or(Ok(false), Object::is_encoded)? {
        return Ok(files);
    }
    let copy = |file: InputFile| match file.object() {
        Some(object) => InputFile::spool(&file.name, |copy| object.download(copy)),
        None => Ok(file),
    };
    files.into_iter().map(copy).collect()
}
