//! Finds the bytes that end a cell, 64 bytes at a time, by working out which bytes are inside quotes.
//!
//! # Design
//!
//! A block is 64 bytes of text. A mask is a `u64` whose bit `i` stands for byte `i` of the block, so
//! `mask << 1` marks the bytes that follow those of `mask`. [`BlockScanner::advance`] computes these:
//!
//! | Mask | The bytes that it marks |
//! |---|---|
//! | `delimiter`, `line_end`, `quote` | Each delimiter, each CR or LF, and each `"`, in quotes or not. |
//! | `after_separator` | Bytes after a delimiter or line end, where a cell may start. |
//! | `quotes` | Quotes that open or close quoted text. Usually this equals `quote`. |
//! | `quoted` | Quoted text, with its opening quote and without its closing one. |
//! | `opening` | The quotes that open quoted text, if every `"` counts. |
//! | `separators` | The result: delimiters and line ends that are not `quoted`. |
//! | `after_quotes` | Bytes after one of `quotes`. |
//!
//! A byte is quoted if the number of `quotes` up to and including it is odd, which is a prefix XOR. An
//! escaped quote (`""`) needs no special case: it closes the quoted text and opens it again at once. The
//! scanner carries the top bits of a block's masks into the next block.
//!
//! Counting is wrong for a quote in the middle of an unquoted cell, as in `5" nail`, which is an ordinary
//! character. So each `opening` quote must follow a delimiter, a line end or another quote. If one does
//! not, [`BlockScanner::real_quotes`] goes through that block's quotes one at a time.
//!
//! # Example
//!
//! This row has the three cells `7`, `a,"b"` and `x`. Bit 0 is on the left, a dot is a zero, and `$` is the
//! LF. The second comma is `quoted`, so it is not a separator.
//!
//! ```text
//! text             7,"a,""b""",x$
//! delimiter        .1..1......1..
//! line_end         .............1
//! quote, quotes    ..1..11.111...
//! after_separator  1.1..1......1.   (delimiter | line_end) << 1, and a row starts at bit 0
//! quoted           ..111.11.1....   prefix_xor(quotes)
//! opening          ..1...1..1....   quotes & quoted
//! separators       .1.........1.1   (delimiter | line_end) & !quoted
//! after_quotes     ...1..11.111..   quotes << 1
//! ```
//!
//! # What must change with this file
//!
//! `cut.rs` and `index.rs` both use this scanner, so they agree on where rows end. The rules for quotes
//! are stated on [`Dialect`](crate::Dialect), and written twice more as scalar code: `CommentScanner` in
//! `comments.rs` tracks quotes to recognise comment lines, and `cell.rs` removes them from a cell. A new
//! special byte also needs `Simd::masks` and `Simd::plain_mask`, in `simd.rs`, `avx2/mod.rs` and
//! `avx512.rs`.
//!
//! # Tests
//!
//! The slow twin is the `csv-core` crate: see `cells_match_csv_core` in `twin_tests.rs`, which covers
//! commas and quotes. `fuzz/fuzz_targets/parser.rs` checks, for any dialect that it sniffs, that the result
//! depends neither on the instruction set nor on the chunk size.

use crate::Delimiter;
use crate::simd::{Masks, Simd, set_bits};
use crate::text::PaddedText;

/// What the scanner found in one block. Bit `i` of each mask stands for the byte at `start + i`.
pub(crate) struct ByteBlock {
    pub start: usize,
    /// Delimiters and line ends that end a cell.
    pub separators: u64,
    /// Every CR and LF, in quotes or not.
    pub line_ends: u64,
    /// The last byte of each line end, in quotes or not. That leaves out only the CR of a CRLF.
    pub line_breaks: u64,
    /// The CR or LF that follows the last cell of a row. An empty line has none.
    pub row_terminators: u64,
    /// The bytes that follow a quote which opens or closes quoted text.
    pub after_quotes: u64,
    /// Whether the block has a quote that opens or closes quoted text.
    pub has_quote: bool,
    /// Whether some cell may have a quote that is neither its first byte nor the one that closes it.
    pub has_inner_quote: bool,
}

