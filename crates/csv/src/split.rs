//! Cuts a stream of text into chunks of whole rows.
//!
//! This is the one step that goes through a file in order, because only that can tell a quoted
//! line end from a real one. Where it cuts depends on the text alone.

use std::io::Read;
use std::iter::repeat;

use colfeed_common::{Location, excerpt};
use colfeed_tensor::InstructionSet;

use crate::blocks::{BlockScanner, ends_line, starts_cell};
use crate::error::{Error, Result};
use crate::simd::{Kernels, Simd, TextPass, set_bits};
use crate::text::{BufferPool, MARGIN, PaddedText};
use crate::{Delimiter, Dialect, MAX_ROW_BYTES};

/// Small enough to be searched while it is still in the core's own cache.
const MAX_READ_BYTES: usize = 256 << 10;
/// Near the likely end of a chunk, since what is read past the end has to be copied.
const MIN_READ_BYTES: usize = 16 << 10;

/// Where a chunk ends: at the first row end that meets these.
#[derive(Clone, Copy, Debug)]
pub struct ChunkSize {
    /// Either this many bytes or this many rows is enough,
    pub bytes: usize,
    pub rows: usize,
    /// once the rows so far are a multiple of this.
    pub row_multiple: usize,
    /// Past this size, any row end will do.
    pub max_bytes: usize,
}

impl ChunkSize {
    pub fn at_multiples_of(row_multiple: usize) -> Self {
        Self { bytes: 512 << 10, rows: 32 << 10, row_multiple, max_bytes: 4 << 20 }
    }

    /// Ends every chunk after `rows` rows, if that is sooner than it would end otherwise.
    pub fn at_most(self, rows: usize) -> Self {
        if rows < self.rows { Self { rows, row_multiple: 1, ..self } } else { self }
    }
}

/// Whole rows, the last of them with a line end.
pub struct TextChunk {
    pub(crate) text: PaddedText,
    pub first_line: u64,
    /// Rows that are not empty.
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

pub struct Splitter {
    input: Box<dyn Read + Send>,
    file: String,
    delimiter: Delimiter,
    comment: Option<u8>,
    cut: ChunkSize,
    pub instruction_set: InstructionSet,
    /// What has been read and not yet handed out. It starts at the start of a row.
    text: PaddedText,
    /// For chunks, and for the little that is carried from one chunk to the next.
    buffers: BufferPool,
    carriers: BufferPool,
    /// The size of the last chunk, which the next one will be near.
    likely_bytes: usize,
    ended: bool,
    /// Of the next row.
    pub line: u64,
    /// Rows handed out, for `ChunkSize::row_multiple`.
    pub rows_before: usize,
}

/// What lies between two line ends of a file.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct RangeSummary {
    /// The bytes and the lines up to the first end of a row, if there is one.
    pub first_row: Option<(u64, u64)>,
    pub lines: u64,
    pub ends_in_quotes: bool,
}

/// How far the search for the next cut has come.
struct CutSearch {
    blocks: BlockScanner,
    row_start: usize,
    rows: usize,
    lines: u64,
    lines_before_row: u64,
}

impl Splitter {
    pub fn new(
        input: Box<dyn Read + Send>,
        file: &str,
        dialect: &Dialect,
        cut: ChunkSize,
        buffers: &BufferPool,
    ) -> Self {
        let carriers = BufferPool::default();
        Self {
            input,
            file: file.to_owned(),
            delimiter: dialect.delimiter,
            comment: dialect.comment,
            cut,
            instruction_set: InstructionSet::best(),
            text: PaddedText::new(&carriers),
            buffers: buffers.clone(),
            carriers,
            likely_bytes: cut.bytes,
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
                    self.text = self.text.split_off(end, &self.carriers);
                    at = MARGIN;
                    self.read(MIN_READ_BYTES)?;
                }
            }
        }
        self.text = self.text.split_off(at, &self.carriers);
        Ok(())
    }

    pub fn next_chunk(&mut self) -> Result<Option<TextChunk>> {
        // Threads take turns here, and each reads into a buffer that is in its own cache.
        self.text = self.text.split_off(MARGIN, &self.buffers);
        let mut search = CutSearch {
            blocks: BlockScanner::new(self.delimiter),
            row_start: MARGIN,
            rows: 0,
            lines: 0,
            lines_before_row: 0,
        };
        let mut comments = Comments::default();
        loop {
            if let Some(mark) = self.comment {
                comments.disarm(self.text.content_mut(), mark, self.delimiter);
            }
            if self.instruction_set.run(FindCut { splitter: self, search: &mut search }) {
                break;
            }
            let too_long = self.text.end() - search.row_start > MAX_ROW_BYTES + MAX_READ_BYTES;
            if too_long || self.ended && search.blocks.in_quotes() {
                return Err(self.endless_row(&search, too_long));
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
        let rest = self.text.split_off(search.row_start, &self.carriers);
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

    /// Reads to the end, which need not be the end of a row.
    pub fn cross(mut self) -> Result<RangeSummary> {
        let (usual, mut first_row) = (self.cut, None);
        self.cut.bytes = 0;
        loop {
            match self.next_chunk() {
                Ok(Some(chunk)) => {
                    first_row
                        .get_or_insert((chunk.text.content().len() as u64, self.line - chunk.first_line));
                    self.cut = usual;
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

    fn read(&mut self, bytes: usize) -> Result<()> {
        let read = self.text.read_from(&mut self.input, bytes);
        self.ended = read.map_err(|cause| Error::read(&self.file, cause))? == 0;
        if self.ended && self.text.content().last().is_some_and(|last| *last != b'\n') {
            self.text.append(b"\n");
        }
        Ok(())
    }

    fn endless_row(&self, search: &CutSearch, too_long: bool) -> Error {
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

/// Searches the text read so far. Its output is whether it found the cut, at `search.row_start`.
struct FindCut<'a> {
    splitter: &'a Splitter,
    search: &'a mut CutSearch,
}

impl TextPass for FindCut<'_> {
    type Output = bool;

    #[inline(always)]
    fn run(self, simd: impl Simd) -> bool {
        let Self { splitter, search } = self;
        let (text, cut) = (&splitter.text, splitter.cut);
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
                if (bytes >= cut.bytes || search.rows >= cut.rows)
                    && (splitter.rows_before + search.rows).is_multiple_of(cut.row_multiple)
                    || bytes >= cut.max_bytes
                {
                    return true;
                }
            }
        }
        search.blocks = blocks;
        false
    }
}

/// Blanks the quotes in comment lines, so that the vector code need not know about comments.
#[derive(Default)]
struct Comments {
    done: usize,
    in_quotes: bool,
    in_comment: bool,
    /// The offset just after the last closing quote.
    after_quote: usize,
}

impl Comments {
    fn disarm(&mut self, text: &mut [u8], mark: u8, delimiter: Delimiter) {
        loop {
            let rest = &text[self.done..];
            let found = match self.in_comment {
                true => memchr::memchr3(b'"', b'\r', b'\n', rest),
                false => memchr::memchr2(b'"', mark, rest),
            };
            let Some(at) = found.map(|found| self.done + found) else {
                self.done = text.len();
                return;
            };
            self.done = at + 1;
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
