//! Cuts a file into the chunks that a [`Splitter`] would give, with nearly all of the work done out of order.
//!
//! Where a chunk starts is known only once the chunk before it has been cut, but it can be guessed. A thread
//! reads a [`Window`] around the guess, and finds marks in it (see `cut.rs`). The one step that has to be
//! done in order, [`RangeSplitter::next_chunk`], then scans only a few KiB at each end of the chunk. A wrong
//! guess, of the position or of the quotes, makes that step read or scan for itself, and changes no result.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use colfeed_tensor::InstructionSet;

use crate::cut::{RowStart, find_marks};
use crate::error::{Error, Result};
use crate::text::{MARGIN, PaddedText};
use crate::{BufferPool, ChunkSize, Dialect, Splitter, Syntax, TextChunk};

/// The least that a window reaches past each guessed end of its chunk.
const MIN_SLACK_BYTES: f64 = 1024.0;

/// Text that several threads can read at once, from any offset.
pub trait ReadAt: Send + Sync {
    /// Reads some bytes from `offset` on, as [`Read::read`] does.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Reads the first `bytes` bytes, or all if there are fewer.
    fn read_start(&self, bytes: usize) -> io::Result<Vec<u8>> {
        let mut start = vec![0; bytes];
        let mut filled = 0;
        loop {
            let read = self.read_at(&mut start[filled..], filled as u64)?;
            filled += read;
            if read == 0 || filled == bytes {
                start.truncate(filled);
                return Ok(start);
            }
        }
    }
}

impl ReadAt for Vec<u8> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.get(offset as usize..).unwrap_or_default().read(buffer)
    }
}

/// Reads one range of a [`ReadAt`] in order.
struct RangeReader {
    input: Arc<dyn ReadAt>,
    range: Range<u64>,
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = buffer.len().min(self.range.end.saturating_sub(self.range.start) as usize);
        let read =
            if length == 0 { 0 } else { self.input.read_at(&mut buffer[..length], self.range.start)? };
        self.range.start += read as u64;
        Ok(read)
    }
}

/// A file's text, and all that any thread needs to read a window of it. The text has no comment lines.
pub struct RangedText {
    pub input: Arc<dyn ReadAt>,
    /// The file's name, for messages.
    pub file: String,
    pub syntax: Syntax,
    pub buffers: BufferPool,
    pub instruction_set: InstructionSet,
}

/// A range of a file that probably holds one chunk.
pub struct Window {
    range: Range<u64>,
    text: PaddedText,
    marks: Vec<RowStart>,
}

impl RangedText {
    pub fn read_window(&self, range: Range<u64>) -> Result<Window> {
        let mut text = PaddedText::new(&self.buffers);
        let mut reader = RangeReader { input: self.input.clone(), range: range.clone() };
        while !reader.range.is_empty() {
            let wanted = (reader.range.end - reader.range.start) as usize;
            if text.read_from(&mut reader, wanted).map_err(|cause| Error::read(&self.file, cause))? == 0 {
                break;
            }
        }
        let marks = find_marks(&text, self.syntax, self.instruction_set);
        Ok(Window { range: range.start..reader.range.start, text, marks })
    }
}

/// Hands out the chunks of a range of whole rows, and guesses where later ones lie.
pub struct RangeSplitter {
    pub source: Arc<RangedText>,
    chunk_size: ChunkSize,
    /// What has not been handed out.
    rest: Range<u64>,
    /// As [`Splitter::line`].
    pub line: u64,
    /// As [`Splitter::rows_before`].
    pub rows_before: usize,
    /// A moving average of the chunks' sizes, and one of how far each was from that average.
    mean_bytes: f64,
    mean_error: f64,
}

impl RangeSplitter {
    /// `row_bytes` is an estimate of a row's size, for the first guesses.
    pub fn new(source: Arc<RangedText>, range: Range<u64>, chunk_size: ChunkSize, row_bytes: f64) -> Self {
        let mean_bytes = chunk_size.likely_bytes(row_bytes);
        let mean_error = mean_bytes / 64.0;
        Self { source, chunk_size, rest: range, line: 1, rows_before: 0, mean_bytes, mean_error }
    }

    /// The range to read for the chunk that has `chunks_between` others between it and those that have been
    /// handed out. Returns `None` if that is probably past the end, and for the very next chunk only if it is.
    pub fn guess_window(&self, chunks_between: usize) -> Option<Range<u64>> {
        let boundary = |chunks: usize| self.rest.start as f64 + chunks as f64 * self.mean_bytes;
        // Random errors add up as a square root, and an error of the mean adds up in proportion.
        let slack = |chunks: usize| {
            let error = self.mean_error * (3.0 * (chunks as f64).sqrt() + 0.5 * chunks as f64);
            (MIN_SLACK_BYTES + error).min(self.mean_bytes)
        };
        let start = ((boundary(chunks_between) - slack(chunks_between)) as u64).max(self.rest.start);
        let end = (boundary(chunks_between + 1) + slack(chunks_between + 1)).ceil() as u64;
        (start < self.rest.end).then(|| start..end.min(self.rest.end))
    }

    /// Cuts the next chunk, out of `window` as far as that holds it. Any window gives the same chunk.
    pub fn next_chunk(&mut self, window: Window) -> Result<Option<TextChunk>> {
        let Window { range, mut text, mut marks } = window;
        let read_on_from = if range.contains(&self.rest.start) {
            text.skip_to(MARGIN + (self.rest.start - range.start) as usize);
            range.end
        } else {
            text.truncate(text.start());
            marks.clear();
            self.rest.start
        };
        let RangedText { input, file, syntax, buffers, instruction_set } = &*self.source;
        let after_window = Box::new(RangeReader { input: input.clone(), range: read_on_from..self.rest.end });
        let dialect = Dialect { syntax: *syntax, ..Dialect::new(syntax.delimiter) };
        let mut splitter = Splitter::new(after_window, file, &dialect, self.chunk_size, buffers);
        splitter.instruction_set = *instruction_set;
        splitter.line = self.line;
        splitter.rows_before = self.rows_before;
        let Some(chunk) = splitter.only_chunk(text, &marks)? else {
            self.rest.start = self.rest.end;
            return Ok(None);
        };
        self.line = splitter.line;
        self.rows_before = splitter.rows_before;
        // The last chunk may have been given a final LF that the file lacks.
        self.rest.start = self.rest.end.min(self.rest.start + chunk.bytes() as u64);
        let error = chunk.bytes() as f64 - self.mean_bytes;
        self.mean_bytes += error / 4.0;
        self.mean_error += (error.abs() - self.mean_error) / 8.0;
        Ok(Some(chunk))
    }
}
