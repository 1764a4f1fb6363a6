//! Cuts a stream of text into chunks of whole rows.
//!
//! This is the one stage that must go through a file in order, because only the text before a line end can
//! tell whether it is inside quotes. The cuts depend on the text alone, and not on how reads divide it.

use std::io::Read;
use std::iter::repeat;

use colfeed_common::{Location, excerpt};
use colfeed_tensor::InstructionSet;

use crate::blocks::{BlockScanner, ends_line, starts_cell};
use crate::error::{Error, Result};
use crate::simd::{Kernels, Simd, TextPass, set_bits};
use crate::text::{BufferPool, MARGIN, PaddedText};
use crate::{Delimiter, Dialect, MAX_ROW_BYTES};

/// The largest read. It is small enough to be scanned while it is still in the cache of the core.
const MAX_READ_BYTES: usize = 256 << 10;
/// The smallest read. Reads shrink near the likely end of a chunk, because what is read past the end has to
/// be copied into the next chunk.
const MIN_READ_BYTES: usize = 16 << 10;

/// The rule for ending a chunk. A chunk ends at the first row end where it has reached `bytes` or `rows`
/// and the row count fits `row_multiple`, or where it has reached `max_bytes`.
#[derive(Clone, Copy, Debug)]
pub struct ChunkSize {
    pub bytes: usize,
    pub rows: usize,
    /// The number of rows up to the cut, with those of earlier chunks, should be a multiple of this.
    pub row_multiple: usize,
    /// From this size on, `row_multiple` is ignored.
    pub max_bytes: usize,
}

impl ChunkSize {
    /// The default sizes, with the given `row_multiple`.
    pub fn at_multiples_of(row_multiple: usize) -> Self {
        Self { bytes: 512 << 10, rows: 32 << 10, row_multiple, max_bytes: 4 << 20 }
    }

    /// Ends every chunk after `rows` rows, if that is sooner than it would end otherwise.
    pub fn at_most(self, rows: usize) -> Self {
        if rows < self.rows { Self { rows, row_multiple: 1, ..self } } else { self }
    }
}

/// A piece of text that holds only whole rows. The last row has a line end too.
pub struct TextChunk {
    pub(crate) text: PaddedText,
    pub first_line: u64,
    /// The number of rows, not counting empty lines.
    pub(crate) rows: usize,
}

impl TextChunk {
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
    delimiter: Delimiter,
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

/// How far the search for the next cut has come.
struct CutSearch {
    blocks: BlockScanner,
    /// The offset just after the last complete row.
    row_start: usize,
    rows: usize,
    lines: u64,
    /// The lines before `row_start`. `lines` also counts the quoted line ends after it.
    lines_before_row: u64,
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
            delimiter: dialect.delimiter,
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

    /// Discards lines as an editor counts them, whatever quotes they hold.
    pub fn skip_lines(&mut self, lines: u64) -> Result<()> {
        let until = self.line.saturating_add(lines);
        let mut at = MARGIN;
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
                    at = MARGIN;
                    self.read(MIN_READ_BYTES)?;
                }
            }
        }
        self.text = self.text.split_off(at, &self.carry_buffers);
        Ok(())
    }

    /// Returns `None` at the end of the input. An unclosed quote or an overlong row is an error.
    pub fn next_chunk(&mut self) -> Result<Option<TextChunk>> {
        // Threads take turns to call this. Moving the carried text lets each one read into a buffer that is
        // already in its own cache.
        self.text = self.text.split_off(MARGIN, &self.buffers);
        let mut search = CutSearch {
            blocks: BlockScanner::new(self.delimiter),
            row_start: MARGIN,
            rows: 0,
            lines: 0,
            lines_before_row: 0,
        };
        let mut comments = CommentScanner::default();
        loop {
            if let Some(mark) = self.comment {
                comments.blank_quotes(self.text.content_mut(), mark, self.delimiter);
            }
            if self.instruction_set.run(FindCut { splitter: self, search: &mut search }) {
                break;
            }
            let too_long = self.text.end() - search.row_start > MAX_ROW_BYTES + MAX_READ_BYTES;
            if too_long || self.ended && search.blocks.in_quotes() {
                return Err(self.unfinished_row_error(&search, too_long));
            }
            if self.ended {
                break;
            }
            let to_likely_end = self.likely_bytes.abs_diff(self.text.content().len());
            self.read(to_likely_end.clamp(MIN_READ_BYTES, MAX_READ_BYTES))?;
        }
        if search.row_start == MARGIN {
            return Ok(None);
        }
        let rest = self.text.split_off(search.row_start, &self.carry_buffers);
        let chunk = TextChunk {
            text: std::mem::replace(&mut self.text, rest),
            first_line: self.line,
            rows: search.rows,
        };
        self.likely_bytes = chunk.text.content().len();
        self.line += search.lines_before_row;
        self.rows_before += search.rows;
        Ok(Some(chunk))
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
        let row = excerpt(&self.text.padded()[search.row_start..self.text.end()]);
        let limit = format!("the limit of {} MiB a row", MAX_ROW_BYTES >> 20);
        let message = match (search.blocks.in_quotes(), too_long) {
            (true, false) => format!("a quote in the row {row} is never closed. Close it or remove it"),
            (true, true) => {
                format!("a quote in the row {row} is not closed within {limit}. Close it or remove it")
            }
            (false, _) => format!("the row {row} is longer than {limit}"),
        };
        Error::data(message).at(Location::new(&self.file, self.line + search.lines_before_row, None))
    }
}

