//! Writes and reads the file of one cache entry.
//!
//! The file is an Arrow IPC stream, then a table of contents in JSON, then a trailer with the length and the
//! checksum of that JSON. A *block* is the part of the stream that holds the schema or one batch. The table
//! of contents gives each block's byte range and checksum, so that any one can be checked and decoded by
//! itself.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::Schema;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::DiskCache;
use super::mapping::Mapping;
use crate::error::{Error, Result};
use crate::exec::WarningKind;

pub(in crate::loader) const FORMAT_VERSION: u32 = 1;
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
    /// The first block is the schema, and each later one is a batch.
    blocks: Vec<BlockEntry>,
}

/// One block's byte range in the file, its number of rows, and the checksum of its bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct BlockEntry {
    start: u64,
    end: u64,
    rows: u64,
    checksum: u64,
}

/// Counts and hashes the bytes on their way to the file.
struct ChecksumWriter<'a> {
    file: io::BufWriter<&'a File>,
    written: u64,
    checksum: Xxh3Default,
}

impl Write for ChecksumWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.checksum.update(bytes);
        self.written += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Writes an entry, one batch at a time. The file is not valid until [`Self::finish`] has returned.
pub(in crate::loader) struct CacheWriter<'a> {
    file: &'a File,
    cache: &'a DiskCache,
    stream: Option<StreamWriter<ChecksumWriter<'a>>>,
    blocks: Vec<BlockEntry>,
}

impl<'a> CacheWriter<'a> {
    pub(super) fn new(file: &'a File, cache: &'a DiskCache) -> Self {
        Self { file, cache, stream: None, blocks: Vec::new() }
    }

    /// Discards all that has been written, so that the query can be run again.
    pub fn reset(&mut self) -> Result<()> {
        self.stream = None;
        self.blocks = Vec::new();
        io::Seek::rewind(&mut self.file)
            .and_then(|()| self.file.set_len(0))
            .map_err(|cause| self.cache.failed(cause))
    }

    /// Returns the IPC stream. The first call starts it, and writes `schema` as the first block.
    fn stream(&mut self, schema: &Schema) -> Result<&mut StreamWriter<ChecksumWriter<'a>>> {
        if self.stream.is_none() {
            let writer = ChecksumWriter {
                file: io::BufWriter::new(self.file),
                written: 0,
                checksum: Xxh3Default::new(),
            };
            self.stream =
                Some(StreamWriter::try_new(writer, schema).map_err(|cause| self.cache.failed(cause))?);
            self.end_block(0);
        }
        Ok(self.stream.as_mut().expect("made above"))
    }

    /// Records all that has been written since the last block as a new block of `rows` rows.
    fn end_block(&mut self, rows: u64) {
        let writer = self.stream.as_mut().expect("a block has been written").get_mut();
        let start = self.blocks.last().map_or(0, |block| block.end);
        self.blocks.push(BlockEntry { start, end: writer.written, rows, checksum: writer.checksum.digest() });
        writer.checksum.reset();
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let cache = self.cache;
        cache.make_room(batch.get_array_memory_size() as u64)?;
        self.stream(batch.schema_ref())?.write(batch).map_err(|cause| cache.failed(cause))?;
        self.end_block(batch.num_rows() as u64);
        Ok(())
    }

    /// Ends the stream, and writes the table of contents and the trailer. With no batches, the entry gets an
    /// empty schema.
    pub fn finish(mut self, mut contents: CacheContents) -> Result<()> {
        let cache = self.cache;
        self.stream(&Schema::empty())?.finish().map_err(|cause| cache.failed(cause))?;
        contents.version = FORMAT_VERSION;
        contents.rows = self.blocks.iter().map(|block| block.rows).sum();
        contents.blocks = std::mem::take(&mut self.blocks);
        let json = serde_json::to_vec(&contents).expect("plain data");
        let trailer = [json.len() as u64, xxh3_64(&json)].map(u64::to_le_bytes);
        let out = self.stream(&Schema::empty())?.get_mut();
        out.write_all(&[&json, trailer.as_flattened()].concat())
            .and_then(|()| out.flush())
            .map_err(|cause| cache.failed(cause))
    }
}

impl CacheContents {
    pub fn new(query: String, warnings: Vec<(WarningKind, String)>, skipped_rows: u64) -> Self {
        Self { query, warnings, skipped_rows, ..Self::default() }
    }

    pub fn rows_by_block(&self) -> impl Iterator<Item = u64> {
        self.blocks[1..].iter().map(|block| block.rows)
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
        && contents.blocks.last()?.end <= json_start;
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
        let mut decoder = StreamDecoder::new();
        let mut batch = None;
        // The decoder needs the schema's block first.
        for block in [self.contents.blocks[0], self.contents.blocks[index + 1]] {
            let mut bytes =
                self.bytes.slice_with_length(block.start as usize, (block.end - block.start) as usize);
            if !self.fresh {
                self.will_need(&bytes);
                if xxh3_64(&bytes) != block.checksum {
                    return Err(self.damaged());
                }
            }
            batch = decoder.decode(&mut bytes).map_err(|_| self.damaged())?;
        }
        batch.ok_or_else(|| self.damaged())
    }

    /// Removes the damaged entry, unless another process has replaced it already, and returns the error to
    /// report. The error is restartable, since the next attempt builds the entry again.
    fn damaged(&self) -> Error {
        if let Some(path) = &self.path
            && fs::metadata(path).is_ok_and(|now| now.ino() == self.opened.ino())
        {
            let _ = fs::remove_file(path);
        }
        let name = self.path.as_ref().map_or("a temporary file".into(), |path| path.to_string_lossy());
        Error::io_message(name, "the cache entry is damaged").restartable()
    }
}
