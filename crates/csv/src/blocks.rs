//! Finds the bytes that end a cell, 64 bytes at a time, by working out which bytes are inside quotes.
//!
//! # Design
//!
//! A block is 64 bytes of text. A mask is a `u64` whose bit `i` stands for byte `i` of the block, so
//! `mask << 1` marks the bytes that follow those of `mask`. [`BlockScanner::advance`] computes these:
//!
//! | Mask | The bytes that it marks |
//! |---|---|
//! | `delimiter`, `line_end`, `quote` | Each delimiter, each CR or LF, and each quote, in quotes or not. |
//! | `after_separator` | Bytes after a delimiter or line end, where a cell may start. |
//! | `quotes` | Quotes that open or close quoted text. Usually this equals `quote`. |
//! | `quoted` | Quoted text, with its opening quote and without its closing one. |
//! | `opening` | The quotes that open quoted text, if every quote counts. |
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
//! A quote that follows an odd number of escape bytes is taken out of `quote` before all this. A delimiter of
//! several bytes is found by its first byte, and only that byte is a separator.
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
//! are stated on [`Syntax`], and written twice more as scalar code: `CommentScanner` in
//! `comments.rs` tracks quotes to recognise comment lines, and `quotes.rs` removes them from a cell. A new
//! special byte also needs `Simd::masks` and `Simd::plain_mask`, in `simd.rs`, `avx2/mod.rs`,
//! `avx512.rs` and `neon/mod.rs`.
//!
//! # Tests
//!
//! The slow twin is the `csv-core` crate: see `cells_match_csv_core` in `twin_tests.rs`, which covers
//! commas and quotes. `syntax_tests.rs` has a twin for every other syntax. `fuzz/fuzz_targets/parser.rs` checks, for any dialect that it sniffs, that the result
//! depends neither on the instruction set nor on the chunk size.

use crate::dialect::LongDelimiter;
use crate::simd::{Masks, Simd, set_bits};
use crate::text::PaddedText;
use crate::{Delimiter, Syntax};

/// Until the input ends, a block is scanned only if this much text lies after its start. It needs one byte more
/// than its own to tell CR from CRLF, and several to match a long delimiter.
pub(crate) const LOOKAHEAD: usize = 64 + Delimiter::MAX_BYTES;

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
    /// Whether some cell may have an escape byte that is not part of its text.
    pub has_escape: bool,
    /// The bytes that follow a closing quote and do not end its cell. They may be mere padding.
    pub after_closed: u64,
}

/// What [`BlockScanner::count_while_unquoted`] has passed.
pub(crate) struct Passed {
    pub rows: usize,
    pub lines: u64,
}

/// A position in the text, with the state that one block passes on to the next.
#[derive(Clone, Copy)]
pub(crate) struct BlockScanner {
    syntax: Syntax,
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
    /// The first bytes of the next block that belong to a long delimiter which has begun.
    delimiter_rest: u64,
}