/// What [`BlockScanner::count_while_unquoted`] has passed.
pub(crate) struct Passed {
    pub rows: usize,
    pub lines: u64,
}

/// A position in the text, with the state that one block passes on to the next.
#[derive(Clone, Copy)]
pub(crate) struct BlockScanner {
    delimiter: Delimiter,
    /// The offset of the next block in the padded text.
    pub next: usize,
    /// All ones when the next block starts inside quotes, and zero otherwise.
    quoted: u64,
    /// Whether the byte before the next block is a delimiter or line end: 0 or 1.
    after_separator: u64,
    /// Whether that byte is a quote that opened or closed quoted text: 0 or 1.
    after_quote: u64,
    /// Whether that byte is a line end outside quotes: 0 or 1.
    after_row: u64,
}

impl BlockScanner {
    /// Makes a scanner that begins at offset `row_start`, where a row starts.
    pub fn new(delimiter: Delimiter, row_start: usize) -> Self {
        Self { delimiter, next: row_start, quoted: 0, after_separator: 1, after_quote: 0, after_row: 1 }
    }

    pub fn in_quotes(&self) -> bool {
        self.quoted != 0
    }

    /// Advances over whole blocks before `limit` for as long as they are plain: free of quotes and line
    /// ends, as most of a wide row is. `visit` gets the next of `slots` and each block's separators.
    ///
    /// This is only a shortcut for [`Self::advance`]. It does nothing inside quotes, or if the delimiter is
    /// not a single byte.
    #[inline(always)]
    pub fn advance_while_plain<T>(
        &mut self,
        simd: impl Simd,
        text: &PaddedText,
        limit: usize,
        slots: impl Iterator<Item = T>,
        mut visit: impl FnMut(T, u64),
    ) {
        let (Delimiter::Byte(delimiter), 0) = (self.delimiter, self.quoted) else {
            return;
        };
        let mut next = self.next;
        for (bytes, slot) in
            text.padded().get(next..limit).unwrap_or_default().as_chunks().0.iter().zip(slots)
        {
            let Some(separators) = simd.plain_mask(bytes, delimiter) else {
                break;
            };
            next += 64;
            visit(slot, separators);
        }
        if next > self.next {
            (self.next, self.after_quote, self.after_row) = (next, 0, 0);
            self.after_separator = u64::from(text.padded()[next - 1] == delimiter);
        }
    }

    /// Advances over whole blocks before `limit` for as long as they are free of quotes, and only counts their
    /// rows and lines. `limit` must be before the end of `text`.
    ///
    /// This too is only a shortcut for [`Self::advance`], and does nothing inside quotes.
    #[inline(always)]
    pub fn count_while_unquoted(&mut self, simd: impl Simd, text: &PaddedText, limit: usize) -> Passed {
        let mut passed = Passed { rows: 0, lines: 0 };
        let (text, start) = (text.padded(), self.next);
        while self.next + 64 <= limit && !self.in_quotes() {
            let (bytes, after) = text[self.next..].split_first_chunk().expect("the block is before `limit`");
            let Masks { line_end, line_feed, quote, .. } = simd.masks(bytes, self.delimiter.bytes());
            if quote != 0 {
                break;
            }
            let before_line_feed = line_feed >> 1 | u64::from(after[0] == b'\n') << 63;
            passed.rows += (line_end & !(line_end << 1 | self.after_row)).count_ones() as usize;
            passed.lines += u64::from((line_feed | line_end & !before_line_feed).count_ones());
            self.after_row = line_end >> 63;
            self.next += 64;
        }
        if self.next > start {
            let after_delimiter = self.delimiter.bytes().contains(&text[self.next - 1]);
            self.after_separator = self.after_row | u64::from(after_delimiter);
            self.after_quote = 0;
        }
        passed
    }

