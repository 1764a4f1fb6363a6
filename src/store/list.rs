//! Lists the objects of a bucket.

use std::sync::Arc;

use object_store::list::PaginatedListOptions;

use super::http::listed_key;
use super::{Bucket, Object, ObjectVersion, PendingRequest};
use crate::error::Result;

const LISTINGS_AT_ONCE: usize = 32;

/// What a listing has found. The empty objects with which some tools mark a folder are left out.
#[derive(Default)]
pub(crate) struct Listed {
    pub objects: Vec<Object>,
    /// The folders that the listing did not go into. Each ends with a slash.
    pub folders: Vec<String>,
}

/// How much of what starts with a prefix is listed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Depth {
    /// Every object, however deep.
    All,
    /// The objects and folders that have no further slash in their names.
    OneLevel,
    /// Like `All`, up to the end of the first page that has any, which is about 1,000 objects.
    FirstPage,
}

/// `folder` as the start of the keys in it.
pub(crate) fn as_prefix(folder: &str) -> String {
    if folder.is_empty() { String::new() } else { format!("{folder}/") }
}

impl Bucket {
    fn start_listing(self: &Arc<Self>, prefix: &str, depth: Depth) -> PendingRequest<(Listed, bool)> {
        let (bucket, cloud, mut own_prefix) = (self.clone(), self.cloud(), prefix.to_owned());
        // The crate's client for Azure leaves out an object whose key is the whole prefix.
        if (self.root.starts_with("az") || self.root.starts_with("abfs")) && !prefix.ends_with('/') {
            own_prefix.pop();
        }
        self.spawn(prefix.trim_end_matches('/'), async move {
            let mut options = PaginatedListOptions {
                delimiter: (depth == Depth::OneLevel).then_some("/".into()),
                ..PaginatedListOptions::default()
            };
            let (mut listed, mut has_any_key) = (Listed::default(), false);
            loop {
                let prefix = Some(own_prefix.as_str()).filter(|prefix| !prefix.is_empty());
                let page = cloud.list_paginated(prefix, options.clone()).await?;
                has_any_key |= !page.result.objects.is_empty();
                let objects = page
                    .result
                    .objects
                    .iter()
                    .map(|meta| (listed_key(&meta.location), ObjectVersion::of(meta)));
                let files = objects.filter(|(key, _)| !key.ends_with('/'));
                listed.objects.extend(files.map(|(key, version)| Object::new(bucket.clone(), key, version)));
                listed.folders.extend(page.result.common_prefixes.iter().map(listed_key));
                if page.page_token.is_none() || depth == Depth::FirstPage && has_any_key {
                    return Ok((listed, has_any_key));
                }
                options.page_token = page.page_token;
            }
        })
    }

    /// All that starts with any of `prefixes`. A prefix may end in the middle of a name, and the result may then
    /// have a little more.
    pub fn list_prefixes(self: &Arc<Self>, prefixes: &[String], depth: Depth) -> Result<Listed> {
        let mut all = Listed::default();
        for group in prefixes.chunks(LISTINGS_AT_ONCE) {
            let started: Vec<_> = group.iter().map(|prefix| self.start_listing(prefix, depth)).collect();
            for pending in started {
                let (Listed { objects, folders }, _) = pending.wait()?;
                all.objects.extend(objects);
                all.folders.extend(folders);
            }
        }
        Ok(all)
    }

    /// Every object under `folder`, at any depth.
    pub fn list(self: &Arc<Self>, folder: &str) -> Result<Vec<Object>> {
        Ok(self.list_prefixes(&[as_prefix(folder)], Depth::All)?.objects)
    }

    /// Whether any object or folder marker lies under `key`. A failed listing counts as no, so that a role which
    /// may write but not list can still export.
    pub fn is_folder(self: &Arc<Self>, key: &str) -> Result<bool> {
        let first = self.start_listing(&as_prefix(key), Depth::FirstPage).outcome()?;
        Ok(first.is_ok_and(|(_, has_any_key)| has_any_key))
    }
}
