//! An object that is sent in parts, and that does not exist until some process completes it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use object_store::multipart::{MultipartStore, PartId};
use serde::{Deserialize, Serialize};

use super::{Bucket, PendingRequest};
use crate::error::Result;

const PART_BYTES: usize = 8 << 20;
/// S3 takes 10,000 parts, so their size doubles after each thousand.
const PARTS_OF_ONE_SIZE: usize = 1000;
const PARTS_AT_ONCE: usize = 4;

/// All the parts of an object, which the store holds unseen.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Uploaded {
    key: String,
    id: String,
    parts: Vec<String>,
}

/// Dropping it before `finish` discards the parts.
pub(crate) struct Upload {
    bucket: Arc<Bucket>,
    uploaded: Uploaded,
    sending: VecDeque<PendingRequest<PartId>>,
    buffer: Vec<u8>,
    finished: bool,
}

impl Bucket {
    fn uploads(&self) -> Arc<dyn MultipartStore> {
        self.uploads.clone().expect("nothing is written to a web server")
    }

    pub fn upload(self: &Arc<Self>, key: &str) -> Result<Upload> {
        let uploads = self.uploads();
        let id = self.start(key, |_, key| async move { uploads.create_multipart(&key).await }).wait()?;
        let uploaded = Uploaded { key: key.to_owned(), id, parts: Vec::new() };
        Ok(Upload {
            bucket: self.clone(),
            uploaded,
            sending: VecDeque::new(),
            buffer: Vec::new(),
            finished: false,
        })
    }

    /// Makes the objects appear.
    pub fn complete(&self, objects: &[Uploaded]) -> Result<()> {
        let start = |Uploaded { key, id, parts }: Uploaded| {
            let parts = parts.into_iter().map(|content_id| PartId { content_id }).collect();
            let uploads = self.uploads();
            self.start(&key, |_, key| async move { uploads.complete_multipart(&key, &id, parts).await })
        };
        objects.chunks(32).try_for_each(|some| {
            let started: Vec<_> = some.iter().cloned().map(start).collect();
            started.iter().try_for_each(|pending| pending.wait().map(drop))
        })
    }

    /// If this fails, the parts stay unseen, until the bucket's own rules remove them.
    pub fn discard(&self, object: &Uploaded) {
        let (uploads, id) = (self.uploads(), object.id.clone());
        let _ =
            self.start(&object.key, |_, key| async move { uploads.abort_multipart(&key, &id).await }).wait();
    }
}

impl Upload {
    fn parts_begun(&self) -> usize {
        self.uploaded.parts.len() + self.sending.len()
    }

    fn send_buffer(&mut self) {
        let (uploads, id, index) = (self.bucket.uploads(), self.uploaded.id.clone(), self.parts_begun());
        let part = std::mem::take(&mut self.buffer).into();
        let send = |_, key| async move { uploads.put_part(&key, &id, index, part).await };
        self.sending.push_back(self.bucket.start(&self.uploaded.key, send));
    }

    fn wait_until(&mut self, max_sending: usize) -> Result<()> {
        while self.sending.len() > max_sending {
            self.uploaded.parts.push(self.sending[0].wait()?.content_id);
            self.sending.pop_front();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Uploaded> {
        if !self.buffer.is_empty() {
            self.send_buffer();
        }
        self.wait_until(0)?;
        self.finished = true;
        Ok(std::mem::take(&mut self.uploaded))
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let part_bytes = PART_BYTES << (self.parts_begun() / PARTS_OF_ONE_SIZE);
        let taken = bytes.len().min(part_bytes - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        if self.buffer.len() == part_bytes {
            self.send_buffer();
            self.wait_until(PARTS_AT_ONCE).map_err(io::Error::other)?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.finished {
            self.sending.clear();
            self.bucket.discard(&self.uploaded);
        }
    }
}
