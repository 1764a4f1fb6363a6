//! Writes and reads the file of one cache entry.
//!
//! The file is a series of *blocks*, then a table of contents in JSON, then a trailer with the length and the
//! checksum of that JSON. A block is an Arrow IPC stream of one batch. Workers write the blocks at the same
//! time, so they stand in any order. The table of contents lists them in the order of their rows, each with
//! its byte range and checksum, so that any one can be checked and decoded by itself. The base rows of
//! windows (see `late`) are in blocks of their own.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::DiskCache;
use super::mapping::Mapping;
use crate::error::{Error, Result};
use crate::exec::WarningKind;

pub(in crate::loader) const FORMAT_VERSION: u32 = 3;
/// Each block starts at a multiple of this, so that its buffers are aligned when the file is mapped.
const BLOCK_ALIGNMENT: u64 = 64;
/// The trailer is two little-endian `u64`s.
const TRAILER_BYTES: u64 = 16;

/// An entry's table of contents.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::loader) struct CacheContents {
    version: u32,
    /// The query's text, to show in a listing of the cache.
    pub query: String,
    pub rows: u64,
    /// The warnings of the run that built the entry. They are repeated to each loader that uses it, since
    /// that loader never scans the input.
    pub warnings: Vec<(WarningKind, String)>,
    pub skipped_rows: u64,
    /// The name of the file that holds the query's fit, which is kept for as long as some entry names it.
    pub fit_file: Option<String>,
    /// Describes the late columns that the rows were stored for.
    pub late_columns: String,
    /// For each set of base rows, the block that has the first row of each partition, and then those of the
    /// rows.
    pub bases: Vec<Vec<BlockEntry>>,
    blocks: Vec<BlockEntry>,
}

/// One block's byte range in the file, its number of rows, and the checksum of its bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(in crate::loader) struct BlockEntry {
    start: u64,
    end: u64,
    rows: u64,
    checksum: u64,
}

/// Writes to a file from a given offset on, and hashes the bytes on their way. With no file it only counts
/// them.
struct BlockWriter<'a> {
    file: Option<&'a File>,
    offset: u64,
    checksum: Xxh3Default,
}

impl Write for BlockWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(file) = self.file {
            file.write_all_at(bytes, self.offset)?;
            self.checksum.update(bytes);
        }
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The file of an entry that is being built.
pub(in crate::loader) struct CacheWriter<'a> {
    file: &'a File,
    cache: &'a DiskCache,
}

impl<'a> CacheWriter<'a> {
    pub(super) fn new(file: &'a File, cache: &'a DiskCache) -> Self {
        Self { file, cache }
    }

    /// Discards all that has been written, for one run of the query to fill the file.
    pub fn start(&self) -> Result<Arc<BlockSink>> {
        let file = self.file.set_len(0).and_then(|()| self.file.try_clone());
        let file = file.map_err(|cause| self.cache.failed(cause))?;
        Ok(Arc::new(BlockSink { file, cache: self.cache.clone(), end: AtomicU64::new(0) }))
    }
}

/// Takes an entry's blocks from any thread. The file is not valid until [`Self::finish`] has returned.
pub(in crate::loader) struct BlockSink {
    file: File,
    cache: DiskCache,
    /// Where the next block goes.
    end: AtomicU64,
}

impl BlockSink {
    pub fn write(&self, batch: &RecordBatch) -> Result<BlockEntry> {
        // Arrow hands the writer the batch's own buffers, so a first pass to find the size copies nothing.
        let encode = |file, offset| -> Result<BlockWriter, ArrowError> {
            let writer = BlockWriter { file, offset, checksum: Xxh3Default::new() };
            let mut stream = StreamWriter::try_new_buffered(writer, batch.schema_ref())?;
            stream.write(batch)?;
            Ok(stream.into_inner()?.into_inner().map_err(io::IntoInnerError::into_error)?)
        };
        let failed = |cause| self.cache.failed(cause);
        let bytes = encode(None, 0).map_err(failed)?.offset;
        self.cache.make_room(bytes)?;
        let start = self.end.fetch_add(bytes.next_multiple_of(BLOCK_ALIGNMENT), Ordering::Relaxed);
        let written = encode(Some(&self.file), start).map_err(failed)?;
        Ok(BlockEntry {
            start,
            end: written.offset,
            rows: batch.num_rows() as u64,
            checksum: written.checksum.digest(),
        })
    }

