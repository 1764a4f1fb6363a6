//! Downloads many small objects, each of them whole, over connections that they share.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use object_store::client::{HttpClient, HttpConnector};
use object_store::{ClientOptions, ObjectStoreExt};

use super::connect::{runtime, web_options};
use super::encoding::{copy_decoded, refusal};
use super::http::Connector;
use super::{Bucket, PendingRequest, without_query};
use crate::error::{Error, Result};
use crate::exec::IoRuntime;

/// How many requests one call has under way.
const MAX_REQUESTS: usize = 32;

/// Gives the store of every web address the same client.
#[derive(Clone, Debug)]
struct SharedClient(HttpClient);

impl HttpConnector for SharedClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

#[derive(Default)]
struct Connections {
    /// The process that made them.
    process: u32,
    /// By the bucket's URL.
    buckets: HashMap<String, Arc<Bucket>>,
    web: Option<(SharedClient, Arc<IoRuntime>)>,
}

impl Connections {
    /// Their threads are gone in a forked child, so there they can be neither used nor dropped.
    fn forget_if_inherited(&mut self) {
        let process = std::process::id();
        if self.process != process {
            std::mem::forget(std::mem::replace(self, Self { process, ..Self::default() }));
        }
    }

    fn bucket_of<'u>(&mut self, url: &'u str) -> Result<(Arc<Bucket>, &'u str)> {
        self.forget_if_inherited();
        let (scheme, rest) = url.split_once("://").expect("a URL");
        if matches!(scheme, "http" | "https") {
            return Ok((self.web_file(url)?, ""));
        }
        let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
        let root = format!("{scheme}://{name}");
        if !self.buckets.contains_key(&root) {
            self.buckets.insert(root.clone(), Bucket::connect(&root)?.0);
        }
        Ok((self.buckets[&root].clone(), key.trim_matches('/')))
    }

    fn web_file(&mut self, url: &str) -> Result<Arc<Bucket>> {
        let name = without_query(url);
        let (client, runtime) = match &self.web {
            Some(web) => web,
            None => {
                let client = Connector::default().connect(&web_options());
                self.web.insert((SharedClient(client.map_err(|cause| Error::io(name, cause))?), runtime()?))
            }
        };
        Bucket::on_web(url, client.clone(), runtime.clone())
    }
}

struct LimitedBuffer {
    bytes: Vec<u8>,
    max_bytes: u64,
}

impl LimitedBuffer {
    fn check(&self, size: u64) -> io::Result<()> {
        match size <= self.max_bytes {
            true => Ok(()),
            false => Err(io::Error::other(format!("it has more than the limit of {} bytes", self.max_bytes))),
        }
    }
}

impl Write for LimitedBuffer {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.check((self.bytes.len() + piece.len()) as u64)?;
        self.bytes.write(piece)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// It connects to a bucket or a server when it is first asked for an object there.
#[derive(Default)]
pub(crate) struct Downloader(Mutex<Connections>);

impl Downloader {
    fn start(&self, url: &str, max_bytes: u64) -> Result<PendingRequest<Bytes>> {
        let (bucket, key) = self.0.lock().expect("nothing panics with it").bucket_of(url)?;
        let name = bucket.name(key);
        Ok(bucket.start(key, |store, key| async move {
            let answer = store.get(&key).await?;
            let mut content = LimitedBuffer { bytes: Vec::new(), max_bytes };
            // The stated size saves a download, but a server need not state one.
            content.check(answer.meta.size).map_err(|cause| refusal(cause.to_string()))?;
            copy_decoded(answer, &name, &mut content).await?.map_err(|cause| refusal(cause.to_string()))?;
            Ok(content.bytes.into())
        }))
    }

    /// What each of `urls` gives, in order. The call itself fails only if the run is cancelled.
    pub fn get_all(&self, urls: &[&str], max_bytes: u64) -> Result<Vec<Result<Bytes>>> {
        let (mut unstarted, mut pending, mut results) = (urls.iter(), VecDeque::new(), Vec::new());
        loop {
            let room = MAX_REQUESTS - pending.len();
            pending.extend(unstarted.by_ref().take(room).map(|url| self.start(url, max_bytes)));
            let Some(oldest) = pending.pop_front() else {
                return Ok(results);
            };
            results.push(match oldest {
                Ok(request) => request.outcome()?,
                Err(error) => Err(error),
            });
        }
    }
}

impl Drop for Downloader {
    fn drop(&mut self) {
        self.0.get_mut().expect("nothing panics with it").forget_if_inherited();
    }
}
