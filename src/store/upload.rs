//! Multipart uploads. An object is sent in parts, and does not exist until some process completes it. That
//! need not be the process that sent the parts.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use object_store::multipart::{MultipartStore, PartId};
use serde::{Deserialize, Serialize};

use super::{Bucket, PendingRequest};
use crate::error::Result;

const PART_BYTES: usize = 8 << 20;
/// S3 takes at most 10,000 parts for an object, so the size of a part doubles after this many.
const PARTS_OF_ONE_SIZE: usize = 1000;
const PARTS_AT_ONCE: usize = 4;
const COMPLETIONS_AT_ONCE: usize = 32;

/// The parts of an object that the store has received, and that no reader can see yet. Pass it to
/// [`Bucket::complete`] or [`Bucket::discard`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Uploaded {
    key: String,
    /// The store's id for the upload.
    id: String,
    /// The store's id for each part, in order.
    parts: Vec<String>,
}

/// A writer that sends its bytes as the parts of an object. Dropping it before [`Self::finish`] discards
/// the parts.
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

    /// Makes the objects visible. Each appears whole, but they do not all appear at the same moment.
    pub fn complete(&self, objects: &[Uploaded]) -> Result<()> {
        let start = |Uploaded { key, id, parts }: Uploaded| {
            let parts = parts.into_iter().map(|content_id| PartId { content_id }).collect();
            let uploads = self.uploads();
            self.start(&key, |_, key| async move { uploads.complete_multipart(&key, &id, parts).await })
        };
        for group in objects.chunks(COMPLETIONS_AT_ONCE) {
            let started: Vec<_> = group.iter().cloned().map(start).collect();
            for pending in &started {
                pending.wait()?;
            }
        }
        Ok(())
    }

    /// Deletes the parts. A failure is ignored: the parts then stay invisible until the bucket's lifecycle
    /// rules remove them.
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
        let uploads = self.bucket.uploads();
        let id = self.uploaded.id.clone();
        let index = self.parts_begun();
        let part = std::mem::take(&mut self.buffer).into();
        let send = |_, key| async move { uploads.put_part(&key, &id, index, part).await };
        self.sending.push_back(self.bucket.start(&self.uploaded.key, send));
    }

    /// Waits for the oldest parts, until at most `max_sending` are still being sent.
    fn wait_until(&mut self, max_sending: usize) -> Result<()> {
        while self.sending.len() > max_sending {
            self.uploaded.parts.push(self.sending[0].wait()?.content_id);
            self.sending.pop_front();
        }
        Ok(())
    }

    /// Sends the last part and waits for all of them. The object is not visible yet.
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
