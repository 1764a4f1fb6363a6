//! Takes the padding and the quotes off one cell. `blocks.rs` follows the same rules to find where cells end.
//!
//! A parameter named `written` is a cell as it stands in the file.

use crate::Syntax;

impl Syntax {
    /// The cell without padding or enclosing quotes, ready to be parsed as any type but text. Unlike
    /// [`Self::unquote`], it also trims spaces inside the quotes, and does not unescape.
    #[inline]
    pub(crate) fn bare<'a>(&self, written: &'a [u8]) -> &'a [u8] {
        let cell = written.trim_ascii();
        self.enclosed(cell).map_or(cell, <[u8]>::trim_ascii)
    }

    /// What stands between the quotes, if `cell` starts and ends with one.
    #[inline]
    pub(crate) fn enclosed<'a>(&self, cell: &'a [u8]) -> Option<&'a [u8]> {
        match cell {
            [first, inner @ .., last] if Some(*first) == self.quote && first == last => Some(inner),
            _ => None,
        }
    }

    /// The cell's value as text: without padding or enclosing quotes, and unescaped. Spaces inside the quotes
    /// are kept. `scratch` holds the result if it is not a part of `written`.
    #[inline]
    pub(crate) fn unquote<'a>(&self, written: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let cell = written.trim_ascii();
        let Some(quote) = self.quote else {
            return cell;
        };
        scratch.clear();
        match cell {
            [first, inner @ .., last]
                if [*first, *last] == [quote; 2]
                    && memchr::memchr2(quote, self.escape.unwrap_or(quote), inner).is_none() =>
            {
                inner
            }
            [first, rest @ ..] if *first == quote => {
                let is_whole = self.unescape(rest, true, |piece| scratch.extend_from_slice(piece));
                if is_whole { scratch } else { cell }
            }
            // Python's writer escapes a quote without quoting its cell.
            _ if self.escape.is_some_and(|escape| cell.windows(2).any(|pair| pair == [escape, quote])) => {
                self.unescape(cell, false, |piece| scratch.extend_from_slice(piece));
                scratch
            }
            _ => cell,
        }
    }

    /// Whether the cell is quoted and goes on after its closing quote.
    pub(crate) fn has_text_after_quote(&self, written: &[u8]) -> bool {
        match written.trim_ascii() {
            [first, rest @ ..] if Some(*first) == self.quote => !self.unescape(rest, true, |_| {}),
            _ => false,
        }
    }

    /// Passes the text of `rest` to `append`, piece by piece. If `in_quotes`, it stops at the closing quote.
    /// Returns whether it has reached the end of `rest`.
    #[inline]
    fn unescape(&self, rest: &[u8], in_quotes: bool, mut append: impl FnMut(&[u8])) -> bool {
        let quote = self.sought_quote();
        let escape = self.escape.unwrap_or(quote);
        let (mut piece_start, mut searched) = (0, 0);
        while let Some(found) = memchr::memchr2(quote, escape, &rest[searched..]) {
            let at = searched + found;
            let next = rest.get(at + 1).copied();
            let is_pair = match rest[at] == quote {
                true => in_quotes && next == Some(quote),
                false => next == Some(quote) || next == Some(escape),
            };
            if is_pair {
                append(&rest[piece_start..at]);
                (piece_start, searched) = (at + 1, at + 2);
            } else if in_quotes && rest[at] == quote {
                append(&rest[piece_start..at]);
                return next.is_none();
            } else {
                searched = at + 1;
            }
        }
        append(&rest[piece_start..]);
        true
    }
}
