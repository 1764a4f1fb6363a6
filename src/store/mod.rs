//! Blocking access to object stores (S3, GCS and Azure) and to web servers.
//!
//! The `object_store` crate is async, and its callers here are plain threads. So each [`Bucket`] runs its
//! requests on a small runtime of its own, and a caller starts a request and waits for it later.

mod download;
mod object;
mod reader;
mod upload;

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{ClientConfigKey, ClientOptions, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;

pub(crate) use download::Downloader;
pub(crate) use object::{Object, ObjectVersion, RangeRequest};
pub(crate) use reader::RangeReader;
pub(crate) use upload::{Upload, Uploaded};

use crate::error::{Error, Result};
use crate::exec::IoRuntime;
use crate::exec::cancel::{CancellationToken, DropGuard, receive, until_cancelled};

/// The most threads in a bucket's runtime. They are enough to decrypt several gigabytes a second.
const MAX_THREADS: usize = 4;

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

fn runtime() -> Result<Arc<IoRuntime>> {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
    let stack_bytes = 2 << 20;
    IoRuntime::new(threads, stack_bytes).map(Arc::new)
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
    /// The same store, for multipart uploads. `None` for a web server, which is only read.
    uploads: Option<Arc<dyn MultipartStore>>,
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
    /// Returns the bucket of `url`, and the key within it. The key is taken as it is written, with no
    /// percent-decoding. Credentials come from the environment.
    pub fn connect(url: &str) -> Result<(Arc<Self>, String)> {
        fn with_uploads<S: ObjectStore + MultipartStore>(
            store: S,
        ) -> (Arc<dyn ObjectStore>, Option<Arc<dyn MultipartStore>>) {
            let store = Arc::new(store);
            (store.clone(), Some(store))
        }
        let (scheme, rest) = url.split_once("://").expect("a URL");
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let mut root = format!("{scheme}://{bucket}");
        let mut key = key.trim_end_matches('/');
        // Plain HTTP is used only where the user has written such an address.
        let built = match scheme {
            "s3" | "s3a" => {
                AmazonS3Builder::from_env().with_url(&root).with_allow_http(true).build().map(with_uploads)
            }
            "az" | "abfs" | "abfss" => MicrosoftAzureBuilder::from_env()
                .with_url(&root)
                .with_allow_http(true)
                .build()
                .map(with_uploads),
            "gs" => {
                let allow_http = object_store::gcp::GoogleConfigKey::Client(ClientConfigKey::AllowHttp);
                GoogleCloudStorageBuilder::from_env()
                    .with_url(&root)
                    .with_config(allow_http, "true")
                    .build()
                    .map(with_uploads)
            }
            "http" | "https" => {
                root = url.to_owned();
                key = "";
                // The timeout is long because a server with no range requests sends the whole file in one
                // answer.
                let options =
                    ClientOptions::new().with_allow_http(true).with_timeout(Duration::from_secs(3600));
                let store = HttpBuilder::new().with_url(url).with_client_options(options).build();
                store.map(|store| (Arc::new(store) as _, None))
            }
            _ => {
                return Err(Error::io_message(
                    url,
                    "an address must start with s3://, gs://, az://, http:// or https://",
                ));
            }
        };
        let (store, uploads) = built.map_err(|cause| Error::io(url, cause))?;
        let runtime = runtime()?;
        Ok((Arc::new(Self { root, store, uploads, runtime, heads: Mutex::default() }), key.to_owned()))
    }

    /// The client itself, for a library that makes its own requests.
    pub fn store(&self) -> Arc<dyn ObjectStore> {
        self.store.clone()
    }

    pub fn is_web(&self) -> bool {
        self.uploads.is_none()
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
        let (sender, receiver) = mpsc::channel();
        let name = self.name(key);
        let query = self.root.split_once('?').map(|(_, query)| format!("?{query}"));
        let request = Key::parse(key).map(|key| request(self.store.clone(), key));
        let outcome = async move {
            async { request?.await }.await.map_err(|cause: object_store::Error| {
                match query {
                    // A URL's query may be a secret, so an error that quotes it is not kept as the source.
                    Some(query) => Error::io_message(name, cause.to_string().replace(&query, "")),
                    None => Error::io(name, cause),
                }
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

    fn object(self: &Arc<Self>, meta: ObjectMeta) -> Object {
        Object::new(self.clone(), meta.location.to_string(), ObjectVersion::of(&meta))
    }

    /// The object with exactly this key, if there is one.
    pub fn find(self: &Arc<Self>, key: &str) -> Result<Option<Object>> {
        if key.is_empty() {
            return Ok(None);
        }
        let found = self.start(key, |store, key| async move {
            match store.head(&key).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                other => other.map(Some),
            }
        });
        Ok(found.wait()?.map(|meta| self.object(meta)))
    }

    /// A web server's file, or `None` if it cannot be read in ranges. This asks for the first byte and does
    /// not use HEAD, because a signed URL allows only GET.
    pub fn find_on_web(self: &Arc<Self>) -> Result<Option<Object>> {
        let found = self.start("", |store, key| async move {
            match store.get_opts(&key, GetOptions::new().with_range(Some(0..1))).await {
                Err(object_store::Error::NotSupported { .. }) => Ok(None),
                other => other.map(|answer| Some(answer.meta)),
            }
        });
        Ok(found.wait()?.map(|meta| self.object(meta)))
    }

    /// Every object under the folder `prefix`, at any depth.
    pub fn list(self: &Arc<Self>, prefix: &str) -> Result<Vec<Object>> {
        let listed = self.start(prefix, |store, prefix| store.list(Some(&prefix)).try_collect::<Vec<_>>());
        Ok(listed.wait()?.into_iter().map(|meta| self.object(meta)).collect())
    }

    /// Whether any object lies under `key`. A failed listing counts as no, so that a role which may write
    /// but not list can still export.
    pub fn is_folder(&self, key: &str) -> Result<bool> {
        let first = |store: Arc<dyn ObjectStore>, key| async move { Ok(store.list(Some(&key)).next().await) };
        Ok(self.start(key, first).wait()?.is_some_and(|first| first.is_ok()))
    }

    /// Copies a whole object in one request.
    pub fn download(&self, key: &str, mut out: impl Write + Send + 'static) -> Result<()> {
        let copied = self.start(key, |store, key| async move {
            let mut pieces = store.get(&key).await?.into_stream();
            while let Some(piece) = pieces.try_next().await? {
                if let Err(cause) = out.write_all(&piece) {
                    return Ok(Err(cause));
                }
            }
            Ok(Ok(()))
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
