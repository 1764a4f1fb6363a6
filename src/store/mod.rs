//! Blocking access to object stores (S3, GCS and Azure) and to web servers.
//!
//! The `object_store` crate is async, and its callers here are plain threads. So each [`Bucket`] runs its
//! requests on a small runtime of its own, and a caller starts a request and waits for it later.

mod connect;
mod download;
mod encoding;
mod http;
mod list;
mod object;
mod reader;
mod upload;

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;

use connect::CloudStore;
pub(crate) use download::Downloader;
pub(crate) use list::{Depth, Listed, as_prefix};
pub(crate) use object::{Object, ObjectVersion, RangeRequest};
pub(crate) use reader::RangeReader;
pub(crate) use upload::{Upload, Uploaded, part_bytes_for};

use crate::error::{Error, Result};
use crate::exec::IoRuntime;
use crate::exec::cancel::{CancellationToken, DropGuard, receive, until_cancelled};

const ODD_KEY: &str = "a key with // in it, or with a part that is . or .., cannot be reached. Rename the object, \
                       or leave it out with a pattern";

/// Whether `path` names something other than a local file.
pub(crate) fn is_url(path: &str) -> bool {
    let is_scheme =
        |scheme: &str| !scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric());
    path.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme) && scheme != "file")
}

/// `path` as messages show it. A web address loses its query, which may hold a secret.
pub(crate) fn without_query(path: &str) -> &str {
    let is_web = path.starts_with("http://") || path.starts_with("https://");
    if is_web { path.split(['?', '#']).next().unwrap_or_default() } else { path }
}

/// The path of `key` relative to `folder`. The key must lie under that folder.
pub(crate) fn relative_key<'a>(folder: &str, key: &'a str) -> &'a str {
    key[folder.len()..].trim_start_matches('/')
}

/// A connection to one bucket. A file on a web server counts as a bucket with a single object, whose key is
/// empty.
pub(crate) struct Bucket {
    /// The bucket's URL, or the whole URL of a file on a web server.
    root: String,
    store: Arc<dyn ObjectStore>,
    /// The same store, for listings and uploads. `None` for a web server, which is only read.
    cloud: Option<Arc<dyn CloudStore>>,
    /// What the user should know about the credentials. It is added to each error.
    pub advice: Option<&'static str>,
    runtime: Arc<IoRuntime>,
    /// The requests for the first bytes of some objects, by key, with the newest first. See
    /// [`Object::head`].
    heads: Mutex<VecDeque<(String, Arc<RangeRequest>)>>,
}

/// A request under way. Dropping it cancels it.
struct PendingRequest<T> {
    reply: mpsc::Receiver<Result<T>>,
    _cancel_on_drop: DropGuard,
}

impl<T> PendingRequest<T> {
    fn wait(&self) -> Result<T> {
        self.outcome()?
    }

    /// The outer error means that the wait was interrupted, and the inner one that the request failed.
    fn outcome(&self) -> Result<Result<T>> {
        receive(&self.reply)?.ok_or_else(|| Error::io_message("a request", "its task stopped"))
    }
}

impl Bucket {
    /// The client itself, for a library that makes its own requests.
    pub fn store(&self) -> Arc<dyn ObjectStore> {
        self.store.clone()
    }

    pub fn is_web(&self) -> bool {
        self.cloud.is_none()
    }

    fn cloud(&self) -> Arc<dyn CloudStore> {
        self.cloud.clone().expect("a web server is neither listed nor written to")
    }

    pub fn url(&self, key: &str) -> String {
        if key.is_empty() { self.root.clone() } else { format!("{}/{key}", self.root) }
    }

    /// An object's URL as messages show it.
    pub fn name(&self, key: &str) -> String {
        without_query(&self.url(key)).to_owned()
    }

