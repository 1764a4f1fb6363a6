//! Hides the quotes in comment lines from the block scanner.

use crate::Syntax;
use crate::blocks::{is_escaped, starts_cell};

/// Replaces the quotes in comment lines with spaces, so that the block scanner need not know about
/// comments. It follows the same rules for quotes as `blocks.rs`, because a line inside a quoted cell is no
/// comment.
#[derive(Default)]
pub(crate) struct CommentScanner {
    /// The offset up to which the text has been handled.
    scanned: usize,
    in_quotes: bool,
    in_comment: bool,
    /// The offset just after the last closing quote.
    after_quote: usize,
}

impl CommentScanner {
    /// Handles what has been added to `text` since the last call. `mark` is the byte that starts a comment.
    pub fn blank_quotes(&mut self, text: &mut [u8], mark: u8, syntax: Syntax) {
        let Some(quote) = syntax.quote else {
            return;
        };
        loop {
            let rest = &text[self.scanned..];
            let found = match self.in_comment {
                true => memchr::memchr3(quote, b'\r', b'\n', rest),
                false => memchr::memchr2(quote, mark, rest),
            };
            let Some(at) = found.map(|found| self.scanned + found) else {
                self.scanned = text.len();
                return;
            };
            self.scanned = at + 1;
            match text[at] == quote {
                true if self.in_comment => text[at] = b' ',
                true if syntax.escape.is_some_and(|escape| is_escaped(&text[..at], escape)) => {}
                true if self.in_quotes => (self.in_quotes, self.after_quote) = (false, at + 1),
                true => self.in_quotes = at == self.after_quote || starts_cell(&text[..at], syntax.delimiter),
                false if self.in_comment => self.in_comment = false,
                false => {
                    self.in_comment =
                        !self.in_quotes && matches!(text[..at].last(), None | Some(b'\r' | b'\n'))
                }
            }
        }
    }
}
