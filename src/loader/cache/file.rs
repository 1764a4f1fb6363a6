//! One cache entry: an Arrow IPC stream, then a JSON table of contents, its length and its checksum.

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
const TRAILER_BYTES: u64 = 16;

#[derive(Default, Serialize, Deserialize)]
pub(in crate::loader) struct CacheContents {
    version: u32,
    pub query: String,
    pub rows: u64,
    /// What the scan had to say, for those who read the entry and not the file.
    pub warnings: Vec<(WarningKind, String)>,
    pub skipped_rows: u64,
    /// The schema, then each batch.
    blocks: Vec<BlockEntry>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct BlockEntry {
    start: u64,
    end: u64,
    rows: u64,
    checksum: u64,
}

/// Adds up what passes through it.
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

    /// Discards everything, to begin again.
    pub fn reset(&mut self) -> Result<()> {
        (self.stream, self.blocks) = (None, Vec::new());
        io::Seek::rewind(&mut self.file)
            .and_then(|()| self.file.set_len(0))
            .map_err(|cause| self.cache.failed(cause))
    }

    fn stream(&mut self, schema: &Schema) -> Result<&mut StreamWriter<ChecksumWriter<'a>>> {
        if self.stream.is_none() {
            let summed = ChecksumWriter {
                file: io::BufWriter::new(self.file),
                written: 0,
                checksum: Xxh3Default::new(),
            };
            self.stream =
                Some(StreamWriter::try_new(summed, schema).map_err(|cause| self.cache.failed(cause))?);
            self.end_block(0);
        }
        Ok(self.stream.as_mut().expect("made above"))
    }

    fn end_block(&mut self, rows: u64) {
        let summed = self.stream.as_mut().expect("a block has been written").get_mut();
        let start = self.blocks.last().map_or(0, |block| block.end);
        self.blocks.push(BlockEntry { start, end: summed.written, rows, checksum: summed.checksum.digest() });
        summed.checksum.reset();
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let cache = self.cache;
        cache.make_room(batch.get_array_memory_size() as u64)?;
        self.stream(batch.schema_ref())?.write(batch).map_err(|cause| cache.failed(cause))?;
        self.end_block(batch.num_rows() as u64);
        Ok(())
    }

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

/// `None` unless the file is whole and of this format version.
pub(super) fn read_contents(file: &File) -> Option<CacheContents> {
    let mut trailer = [[0; 8]; 2];
    let json_end = file.metadata().ok()?.len().checked_sub(TRAILER_BYTES)?;
    file.read_exact_at(trailer.as_flattened_mut(), json_end).ok()?;
    let [length, checksum] = trailer.map(u64::from_le_bytes);
    let json_start = json_end.checked_sub(length).filter(|_| length < 1 << 30)?;
    let mut json = vec![0; length as usize];
    file.read_exact_at(&mut json, json_start).ok()?;
    let contents: CacheContents =
        serde_json::from_slice(&json).ok().filter(|_| xxh3_64(&json) == checksum)?;
    (contents.version == FORMAT_VERSION && contents.blocks.last()?.end <= json_start).then_some(contents)
}

/// An open entry. It cannot be evicted while this lives.
pub(in crate::loader) struct CacheFile {
    pub contents: CacheContents,
    file: File,
    opened: Metadata,
    path: Option<PathBuf>,
    mapping: Mapping,
    bytes: Buffer,
    /// Whether this process wrote it, so that its checksums have nothing to add.
    fresh: bool,
}

impl CacheFile {
    pub(super) fn open(file: File, path: Option<PathBuf>, fresh: bool) -> Option<Self> {
        let (opened, contents, mapping) =
            (file.metadata().ok()?, read_contents(&file)?, Mapping::new(&file).ok()?);
        Some(Self { contents, file, opened, path, bytes: mapping.buffer(), mapping, fresh })
    }

    /// Fails if another program has changed the file. Reading a part that is gone would be fatal.
    pub fn check(&self) -> Result<()> {
        let same = |now: Metadata| {
            now.len() == self.opened.len() && now.modified().ok() == self.opened.modified().ok()
        };
        if self.file.metadata().is_ok_and(same) { Ok(()) } else { Err(self.damaged()) }
    }

    pub fn will_need(&self, bytes: &[u8]) {
        self.mapping.will_need(bytes);
    }

    /// Checks and decodes a batch. Its buffers are the mapped file.
    pub fn batch(&self, at: usize) -> Result<RecordBatch> {
        let (mut decoder, mut batch) = (StreamDecoder::new(), None);
        for block in [self.contents.blocks[0], self.contents.blocks[at + 1]] {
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

    /// Also removes the entry, unless another process has replaced it already.
    fn damaged(&self) -> Error {
        let is_this_file =
            |path: &&PathBuf| fs::metadata(path).is_ok_and(|now| now.ino() == self.opened.ino());
        let _ = self.path.as_ref().filter(is_this_file).map(fs::remove_file);
        let name = self.path.as_ref().map_or("a temporary file".into(), |path| path.to_string_lossy());
        Error::io_message(name, "the cache entry is damaged").restartable()
    }
}
