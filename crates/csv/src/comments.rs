//! Hides the quotes in comment lines from the block scanner.

use crate::Delimiter;
use crate::blocks::starts_cell;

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
    pub fn blank_quotes(&mut self, text: &mut [u8], mark: u8, delimiter: Delimiter) {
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
