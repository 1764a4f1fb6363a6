//! One version of an object, and ranges of its bytes.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::{GetOptions, GetResult, ObjectMeta};
use serde::{Deserialize, Serialize};

use super::encoding::{compression_of, refusal};
use super::{Bucket, PendingRequest};
use crate::error::{Error, FILE_CHANGED, Result};

/// A range is fetched in *pieces* of this size, with one HTTP request each. A piece is large enough to pay
/// for its request, and small enough that many can be in memory at once.
pub(super) const PIECE_BYTES: u64 = 4 << 20;
pub(super) const PIECES_AT_ONCE: usize = 8;
/// The size of an object's *head*, its first bytes. The head is cached, because a file's start is read more
/// than once: for its dialect, its types and its rows.
pub(super) const HEAD_BYTES: u64 = 1 << 20;
/// How many heads each bucket caches.
const HEADS_KEPT: usize = 32;

/// What identifies an object's content. Every answer is compared with it, so that a query never mixes two
/// versions of an object.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ObjectVersion {
    pub bytes: u64,
    pub etag: Option<String>,
    modified_seconds: i64,
}

impl ObjectVersion {
    pub(super) fn of(meta: &ObjectMeta) -> Self {
        // Azure quotes an etag in headers, and not in listings.
        let etag = meta.e_tag.as_ref().map(|etag| etag.trim_matches('"').to_owned());
        Self { bytes: meta.size, etag, modified_seconds: meta.last_modified.timestamp() }
    }

    /// The modification times are compared only if an etag is missing.
    fn matches(&self, other: &Self) -> bool {
        self.bytes == other.bytes
            && match (&self.etag, &other.etag) {
                (Some(own), Some(other)) => own == other,
                _ => self.modified_seconds == other.modified_seconds,
            }
    }
}

/// An object in a bucket, at the version that it had when it was found.
#[derive(Clone)]
pub(crate) struct Object {
    bucket: Arc<Bucket>,
    pub key: String,
    pub version: ObjectVersion,
    /// See [`Self::is_encoded`]. It is `None` if the object is known only from a listing.
    is_encoded: Option<bool>,
}

/// A request for a range of an object, which any number of readers can wait for. Dropping it cancels it.
pub(crate) struct RangeRequest {
    pub range: Range<u64>,
    /// The reply is `None` if the object has changed.
    pending: Mutex<PendingRequest<Option<Bytes>>>,
    outcome: OnceLock<Result<Bytes>>,
    /// The object's name, for errors.
    name: String,
}

impl RangeRequest {
    pub fn wait(&self) -> Result<Bytes> {
        let wait = || {
            let bytes = self.pending.lock().expect("nothing panics with it").wait()?;
            bytes.ok_or_else(|| Error::io_message(&self.name, FILE_CHANGED))
        };
        self.outcome.get_or_init(wait).clone()
    }

    fn has_failed(&self) -> bool {
        self.outcome.get().is_some_and(Result::is_err)
    }
}

impl Object {
    pub fn new(bucket: Arc<Bucket>, key: String, version: ObjectVersion) -> Self {
        Self { bucket, key, version, is_encoded: None }
    }

    /// The object that `answer` came from.
    pub(super) fn answering(bucket: Arc<Bucket>, answer: &GetResult) -> Self {
        let key = answer.meta.location.to_string();
        let is_encoded = Some(compression_of(answer, &bucket.name(&key)).is_some());
        Self { bucket, key, version: ObjectVersion::of(&answer.meta), is_encoded }
    }

    /// Whether it is compressed by a `Content-Encoding`. Then it has no ranges, and needs [`Self::download`].
    pub fn is_encoded(&self) -> Result<bool> {
        match self.is_encoded {
            Some(known) => Ok(known),
            None => Ok(self.bucket.find(&self.key)?.is_some_and(|found| found.is_encoded == Some(true))),
        }
    }

    pub fn download(&self, out: std::fs::File) -> Result<()> {
        self.bucket.download(&self.key, out)
    }

    pub fn name(&self) -> String {
        self.bucket.name(&self.key)
    }

    pub fn url(&self) -> String {
        self.bucket.url(&self.key)
    }

    /// Starts to fetch `range`, which must lie inside the object. The request may cover more than that, so
    /// take offsets from its own `range`.
    pub fn fetch(&self, range: Range<u64>) -> Arc<RangeRequest> {
        if range.end <= HEAD_BYTES { self.head() } else { self.request(range) }
    }

    /// The request for the object's head. It is started here, unless the bucket has one that has not
    /// failed.
    pub fn head(&self) -> Arc<RangeRequest> {
        let mut heads = self.bucket.heads.lock();
        heads.retain(|(_, head)| !head.has_failed());
        if let Some((_, head)) = heads.iter().find(|(key, _)| *key == self.key) {
            return head.clone();
        }
        let head = self.request(0..HEAD_BYTES.min(self.version.bytes));
        heads.truncate(HEADS_KEPT - 1);
        heads.push_front((self.key.clone(), head.clone()));
        head
    }

    /// Starts to fetch exactly `range`, which must lie inside the object.
    pub fn request(&self, range: Range<u64>) -> Arc<RangeRequest> {
        let (version, name) = (self.version.clone(), self.name());
        let end = range.end;
        let starts = range.clone().step_by(PIECE_BYTES as usize);
        let pending = self.bucket.start(&self.key, |store, key| async move {
            let piece = async |start: u64| {
                let options = GetOptions::new().with_range(Some(start..end.min(start + PIECE_BYTES)));
                let answer = store.get_opts(&key, options).await?;
                if let Some(compression) = compression_of(&answer, &name) {
                    return Err(refusal(format!(
                        "its Content-Encoding is {compression}, and the first file of its table has none. \
                         Store all the files alike"
                    )));
                }
                if !ObjectVersion::of(&answer.meta).matches(&version) {
                    return Ok(None);
                }
                // If the server has stated no length, nothing else would notice that its answer was cut short.
                let wanted = answer.range.end - answer.range.start;
                match answer.bytes().await? {
                    bytes if bytes.len() as u64 == wanted => Ok(Some(bytes)),
                    bytes => {
                        Err(refusal(format!("the server sent {} bytes of a range of {wanted}", bytes.len())))
                    }
                }
            };
            let requests: Vec<_> = starts.map(piece).collect();
            let pieces: Vec<_> =
                futures::stream::iter(requests).buffered(PIECES_AT_ONCE).try_collect().await?;
            Ok(pieces.into_iter().collect::<Option<Vec<Bytes>>>().map(|pieces| match &pieces[..] {
                [only] => only.clone(),
                several => several.concat().into(),
            }))
        });
        Arc::new(RangeRequest {
            range,
            pending: Mutex::new(pending),
            outcome: OnceLock::new(),
            name: self.name(),
        })
    }
}
