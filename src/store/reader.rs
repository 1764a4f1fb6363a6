//! Reads an object in order, while the next few ranges are being fetched.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use super::object::{HEAD_BYTES, Object, PIECE_BYTES, PIECES_AT_ONCE, RangeRequest};

/// A range of an object as `Read` and `Seek`. Seek positions are offsets in the object, and `SeekFrom::End`
/// counts from the end of the range.
pub(crate) struct RangeReader {
    object: Object,
    /// What is left to read.
    range: Range<u64>,
    /// The requests for the next pieces, in order.
    ahead: VecDeque<Arc<RangeRequest>>,
    /// How many requests to keep under way. It starts at 1 and doubles with each piece that is used up, so
    /// that a look at the first rows costs little.
    max_ahead: usize,
}

impl RangeReader {
    pub fn new(object: Object, range: Range<u64>) -> Self {
        Self { object, range, ahead: VecDeque::new(), max_ahead: 1 }
    }

    /// For a range that will be read to its end, and must not be empty. Its first piece is asked for at once.
    pub fn started(object: Object, range: Range<u64>) -> Self {
        let first = object.request(range.start..range.end.min(range.start + PIECE_BYTES));
        Self { object, range, ahead: VecDeque::from([first]), max_ahead: PIECES_AT_ONCE }
    }
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Range { start, end } = self.range;
        if start >= end {
            return Ok(0);
        }
        while self.ahead.pop_front_if(|request| request.range.end <= start).is_some() {
            self.max_ahead = (2 * self.max_ahead).min(PIECES_AT_ONCE);
        }
        while self.ahead.len() < self.max_ahead {
            let next = self.ahead.back().map_or(start, |last| last.range.end);
            if next >= end {
                break;
            }
            let piece_end = if next < HEAD_BYTES {
                // A piece that ends with the head comes from the bucket's cache.
                HEAD_BYTES
            } else if self.max_ahead == 1 {
                // The first piece is small, since the caller may need only a few bytes.
                next + HEAD_BYTES
            } else {
                next + PIECE_BYTES
            };
            self.ahead.push_back(self.object.fetch(next..piece_end.min(end)));
        }
        let request = &self.ahead[0];
        let bytes = request.wait().map_err(io::Error::other)?;
        let offset = (start - request.range.start) as usize;
        let read = (&bytes[offset..]).take(end - start).read(buffer)?;
        self.range.start += read as u64;
        Ok(read)
    }
}

impl Seek for RangeReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let start = match to {
            SeekFrom::Start(start) => Some(start),
            SeekFrom::End(by) => self.range.end.checked_add_signed(by),
            SeekFrom::Current(by) => self.range.start.checked_add_signed(by),
        };
        let start = start.ok_or(io::ErrorKind::InvalidInput)?;
        if self.ahead.front().is_some_and(|first| start < first.range.start) {
            self.ahead = VecDeque::new();
            self.max_ahead = 1;
        }
        self.range.start = start;
        Ok(start)
    }
}
