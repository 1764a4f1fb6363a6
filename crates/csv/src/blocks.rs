//! Walks text 64 bytes at a time, and works out which bytes are inside quotes.

use crate::Delimiter;
use crate::simd::{Masks, Simd, set_bits};
use crate::text::{MARGIN, PaddedText};

/// Bit `i` of each mask stands for the byte at `start + i`.
pub(crate) struct ByteBlock {
    pub start: usize,
    /// Delimiters and line ends that end a cell.
    pub separators: u64,
    /// Every CR and LF, in quotes or not.
    pub line_ends: u64,
    /// The bytes that follow a quote which opens or closes a cell.
    pub after_quotes: u64,
    pub has_quote: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct BlockScanner {
    delimiter: Delimiter,
    pub next: usize,
    /// All ones when the next block starts inside quotes.
    quoted: u64,
    /// Whether the byte before the next block is a delimiter or line end: 0 or 1.
    after_separator: u64,
    /// Whether that byte is a quote that opened or closed a cell: 0 or 1.
    after_quote: u64,
}

impl BlockScanner {
    /// For text that starts at the start of a row.
    pub fn new(delimiter: Delimiter) -> Self {
        Self { delimiter, next: MARGIN, quoted: 0, after_separator: 1, after_quote: 0 }
    }

    pub fn in_quotes(&self) -> bool {
        self.quoted != 0
    }

    /// Walks on before `limit` while blocks have no quote or line end, which is most of a wide
    /// row. `visit` gets the next of `slots` and each block's separators.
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
            (self.next, self.after_quote) = (next, 0);
            self.after_separator = u64::from(text.padded()[next - 1] == delimiter);
        }
    }

    #[inline(always)]
    pub fn advance(&mut self, simd: impl Simd, text: &PaddedText) -> ByteBlock {
        let start = self.next;
        let bytes = text.padded()[start..].first_chunk().expect("the margin is a block long");
        let mut masks = simd.masks(bytes, self.delimiter.bytes());
        if text.end() - start < 64 {
            let present = (1 << (text.end() - start)) - 1;
            masks.delimiter &= present;
            masks.line_end &= present;
            masks.quote &= present;
        }
        let separating = masks.delimiter | masks.line_end;
        let after_separator = separating << 1 | self.after_separator;
        let mut quoted = self.quoted;
        let mut quotes = 0;
        if masks.quote != 0 && self.delimiter != Delimiter::None {
            quotes = masks.quote;
            let opening = quotes & (simd.prefix_xor(quotes) ^ quoted);
            if opening & !(after_separator | quotes << 1 | self.after_quote) != 0 {
                quotes = self.real_quotes(masks, &text.padded()[..start + 64]);
            }
            quoted ^= simd.prefix_xor(quotes);
        }
        if self.delimiter == Delimiter::Spaces {
            masks.delimiter &= !after_separator;
        }
        let after_quotes = quotes << 1 | self.after_quote;
        self.next += 64;
        self.quoted = ((quoted as i64) >> 63) as u64;
        self.after_separator = separating >> 63;
        self.after_quote = quotes >> 63;
        ByteBlock {
            start,
            separators: (masks.delimiter | masks.line_end) & !quoted,
            line_ends: masks.line_end,
            after_quotes,
            has_quote: quotes != 0,
        }
    }

    /// The quotes that open or close a cell, for a block where counting them is not enough: one
    /// has spaces before it, or stands in the middle of a cell. `text` ends with that block.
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

/// Whether only padding stands between the end of `before` and the start of its last cell.
pub(crate) fn starts_cell(before: &[u8], delimiter: Delimiter) -> bool {
    let separates = |byte: &u8| delimiter.bytes().contains(byte) || matches!(byte, b'\r' | b'\n');
    let last = (before.iter().rev()).find(|byte| separates(byte) || !matches!(byte, b' ' | b'\t'));
    last.is_none_or(separates)
}

/// Whether the CR or LF at `at` completes a line end, as the CR of a CRLF does not.
#[inline(always)]
pub(crate) fn ends_line(text: &[u8], at: usize) -> bool {
    text[at] == b'\n' || text[at + 1] != b'\n'
}