    /// Writes the table of contents and the trailer. `blocks` are in the order of their rows.
    pub fn finish(&self, blocks: Vec<BlockEntry>, contents: CacheContents) -> Result<()> {
        let rows = blocks.iter().map(|block| block.rows).sum();
        let json = serde_json::to_vec(&CacheContents { version: FORMAT_VERSION, rows, blocks, ..contents })
            .expect("plain data");
        let trailer = [json.len() as u64, xxh3_64(&json)].map(u64::to_le_bytes);
        let written = self
            .file
            .write_all_at(&[&json, trailer.as_flattened()].concat(), self.end.load(Ordering::Relaxed));
        written.map_err(|cause| self.cache.failed(cause))
    }
}

impl CacheContents {
    pub fn new(
        query: String,
        warnings: Vec<(WarningKind, String)>,
        skipped_rows: u64,
        fit_file: Option<String>,
    ) -> Self {
        Self { query, warnings, skipped_rows, fit_file, ..Self::default() }
    }

    pub fn rows_by_block(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().map(|block| block.rows)
    }
}

/// Reads the table of contents. Returns `None` unless the file is complete and of this format version.
pub(super) fn read_contents(file: &File) -> Option<CacheContents> {
    let mut trailer = [[0; 8]; 2];
    let json_end = file.metadata().ok()?.len().checked_sub(TRAILER_BYTES)?;
    file.read_exact_at(trailer.as_flattened_mut(), json_end).ok()?;
    let [length, checksum] = trailer.map(u64::from_le_bytes);
    // A damaged trailer must not cause a huge allocation.
    if length >= 1 << 30 {
        return None;
    }
    let json_start = json_end.checked_sub(length)?;
    let mut json = vec![0; length as usize];
    file.read_exact_at(&mut json, json_start).ok()?;
    let contents: CacheContents = serde_json::from_slice(&json).ok()?;
    let is_valid = xxh3_64(&json) == checksum
        && contents.version == FORMAT_VERSION
        && contents.blocks.iter().chain(contents.bases.iter().flatten()).all(|block| block.end <= json_start);
    is_valid.then_some(contents)
}

/// An open entry. Its file holds a shared lock, so the entry cannot be evicted while this value lives.
pub(in crate::loader) struct CacheFile {
    pub contents: CacheContents,
    file: File,
    /// The file's metadata when it was opened.
    opened: Metadata,
    /// `None` for a temporary file, which has no name.
    path: Option<PathBuf>,
    mapping: Mapping,
    bytes: Buffer,
    /// Whether this process has just written the file, in which case the blocks' checksums are not verified.
    fresh: bool,
}

impl CacheFile {
    /// Returns `None` if the file is not a valid entry, or cannot be mapped.
    pub(super) fn open(file: File, path: Option<PathBuf>, fresh: bool) -> Option<Self> {
        let opened = file.metadata().ok()?;
        let contents = read_contents(&file)?;
        let mapping = Mapping::new(&file).ok()?;
        Some(Self { contents, file, opened, path, bytes: mapping.buffer(), mapping, fresh })
    }

    /// Fails if another program has changed the file. Call it before reading rows: touching a mapped page
    /// that has been truncated away would kill the process.
    pub fn check(&self) -> Result<()> {
        let same = |now: Metadata| {
            now.len() == self.opened.len() && now.modified().ok() == self.opened.modified().ok()
        };
        if self.file.metadata().is_ok_and(same) { Ok(()) } else { Err(self.damaged()) }
    }

    pub fn will_need(&self, bytes: &[u8]) {
        self.mapping.will_need(bytes);
    }

    /// Verifies and decodes the batch at `index`. Its buffers point into the mapped file.
    pub fn batch(&self, index: usize) -> Result<RecordBatch> {
        self.block(&self.contents.blocks[index])
    }

    pub fn block(&self, block: &BlockEntry) -> Result<RecordBatch> {
        let mut bytes =
            self.bytes.slice_with_length(block.start as usize, (block.end - block.start) as usize);
        if !self.fresh {
            self.will_need(&bytes);
            if xxh3_64(&bytes) != block.checksum {
                return Err(self.damaged());
            }
        }
        StreamDecoder::new().decode(&mut bytes).ok().flatten().ok_or_else(|| self.damaged())
    }

    /// Removes the damaged entry, unless another process has replaced it already, and returns the error to
    /// report. The error is restartable, since the next attempt builds the entry again.
    pub fn damaged(&self) -> Error {
        if let Some(path) = &self.path
            && fs::metadata(path).is_ok_and(|now| now.ino() == self.opened.ino())
        {
            let _ = fs::remove_file(path);
        }
        let name = self.path.as_ref().map_or("a temporary file".into(), |path| path.to_string_lossy());
        Error::io_message(name, "the cache entry is damaged").restartable()
    }
}