/// Searches the text read so far for the end of the chunk. The output is whether it was found, in which
/// case it is at `search.row_start`.
struct FindCut<'a> {
    splitter: &'a Splitter,
    search: &'a mut CutSearch,
}

impl TextPass for FindCut<'_> {
    type Output = bool;

    #[inline(always)]
    fn run(self, simd: impl Simd) -> bool {
        let Self { splitter, search } = self;
        let (text, chunk_size) = (&splitter.text, splitter.chunk_size);
        // Until the input ends, a block needs one byte after it, to tell CR from CRLF.
        let limit = text.end() - if splitter.ended { 0 } else { 64 };
        let mut blocks = search.blocks;
        let mut expect_plain = true;
        loop {
            if expect_plain {
                blocks.advance_while_plain(simd, text, limit, repeat(()), |(), _| {});
            }
            if blocks.next >= limit {
                break;
            }
            let block = blocks.advance(simd, text);
            expect_plain = !block.has_quote;
            for bit in set_bits(block.line_ends) {
                let at = block.start + bit;
                if !ends_line(text.padded(), at) {
                    continue;
                }
                search.lines += 1;
                if block.separators >> bit & 1 == 0 {
                    continue;
                }
                search.rows += usize::from(!matches!(text.padded()[search.row_start], b'\r' | b'\n'));
                search.row_start = at + 1;
                search.lines_before_row = search.lines;
                let bytes = search.row_start - MARGIN;
                if (bytes >= chunk_size.bytes || search.rows >= chunk_size.rows)
                    && (splitter.rows_before + search.rows).is_multiple_of(chunk_size.row_multiple)
                    || bytes >= chunk_size.max_bytes
                {
                    return true;
                }
            }
        }
        search.blocks = blocks;
        false
    }
}

/// Replaces the quotes in comment lines with spaces, so that the block scanner need not know about
/// comments. It follows the same rules for quotes as `blocks.rs`, because a line inside a quoted cell is no
/// comment.
#[derive(Default)]
struct CommentScanner {
    /// The offset up to which the text has been handled.
    scanned: usize,
    in_quotes: bool,
    in_comment: bool,
    /// The offset just after the last closing quote.
    after_quote: usize,
}

impl CommentScanner {
    /// Handles what has been added to `text` since the last call. `mark` is the byte that starts a comment.
    fn blank_quotes(&mut self, text: &mut [u8], mark: u8, delimiter: Delimiter) {
        loop {
            let rest = &text[self.scanned..];
            let found = match self.in_comment {
                true => memchr::memchr3(b'"', b'\r', b'\n', rest),
                false => memchr::memchr2(b'"', mark, rest),
            };
            let Some(at) = found.map(|found| self.scanned + found) else {
                self.scanned = text.len();
                return;
            };
            self.scanned = at + 1;
            match text[at] {
                b'"' if self.in_comment => text[at] = b' ',
                b'"' if self.in_quotes => (self.in_quotes, self.after_quote) = (false, at + 1),
                b'"' => self.in_quotes = at == self.after_quote || starts_cell(&text[..at], delimiter),
                _ if self.in_comment => self.in_comment = false,
                _ => {
                    self.in_comment =
                        !self.in_quotes && matches!(text[..at].last(), None | Some(b'\r' | b'\n'))
                }
            }
        }
    }
}