impl BlockScanner {
    /// Makes a scanner that begins at offset `row_start`, where a row starts.
    pub fn new(syntax: Syntax, row_start: usize) -> Self {
        Self {
            syntax,
            next: row_start,
            quoted: 0,
            after_separator: 1,
            after_quote: 0,
            after_row: 1,
            delimiter_rest: 0,
        }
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
        let (Delimiter::Byte(delimiter), 0) = (self.syntax.delimiter, self.quoted) else {
            return;
        };
        let (mut next, quote) = (self.next, self.syntax.sought_quote());
        for (bytes, slot) in
            text.padded().get(next..limit).unwrap_or_default().as_chunks().0.iter().zip(slots)
        {
            let Some(separators) = simd.plain_mask(bytes, delimiter, quote) else {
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
    /// This too is only a shortcut for [`Self::advance`], and does nothing inside quotes or with a long
    /// delimiter.
    #[inline(always)]
    pub fn count_while_unquoted(&mut self, simd: impl Simd, text: &PaddedText, limit: usize) -> Passed {
        let mut passed = Passed { rows: 0, lines: 0 };
        let (text, start) = (text.padded(), self.next);
        let (delimiter, quote) = (self.syntax.delimiter, self.syntax.sought_quote());
        while self.next + 64 <= limit && !self.in_quotes() && delimiter.extra_bytes() == 0 {
            let (bytes, after) = text[self.next..].split_first_chunk().expect("the block is before `limit`");
            let Masks { line_end, line_feed, quote, .. } = simd.masks(bytes, delimiter.first_bytes(), quote);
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
            let after_delimiter = delimiter.first_bytes().contains(&text[self.next - 1]);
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
        let mut masks = simd.masks(bytes, self.syntax.delimiter.first_bytes(), self.syntax.sought_quote());
        // The margin after the text holds stale bytes, which must not count.
        if text.end() - start < 64 {
            let present = (1 << (text.end() - start)) - 1;
            masks.delimiter &= present;
            masks.line_end &= present;
            masks.line_feed &= present;
            masks.quote &= present;
        }
        let mut separating = masks.delimiter | masks.line_end;
        if let Delimiter::Long(long) = self.syntax.delimiter {
            let rest = &text.padded()[start..text.end()];
            let (starts, covered) = match_long(long, masks.delimiter, self.delimiter_rest, rest);
            (masks.delimiter, separating) = (starts, covered as u64 | masks.line_end);
            self.delimiter_rest = (covered >> 64) as u64;
        }
        let mut has_escape = false;
        if let Some(escape) = self.syntax.escape
            && masks.quote | self.quoted != 0
        {
            let escapes = simd.masks(bytes, [escape; 2], escape).delimiter;
            let first_is_escaped = masks.quote != 0 && is_escaped(&text.padded()[..start], escape);
            has_escape = escapes != 0 || first_is_escaped;
            masks.quote &= !escaped_bytes(escapes, first_is_escaped);
        }
        let after_separator = separating << 1 | self.after_separator;
        let mut quoted = self.quoted;
        let mut quotes = 0;
        let mut has_inner_quote = false;
        if masks.quote != 0 && self.syntax.quote.is_some() {
            quotes = masks.quote;
            let opening = quotes & (simd.prefix_xor(quotes) ^ quoted);
            has_inner_quote = opening & !after_separator != 0;
            if opening & !(after_separator | quotes << 1 | self.after_quote) != 0 {
                quotes = self.real_quotes(masks, &text.padded()[..start + 64]);
            }
            quoted ^= simd.prefix_xor(quotes);
        }
        // Only the first space of a run ends a cell, and spaces at the start of a row end none.
        if matches!(self.syntax.delimiter, Delimiter::Spaces) {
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
            has_escape,
            after_closed: after_quotes & !(quoted | quotes | separating),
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
            if quoted || doubled || starts_cell(&text[..start + bit], self.syntax.delimiter) {
                real |= 1 << bit;
                quoted = !quoted;
            }
        }
        real
    }
}

/// Returns where a long delimiter starts in the block that `text` begins with, and all the bytes that such
/// delimiters cover, which may reach into the next block. `taken` are covered by one from the block before.
#[inline(never)]
fn match_long(delimiter: LongDelimiter, first_bytes: u64, taken: u64, text: &[u8]) -> (u64, u128) {
    let delimiter = delimiter.as_bytes();
    let (mut starts, mut covered) = (0, u128::from(taken));
    let mut candidates = first_bytes & !taken;
    while candidates != 0 {
        let bit = candidates.trailing_zeros() as usize;
        // The text never ends within a delimiter, because it ends in a line end or has `LOOKAHEAD` bytes more.
        if delimiter.iter().zip(&text[bit..]).all(|(sought, byte)| sought == byte) {
            starts |= 1 << bit;
            covered |= ((1 << delimiter.len()) - 1) << bit;
        }
        candidates &= (candidates - 1) & !covered as u64;
    }
    (starts, covered)
}

/// The bytes of a block that follow an escape byte which is not escaped itself.
#[inline(always)]
fn escaped_bytes(mut escapes: u64, first_is_escaped: bool) -> u64 {
    let mut escaped = u64::from(first_is_escaped);
    escapes &= !escaped;
    while escapes != 0 {
        let first = escapes & escapes.wrapping_neg();
        escaped |= first << 1;
        escapes &= !(first | first << 1);
    }
    escaped
}

/// Whether the byte that follows `before` is escaped.
#[inline(always)]
pub(crate) fn is_escaped(before: &[u8], escape: u8) -> bool {
    before.iter().rev().take_while(|byte| **byte == escape).count() % 2 == 1
}

/// Whether the byte that follows `before` is the first of its cell, not counting spaces and tabs.
pub(crate) fn starts_cell(before: &[u8], delimiter: Delimiter) -> bool {
    if let Delimiter::Long(long) = delimiter {
        // Matches can overlap, so they are sought from the last byte that cannot be a part of one.
        let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
        let stop = before.iter().rposition(|byte| !delimiter.contains(*byte) && !is_blank(byte));
        let run = &before[stop.map_or(0, |at| at + 1)..];
        return match memchr::memmem::find_iter(run, long.as_bytes()).last() {
            Some(at) => run[at + long.as_bytes().len()..].iter().all(is_blank),
            None => run.iter().all(is_blank) && stop.is_none_or(|at| matches!(before[at], b'\r' | b'\n')),
        };
    }
    let separates = |byte: &u8| delimiter.contains(*byte) || matches!(byte, b'\r' | b'\n');
    let last = (before.iter().rev()).find(|byte| separates(byte) || !matches!(byte, b' ' | b'\t'));
    last.is_none_or(separates)
}

/// Whether the CR or LF at `at` is the last byte of a line end. Only the CR of a CRLF is not.
#[inline(always)]
pub(crate) fn ends_line(text: &[u8], at: usize) -> bool {
    text[at] == b'\n' || text[at + 1] != b'\n'
}
