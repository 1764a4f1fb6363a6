//! Reads an object in order, with several ranges on their way.

use std::collections::VecDeque;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use super::object::{HEAD_BYTES, Object, PIECE_BYTES, PIECES_AT_ONCE, RangeRequest};

pub(crate) struct RangeReader {
    object: Object,
    /// What is left to read.
    range: Range<u64>,
    ahead: VecDeque<Arc<RangeRequest>>,
    /// It grows with each piece that is read to its end, so a look at the first rows costs little.
    depth: usize,
}

impl RangeReader {
    pub fn new(object: Object, range: Range<u64>) -> Self {
        Self { object, range, ahead: VecDeque::new(), depth: 1 }
    }
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Range { start, end } = self.range;
        if start >= end {
            return Ok(0);
        }
        while self.ahead.pop_front_if(|fetch| fetch.range.end <= start).is_some() {
            self.depth = (2 * self.depth).min(PIECES_AT_ONCE);
        }
        while self.ahead.len() < self.depth {
            let next = self.ahead.back().map_or(start, |last| last.range.end);
            let piece_end = match (next < HEAD_BYTES, self.depth) {
                _ if next >= end => break,
                (true, _) => HEAD_BYTES,
                (false, 1) => next + HEAD_BYTES,
                (false, _) => next + PIECE_BYTES,
            };
            self.ahead.push_back(self.object.fetch(next..piece_end.min(end)));
        }
        let fetch = &self.ahead[0];
        let bytes = fetch.wait().map_err(io::Error::other)?;
        let read = (&bytes[(start - fetch.range.start) as usize..]).take(end - start).read(buffer)?;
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
            (self.ahead, self.depth) = (VecDeque::new(), 1);
        }
        self.range.start = start;
        Ok(start)
    }
}
