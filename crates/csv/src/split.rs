//! Cuts a stream of text into chunks of whole rows.
//!
//! Only the text before a line end can tell whether it is inside quotes, so a file has to be cut in order.
//! The cuts depend on the text alone, and not on how reads divide it. `read_ahead.rs` makes the same cuts
//! while it leaves nearly all of the work to other threads.

use std::io::Read;

use colfeed_common::{Location, excerpt};
use colfeed_tensor::InstructionSet;

use crate::advice::quote_advice;
use crate::blocks::ends_line;
use crate::comments::CommentScanner;
use crate::cut::{ChunkSize, CutSearch, RowStart};
use crate::error::{Error, Result};
use crate::text::{BufferPool, MARGIN, PaddedText};
use crate::{Dialect, MAX_ROW_BYTES, Syntax};

/// The largest read. It is small enough to be scanned while it is still in the cache of the core.
const MAX_READ_BYTES: usize = 256 << 10;
/// The smallest read. Reads shrink near the likely end of a chunk, because what is read past the end has to
/// be copied into the next chunk.
const MIN_READ_BYTES: usize = 16 << 10;

/// A piece of text that holds only whole rows. The last row has a line end too.
pub struct TextChunk {
    pub(crate) text: PaddedText,
    pub first_line: u64,
    /// The number of rows, not counting empty lines.
    pub(crate) rows: usize,
}

impl TextChunk {
    pub fn bytes(&self) -> usize {
        self.text.content().len()
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.text.content()
    }

    /// Each line without its line end.
    pub fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.text.content();
        std::iter::from_fn(move || {
            let (line, after) = rest.split_at(memchr::memchr2(b'\r', b'\n', rest)?);
            rest = after.strip_prefix(b"\r\n").unwrap_or(&after[1..]);
            Some(line)
        })
    }
}

/// Reads a stream of text and hands it out in [`TextChunk`]s.
pub struct Splitter {
    input: Box<dyn Read + Send>,
    file: String,
    syntax: Syntax,
    comment: Option<u8>,
    chunk_size: ChunkSize,
    pub instruction_set: InstructionSet,
    /// What has been read and not yet handed out. It starts at the start of a row.
    text: PaddedText,
    /// The pool of the large buffers that hold chunks.
    buffers: BufferPool,
    /// The pool of the small buffers that carry what was read past one chunk into the next.
    carry_buffers: BufferPool,
    /// The size of the last chunk, which the next one will be near.
    likely_bytes: usize,
    /// Whether the input has ended. `text` may still hold rows.
    ended: bool,
    /// The line number at which the next chunk starts.
    pub line: u64,
    /// The number of rows handed out so far, which counts toward [`ChunkSize::row_multiple`].
    pub rows_before: usize,
}

/// What [`Splitter::summarize`] found in a range of whole lines. The summaries of consecutive ranges show
/// where a file can be divided between rows.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct RangeSummary {
    /// The numbers of bytes and of lines up to the end of the first row, if a row ends in the range.
    pub first_row: Option<(u64, u64)>,
    pub lines: u64,
    pub ends_in_quotes: bool,
}

impl Splitter {
    pub fn new(
        input: Box<dyn Read + Send>,
        file: &str,
        dialect: &Dialect,
        chunk_size: ChunkSize,
        buffers: &BufferPool,
    ) -> Self {
        let carry_buffers = BufferPool::default();
        Self {
            input,
            file: file.to_owned(),
            syntax: dialect.syntax,
            comment: dialect.comment,
            chunk_size,
            instruction_set: InstructionSet::best(),
            text: PaddedText::new(&carry_buffers),
            buffers: buffers.clone(),
            carry_buffers,
            likely_bytes: chunk_size.bytes,
            ended: false,
            line: 1,
            rows_before: 0,
        }
    }

    /// Discards lines as an editor counts them, whatever quotes they hold. Returns their size in bytes.
    pub fn skip_lines(&mut self, lines: u64) -> Result<u64> {
        let until = self.line.saturating_add(lines);
        let mut at = MARGIN;
        let mut skipped = 0;
        while self.line < until {
            // The last byte waits for the next read, which may bring the LF of a CRLF.
            let end = (self.text.end() - usize::from(!self.ended)).max(at);
            match memchr::memchr2(b'\r', b'\n', &self.text.padded()[at..end]) {
                Some(found) => {
                    self.line += u64::from(ends_line(self.text.padded(), at + found));
                    at += found + 1;
                }
                None if self.ended => break,
                None => {
                    self.text = self.text.split_off(end, &self.carry_buffers);
                    skipped += end - MARGIN;
                    at = MARGIN;
                    self.read(MIN_READ_BYTES)?;
                }
            }
        }
        self.text = self.text.split_off(at, &self.carry_buffers);
        Ok((skipped + at - MARGIN) as u64)
    }

    /// Returns `None` at the end of the input. An unclosed quote or an overlong row is an error.
    pub fn next_chunk(&mut self) -> Result<Option<TextChunk>> {
        // Threads take turns to call this. Moving the carried text lets each one read into a buffer that is
        // already in its own cache.
        self.text = self.text.split_off(MARGIN, &self.buffers);
        let Some(cut) = self.find_cut(&[])? else {
            return Ok(None);
        };
        let rest = self.text.split_off(cut.offset, &self.carry_buffers);
        Ok(Some(self.hand_out(cut, rest)))
    }