    /// Starts `request` for `key` on the bucket's runtime, and returns at once. An error will name the
    /// object.
    fn start<T, F>(
        &self,
        key: &str,
        request: impl FnOnce(Arc<dyn ObjectStore>, Key) -> F,
    ) -> PendingRequest<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        // `object_store` refuses most such keys, but would take a leading slash off, and reach another object.
        let is_odd = !key.is_empty() && key.split('/').any(|part| matches!(part, "" | "." | ".."));
        let request = match is_odd {
            true => Err(encoding::refusal(ODD_KEY.to_owned())),
            false => Key::parse(key).map(|key| request(self.store.clone(), key)).map_err(Into::into),
        };
        self.spawn(key, async { request?.await })
    }

    /// Like [`Self::start`], for a request that needs `key` only for its error.
    fn spawn<T: Send + 'static>(
        &self,
        key: &str,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> PendingRequest<T> {
        let (sender, receiver) = mpsc::channel();
        let (name, advice) = (self.name(key), self.advice);
        let query = self.root.split_once('?').map(|(_, query)| format!("?{query}"));
        let outcome = async move {
            request.await.map_err(|cause| match (query, advice) {
                // A URL's query may be a secret, so an error that quotes it is not kept as the source.
                (Some(query), _) => Error::io_message(name, cause.to_string().replace(&query, "")),
                (_, Some(advice)) => Error::io_message(name, format!("{cause}. {advice}")),
                _ => Error::io(name, cause),
            })
        };
        let token = CancellationToken::new();
        let pending = PendingRequest { reply: receiver, _cancel_on_drop: token.clone().drop_guard() };
        self.runtime.spawn(async move {
            // An error in sending means only that nobody waits any more.
            let _ = sender.send(until_cancelled(token, outcome).await);
        });
        pending
    }

    /// The object with exactly this key, if there is one.
    pub fn find(self: &Arc<Self>, key: &str) -> Result<Option<Object>> {
        self.find_if_allowed(key)?.map_err(|cause| Error::io(self.name(key), cause))
    }

    /// Like [`Self::find`]. The inner error is the store's refusal to say. S3 refuses for an absent object too,
    /// unless the role may list the bucket.
    pub fn find_if_allowed(self: &Arc<Self>, key: &str) -> Result<object_store::Result<Option<Object>>> {
        if key.is_empty() {
            return Ok(Ok(None));
        }
        let (bucket, has_advice) = (self.clone(), self.advice.is_some());
        let found = self.start(key, |store, key| async move {
            match store.get_opts(&key, GetOptions::new().with_head(true)).await {
                Err(object_store::Error::NotFound { .. }) => Ok(Ok(None)),
                Err(refusal @ object_store::Error::PermissionDenied { .. }) if !has_advice => {
                    Ok(Err(refusal))
                }
                other => other.map(|answer| Ok(Some(Object::answering(bucket, &answer)))),
            }
        });
        found.wait()
    }

    /// A web server's file, or `None` if it cannot be read in ranges. This asks for the first byte and does
    /// not use HEAD, because a signed URL allows only GET.
    pub fn find_on_web(self: &Arc<Self>) -> Result<Option<Object>> {
        let bucket = self.clone();
        let found = self.start("", |store, key| async move {
            match store.get_opts(&key, GetOptions::new().with_range(Some(0..1))).await {
                Err(object_store::Error::NotSupported { .. }) => Ok(None),
                other => other.map(|answer| Some(Object::answering(bucket, &answer))),
            }
        });
        found.wait()
    }

    /// Copies a whole object in one request, and undoes its `Content-Encoding`.
    pub fn download(&self, key: &str, out: impl Write + Send + 'static) -> Result<()> {
        let name = self.name(key);
        let copied = self.start(key, |store, key| async move {
            encoding::copy_decoded(store.get(&key).await?, &name, out).await
        });
        copied.wait()?.map_err(|cause| Error::io(format!("cannot copy {}", self.name(key)), cause))
    }

    pub fn put(&self, key: &str, content: impl Into<Bytes>) -> Result<()> {
        let content = content.into().into();
        self.start(key, |store, key| async move { store.put(&key, content).await.map(drop) }).wait()
    }

    pub fn delete(&self, keys: Vec<String>) -> Result<()> {
        let keys = futures::stream::iter(keys).map(|key| Ok(Key::parse(key)?)).boxed();
        self.start("", |store, _| store.delete_stream(keys).try_collect::<Vec<_>>()).wait().map(drop)
    }
}
