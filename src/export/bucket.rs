//! Puts an export in place in a bucket.
//!
//! A single object appears at once, but the objects of a folder appear one by one. While they do, an
//! [`UnfinishedMarker`] tells readers which files make a whole export.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::output::{ExportTarget, StagedData, StagedFile};
use crate::error::{Error, Result};
use crate::formats::export::UnfinishedMarker;
use crate::store::{Bucket, Object, relative_key};

/// Joins two parts of a key with a slash. Either part may be empty.
pub(super) fn join(folder: &str, name: &str) -> String {
    match (folder.trim_end_matches('/'), name) {
        ("", only) | (only, "") => only.to_owned(),
        (folder, name) => format!("{folder}/{name}"),
    }
}

/// Checks that the target may be written. For a folder, returns the objects that the export will replace.
pub(super) fn check(target: &ExportTarget, bucket: &Arc<Bucket>, key: &str) -> Result<Vec<Object>> {
    if bucket.is_web() {
        return Err(target.refusal("can only be read. Export to a path, or to s3://, gs:// or az://"));
    }
    let object = match bucket.find_if_allowed(key)? {
        Ok(found) => found.filter(|object| object.version.bytes > 0),
        // The store itself will refuse to replace an object: see `commit`.
        Err(_) if !target.is_folder && (target.overwrite || bucket.has_conditional_completion()) => None,
        Err(cause) => {
            let needs = match target.is_folder {
                true => "An export to a folder must be allowed to list it, though a single file need not",
                false => "To write it without knowing whether it exists, allow overwriting",
            };
            return Err(Error::io_message(target.path.display(), format!("{cause}. {needs}")));
        }
    };
    if !target.is_folder {
        if key.is_empty() || object.is_none() && bucket.is_folder(key)? {
            return Err(target.not_a_file());
        }
        return target.check_file(object.is_some()).map(|()| Vec::new());
    }
    if object.is_some() {
        return Err(target.not_a_folder());
    }
    // An empty object is how some tools mark a folder.
    let objects: Vec<Object> =
        bucket.list(key)?.into_iter().filter(|object| object.version.bytes > 0).collect();
    target.check_folder(objects.iter().map(|object| relative_key(key, &object.key))).map(|()| objects)
}

/// Checks the target again, completes the uploads of the staged files, and deletes the export that they
/// replace.
pub(super) fn commit(
    target: &ExportTarget,
    bucket: &Arc<Bucket>,
    key: &str,
    written: &[StagedFile],
) -> Result<()> {
    let old = check(target, bucket, key)?;
    let parts = written.iter().map(|file| match &file.held {
        StagedData::Parts(parts) => parts.clone(),
        StagedData::File(_) => unreachable!("the target is a bucket"),
    });
    let parts: Vec<_> = parts.collect();
    if !target.is_folder {
        if let [only] = &parts[..]
            && !target.overwrite
            && bucket.find_if_allowed(key)?.is_err()
        {
            return target.check_file(!bucket.complete_if_absent(only.clone())?);
        }
        return bucket.complete(&parts);
    }
    let names = |objects: &[Object]| {
        objects.iter().map(|object| relative_key(key, &object.key).to_owned()).collect::<Vec<_>>()
    };
    let old_names = names(&old);
    let new_names: Vec<_> = written.iter().map(|file| file.name.clone()).collect();
    let folders: BTreeSet<&str> =
        old_names.iter().chain(&new_names).filter_map(|name| Some(name.split_once('/')?.0)).collect();
    let marker = |folder: &str| join(&join(key, folder), UnfinishedMarker::NAME);
    let mark = |folder: &str, whole: Vec<String>| {
        bucket.put(
            &marker(folder),
            serde_json::to_vec(&UnfinishedMarker { version: UnfinishedMarker::VERSION, whole })
                .expect("plain data"),
        )
    };

    // The marker at the root lists the old export until every new file is there, and then the new export.
    // It is deleted last, so a reader finds a whole export wherever these steps are cut short.
    mark("", names(&UnfinishedMarker::complete_files(key, old.clone())?))?;
    for folder in &folders {
        mark(folder, Vec::new())?;
    }
    bucket.complete(&parts)?;
    mark("", new_names.clone())?;
    bucket.delete(
        old.into_iter().map(|object| object.key).filter(|key| !UnfinishedMarker::is_at(key)).collect(),
    )?;
    bucket.delete(folders.into_iter().map(marker).collect())?;
    bucket.delete(vec![marker("")])
}
