//! A buffer of text with a margin on each side, so that kernels can load whole vectors.

use std::io::{self, Read};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

/// The size of each margin. Offsets count from the start of the front margin, so a new text begins at
/// `MARGIN`. The front margin is filled with LFs, so that the first row follows a line end like any other.
pub(crate) const MARGIN: usize = 64;

/// Larger buffers come from rare long rows, and are not worth keeping.
const MAX_POOLED_BYTES: usize = 16 << 20;

/// Text buffers that dropped chunks have given back. They are reused because faulting in fresh pages costs
/// more than the read that fills them. Clones share one pool.
#[derive(Clone, Default)]
pub struct BufferPool(Arc<Mutex<Vec<IdleBuffer>>>);

struct IdleBuffer {
    /// The thread that gave the buffer back.
    last_thread: ThreadId,
    bytes: Vec<u8>,
}

impl BufferPool {
    /// Takes a buffer, preferring one that this thread gave back, which is likely to be in its core's cache.
    fn take(&self) -> Option<Vec<u8>> {
        let mut buffers = self.0.lock();
        let this_thread = thread::current().id();
        let own = buffers.iter().rposition(|buffer| buffer.last_thread == this_thread);
        let at = own.or(buffers.len().checked_sub(1))?;
        Some(buffers.remove(at).bytes)
    }
}

/// Text with [`MARGIN`] readable bytes on each side. Its buffer returns to the pool when it is dropped.
pub(crate) struct PaddedText {
    /// Always at least `end + MARGIN` long. Past `end` it holds stale bytes.
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    buffers: BufferPool,
}

impl PaddedText {
    pub fn new(buffers: &BufferPool) -> Self {
        let spare = buffers.take();
        Self {
            bytes: spare.unwrap_or_else(|| vec![b'\n'; 2 * MARGIN]),
            start: MARGIN,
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
        &self.bytes[self.start..self.end]
    }

    pub fn content_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    /// The offset of the first byte of text.
    #[inline]
    pub fn start(&self) -> usize {
        self.start
    }

    /// Leaves out the text before offset `at`, which must follow a line end or be the start.
    pub fn skip_to(&mut self, at: usize) {
        self.start = at;
    }

    /// Leaves out the text from offset `at` on.
    pub fn truncate(&mut self, at: usize) {
        self.end = at;
    }

    /// The offset just after the last byte of text.
    #[inline]
    pub fn end(&self) -> usize {
        self.end
    }

    /// Makes room for `bytes` more bytes of text, and returns that room. It does not move `end`.
    fn reserve(&mut self, bytes: usize) -> &mut [u8] {
        let needed = self.end + bytes + MARGIN;
        if self.bytes.len() < needed {
            self.bytes.resize(needed, 0);
        }
        &mut self.bytes[self.end..][..bytes]
    }

    pub fn append(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    /// Appends up to `max_bytes`, and returns how many. Zero means that the input has ended.
    pub fn read_from(&mut self, input: &mut dyn Read, max_bytes: usize) -> io::Result<usize> {
        loop {
            match input.read(self.reserve(max_bytes)) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
                Ok(read) => {
                    self.end += read;
                    return Ok(read);
                }
            }
        }
    }

    /// Moves the text from offset `at` on into a buffer from `buffers`, and returns it.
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
            let mut idle = self.buffers.0.lock();
            idle.push(IdleBuffer {
                last_thread: thread::current().id(),
                bytes: std::mem::take(&mut self.bytes),
            });
        }
    }
}
