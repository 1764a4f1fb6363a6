//! Maps a cache file into memory, so that Arrow arrays can point straight into it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::Buffer;
use memmap2::{Advice, Mmap};

/// A read-only memory map of a whole file. Its clones and buffers keep it mapped.
#[derive(Clone)]
pub(super) struct Mapping(Arc<Mmap>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: colfeed never changes an entry once it is written: it replaces or unlinks it.
        // Against other programs, `CacheFile::check` looks at the file before every batch.
        let map = unsafe { Mmap::map(file) }?;
        // Shuffled rows are read at random, so the kernel's read-ahead would only push useful pages out of
        // memory.
        map.advise(Advice::Random)?;
        Ok(Self(Arc::new(map)))
    }

    pub fn buffer(&self) -> Buffer {
        bytes::Bytes::from_owner(self.clone()).into()
    }

    /// Hints that the kernel should start reading `bytes` from disk. Bytes outside the map are ignored.
    pub fn will_need(&self, bytes: &[u8]) {
        let Range { start, end } = self.0.as_ptr_range();
        if (start..end).contains(&bytes.as_ptr()) {
            let _ = self.0.advise_range(Advice::WillNeed, bytes.as_ptr().addr() - start.addr(), bytes.len());
        }
    }
}
