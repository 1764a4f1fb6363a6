//! Multipart uploads. An object is sent in parts, and does not exist until some process completes it. That
//! need not be the process that sent the parts.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use object_store::multipart::PartId;
use serde::{Deserialize, Serialize};

use super::http::ONLY_IF_ABSENT;
use super::{Bucket, PendingRequest};
use crate::error::Result;

const MIN_PART_BYTES: u64 = 8 << 20;
/// S3's limits for one object. R2 also wants all its parts but the last to be of one size.
const MAX_PART_BYTES: u64 = 5 << 30;
const MAX_PARTS: usize = 10_000;
/// How much of one object is being sent at a time, unless a single part is larger.
const BYTES_AT_ONCE: usize = 32 << 20;
const COMPLETIONS_AT_ONCE: usize = 32;

/// The size of the parts for an object that may reach `max_bytes`.
pub(crate) fn part_bytes_for(max_bytes: u64) -> usize {
    max_bytes.div_ceil(MAX_PARTS as u64).clamp(MIN_PART_BYTES, MAX_PART_BYTES) as usize
}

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
    part_bytes: usize,
    finished: bool,
}

impl Bucket {
    pub fn upload(self: &Arc<Self>, key: &str, part_bytes: usize) -> Result<Upload> {
        let uploads = self.cloud();
        let id = self.start(key, |_, key| async move { uploads.create_multipart(&key).await }).wait()?;
        let uploaded = Uploaded { key: key.to_owned(), id, parts: Vec::new() };
        Ok(Upload {
            bucket: self.clone(),
            uploaded,
            sending: VecDeque::new(),
            buffer: Vec::new(),
            part_bytes,
            finished: false,
        })
    }

    /// Makes the objects visible. Each appears whole, but they do not all appear at the same moment.
    pub fn complete(&self, objects: &[Uploaded]) -> Result<()> {
        let start = |Uploaded { key, id, parts }: Uploaded| {
            let parts = parts.into_iter().map(|content_id| PartId { content_id }).collect();
            let uploads = self.cloud();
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

    /// Whether [`Self::complete_if_absent`] can be used.
    pub fn has_conditional_completion(&self) -> bool {
        self.root.starts_with("s3")
    }

    /// Makes one object visible, unless its key is taken. Returns whether it did.
    pub fn complete_if_absent(&self, Uploaded { key, id, parts }: Uploaded) -> Result<bool> {
        let (uploads, parts) =
            (self.cloud(), parts.into_iter().map(|content_id| PartId { content_id }).collect());
        let complete = |_, key| async move {
            match ONLY_IF_ABSENT.scope((), uploads.complete_multipart(&key, &id, parts)).await {
                // The crate does not tell this status from others here.
                Err(refusal) if refusal.to_string().contains("412 Precondition Failed") => Ok(false),
                other => other.map(|_| true),
            }
        };
        self.start(&key, complete).wait()
    }

    /// Deletes the parts. A failure is ignored: the parts then stay invisible until the bucket's lifecycle
    /// rules remove them.
    pub fn discard(&self, object: &Uploaded) {
        let (uploads, id) = (self.cloud(), object.id.clone());
        let _ =
            self.start(&object.key, |_, key| async move { uploads.abort_multipart(&key, &id).await }).wait();
    }
}

impl Upload {
    fn parts_begun(&self) -> usize {
        self.uploaded.parts.len() + self.sending.len()
    }

    fn send_buffer(&mut self) {
        let uploads = self.bucket.cloud();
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
        let part_bytes = self.part_bytes;
        if self.parts_begun() == MAX_PARTS && !bytes.is_empty() {
            return Err(io::Error::other(format!(
                "an object has at most {MAX_PARTS} parts, which here is {} GB. Export more shards",
                MAX_PARTS * part_bytes / 1_000_000_000
            )));
        }
        let taken = bytes.len().min(part_bytes - self.buffer.len());
        self.buffer.extend_from_slice(&bytes[..taken]);
        if self.buffer.len() == part_bytes {
            self.send_buffer();
            self.wait_until((BYTES_AT_ONCE / part_bytes).max(1)).map_err(io::Error::other)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_parts_hold_any_object_that_s3_can() {
        assert_eq!(part_bytes_for(0), 8 << 20);
        for bytes in [1 << 30, 100 << 30, 5 << 40] {
            assert!(part_bytes_for(bytes) as u64 * MAX_PARTS as u64 >= bytes);
        }
    }
}
