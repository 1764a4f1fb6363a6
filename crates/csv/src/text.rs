//! A buffer of text with a margin on each side, so that kernels can load whole vectors.

use std::io::{self, Read};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

/// Offsets count from the start of the front margin, which is made of line ends.
pub(crate) const MARGIN: usize = 64;

/// Larger buffers come from rare long rows, and are not worth keeping.
const MAX_POOLED_BYTES: usize = 16 << 20;

/// Buffers that finished chunks have given back. Fresh pages cost more than the read that fills them.
#[derive(Clone, Default)]
pub struct BufferPool(Arc<Mutex<Vec<IdleBuffer>>>);

/// With the thread that had it last.
type IdleBuffer = (ThreadId, Vec<u8>);

impl BufferPool {
    /// This thread's own if there is one, because that is in its core's cache.
    fn take(&self) -> Option<Vec<u8>> {
        let (mut buffers, me) = (self.0.lock(), thread::current().id());
        let at = buffers.iter().rposition(|(last, _)| *last == me).or(buffers.len().checked_sub(1))?;
        Some(buffers.remove(at).1)
    }
}

pub(crate) struct PaddedText {
    /// Always at least `end + MARGIN` long. Past `end` it holds stale bytes.
    bytes: Vec<u8>,
    end: usize,
    buffers: BufferPool,
}

impl PaddedText {
    pub fn new(buffers: &BufferPool) -> Self {
        let spare = buffers.take();
        Self {
            bytes: spare.unwrap_or_else(|| vec![b'\n'; 2 * MARGIN]),
            end: MARGIN,
            buffers: buffers.clone(),
        }
    }

    /// The text with both margins.
    #[inline]
    pub fn padded(&self) -> &[u8] {
        &self.bytes[..self.end + MARGIN]
    }

    pub fn content(&self) -> &[u8] {
        &self.bytes[MARGIN..self.end]
    }

    pub fn content_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[MARGIN..self.end]
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.end
    }

    fn room(&mut self, bytes: usize) -> &mut [u8] {
        let needed = self.end + bytes + MARGIN;
        if self.bytes.len() < needed {
            self.bytes.resize(needed, 0);
        }
        &mut self.bytes[self.end..][..bytes]
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    /// Appends up to `most` bytes, and returns how many. Zero means that the input has ended.
    pub fn read_from(&mut self, input: &mut dyn Read, most: usize) -> io::Result<usize> {
        loop {
            match input.read(self.room(most)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
                Ok(read) => {
                    self.end += read;
                    return Ok(read);
                }
            }
        }
    }

    /// Moves everything from offset `at` into one of `spares`.
    pub fn split_off(&mut self, at: usize, buffers: &BufferPool) -> Self {
        let mut rest = Self::new(buffers);
        rest.append(&self.bytes[at..self.end]);
        self.end = at;
        rest
    }
}

impl Drop for PaddedText {
    fn drop(&mut self) {
        if self.bytes.len() <= MAX_POOLED_BYTES {
            self.buffers.0.lock().push((thread::current().id(), std::mem::take(&mut self.bytes)));
        }
    }
}