    /// Discards the next `rows` rows, or all that are left, and returns their size in bytes. That counts a line
    /// end after the last row, also if the input has none.
    pub fn skip_rows(&mut self, rows: usize) -> Result<u64> {
        let (usual_size, until) = (self.chunk_size, self.rows_before + rows);
        let mut bytes = 0;
        while self.rows_before < until {
            self.chunk_size = usual_size.at_most(until - self.rows_before);
            let Some(chunk) = self.next_chunk()? else {
                break;
            };
            bytes += chunk.bytes() as u64;
        }
        self.chunk_size = usual_size;
        Ok(bytes)
    }

    /// Returns the first chunk of `text` followed by the input, and discards what lies after that chunk.
    /// `text` starts with a row, and `marks` are its likely row starts.
    pub(crate) fn only_chunk(&mut self, text: PaddedText, marks: &[RowStart]) -> Result<Option<TextChunk>> {
        self.likely_bytes = text.content().len();
        self.text = text;
        let Some(cut) = self.find_cut(marks)? else {
            return Ok(None);
        };
        self.text.truncate(cut.offset);
        Ok(Some(self.hand_out(cut, PaddedText::new(&self.carry_buffers))))
    }

    /// Reads until the chunk that starts `text` has an end. Returns `None` if there is no more text.
    fn find_cut(&mut self, marks: &[RowStart]) -> Result<Option<RowStart>> {
        let mut search = CutSearch::new(&self.text, self.syntax, self.chunk_size, self.rows_before, marks);
        let mut comments = CommentScanner::default();
        loop {
            if let Some(mark) = self.comment {
                comments.blank_quotes(self.text.content_mut(), mark, self.syntax);
            }
            if search.run(&self.text, self.ended, self.instruction_set) {
                break;
            }
            let too_long = self.text.end() - search.latest.offset > MAX_ROW_BYTES + MAX_READ_BYTES;
            if too_long || self.ended && search.in_quotes() {
                return Err(self.unfinished_row_error(&search, too_long));
            }
            if self.ended {
                break;
            }
            let to_likely_end = self.likely_bytes.abs_diff(self.text.content().len());
            self.read(to_likely_end.clamp(MIN_READ_BYTES, MAX_READ_BYTES))?;
        }
        Ok((search.latest.offset > self.text.start()).then_some(search.latest))
    }

    /// Turns `text`, which has been ended at `cut`, into a chunk, and goes on with `rest`.
    fn hand_out(&mut self, cut: RowStart, rest: PaddedText) -> TextChunk {
        let text = std::mem::replace(&mut self.text, rest);
        let chunk = TextChunk { text, first_line: self.line, rows: cut.rows };
        self.likely_bytes = chunk.bytes();
        self.line += cut.lines;
        self.rows_before += cut.rows;
        chunk
    }

    /// Reads all of the input and summarises it. The input may end inside quotes, which is not an error
    /// here.
    pub fn summarize(mut self) -> Result<RangeSummary> {
        let usual_size = self.chunk_size;
        let mut first_row = None;
        // With a size of zero, the first chunk ends at the first row end.
        self.chunk_size.bytes = 0;
        loop {
            match self.next_chunk() {
                Ok(Some(chunk)) => {
                    first_row
                        .get_or_insert((chunk.text.content().len() as u64, self.line - chunk.first_line));
                    self.chunk_size = usual_size;
                }
                Err(error) if !self.ended => return Err(error),
                end => {
                    let rest = TextChunk { text: self.text, first_line: self.line, rows: 0 };
                    let lines = self.line - 1 + rest.lines().count() as u64;
                    return Ok(RangeSummary { first_row, lines, ends_in_quotes: end.is_err() });
                }
            }
        }
    }

    /// Reads up to `bytes` more. At the end of the input, it adds a final LF if there is none.
    fn read(&mut self, bytes: usize) -> Result<()> {
        let read = self.text.read_from(&mut self.input, bytes);
        self.ended = read.map_err(|cause| Error::read(&self.file, cause))? == 0;
        if self.ended && self.text.content().last().is_some_and(|last| *last != b'\n') {
            self.text.append(b"\n");
        }
        Ok(())
    }

    fn unfinished_row_error(&self, search: &CutSearch, too_long: bool) -> Error {
        let text = &self.text.padded()[search.latest.offset..self.text.end()];
        let (row, fix) = (excerpt(text), quote_advice(text, self.syntax));
        let limit = format!("the limit of {} MiB a row", MAX_ROW_BYTES >> 20);
        let message = match (search.in_quotes(), too_long) {
            (true, false) => {
                format!("a quote in the row {row} is never closed. Close it or remove it. {fix}")
            }
            (true, true) => {
                format!("a quote in the row {row} is not closed within {limit}. Close it or remove it. {fix}")
            }
            (false, _) => format!("the row {row} is longer than {limit}"),
        };
        Error::data(message).at(Location::new(&self.file, self.line + search.latest.lines, None))
    }
}