    /// Scans the next block, which must start before the end of `text`.
    #[inline(always)]
    pub fn advance(&mut self, simd: impl Simd, text: &PaddedText) -> ByteBlock {
        let start = self.next;
        let bytes = text.padded()[start..].first_chunk().expect("the margin is a block long");
        let mut masks = simd.masks(bytes, self.delimiter.bytes());
        // The margin after the text holds stale bytes, which must not count.
        if text.end() - start < 64 {
            let present = (1 << (text.end() - start)) - 1;
            masks.delimiter &= present;
            masks.line_end &= present;
            masks.line_feed &= present;
            masks.quote &= present;
        }
        let separating = masks.delimiter | masks.line_end;
        let after_separator = separating << 1 | self.after_separator;
        let mut quoted = self.quoted;
        let mut quotes = 0;
        let mut has_inner_quote = false;
        if masks.quote != 0 && self.delimiter != Delimiter::None {
            quotes = masks.quote;
            let opening = quotes & (simd.prefix_xor(quotes) ^ quoted);
            has_inner_quote = opening & !after_separator != 0;
            if opening & !(after_separator | quotes << 1 | self.after_quote) != 0 {
                quotes = self.real_quotes(masks, &text.padded()[..start + 64]);
            }
            quoted ^= simd.prefix_xor(quotes);
        }
        // Only the first space of a run ends a cell, and spaces at the start of a row end none.
        if self.delimiter == Delimiter::Spaces {
            masks.delimiter &= !after_separator;
        }
        let after_quotes = quotes << 1 | self.after_quote;
        let between_rows = masks.line_end & !quoted;
        let row_terminators = between_rows & !(between_rows << 1 | self.after_row);
        let next_is_line_feed = u64::from(text.padded().get(start + 64) == Some(&b'\n'));
        let before_line_feed = masks.line_feed >> 1 | next_is_line_feed << 63;
        self.next += 64;
        self.after_row = between_rows >> 63;
        // The arithmetic shift copies the top bit into all 64.
        self.quoted = ((quoted as i64) >> 63) as u64;
        self.after_separator = separating >> 63;
        self.after_quote = quotes >> 63;
        ByteBlock {
            start,
            separators: (masks.delimiter | masks.line_end) & !quoted,
            line_ends: masks.line_end,
            line_breaks: masks.line_feed | masks.line_end & !before_line_feed,
            row_terminators,
            after_quotes,
            has_quote: quotes != 0,
            has_inner_quote,
        }
    }

    /// Returns the quotes that open or close quoted text, for a block where counting them is not enough: some
    /// quote has spaces before it, or stands in the middle of a cell. `text` ends with that block.
    #[cold]
    fn real_quotes(self, masks: Masks, text: &[u8]) -> u64 {
        let start = text.len() - 64;
        let (mut real, mut quoted) = (0u64, self.in_quotes());
        for bit in set_bits(masks.quote) {
            let doubled = (real << 1 | self.after_quote) >> bit & 1 == 1;
            if quoted || doubled || starts_cell(&text[..start + bit], self.delimiter) {
                real |= 1 << bit;
                quoted = !quoted;
            }
        }
        real
    }
}

/// Whether the byte that follows `before` is the first of its cell, not counting spaces and tabs.
pub(crate) fn starts_cell(before: &[u8], delimiter: Delimiter) -> bool {
    let separates = |byte: &u8| delimiter.bytes().contains(byte) || matches!(byte, b'\r' | b'\n');
    let last = (before.iter().rev()).find(|byte| separates(byte) || !matches!(byte, b' ' | b'\t'));
    last.is_none_or(separates)
}

/// Whether the CR or LF at `at` is the last byte of a line end. Only the CR of a CRLF is not.
#[inline(always)]
pub(crate) fn ends_line(text: &[u8], at: usize) -> bool {
    text[at] == b'\n' || text[at + 1] != b'\n'
}
