//! The rows of a running query that an epoch still needs.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use super::chunks::RowChunk;
use crate::error::{Error, Result};
use crate::query::Batches;

/// A sliding range of a running query's rows. [`Self::read_until`] moves its end, and
/// [`Self::release_before`] its start.
pub(super) struct StreamedRows {
    /// The running query, or `None` once it has ended or failed.
    batches: Option<Batches>,
    /// The consecutive chunks that have been read and not released.
    chunks: VecDeque<Arc<RowChunk>>,
    rows_read: u64,
    /// A chunk that lies wholly before this row is dropped as it arrives, as when an epoch is resumed.
    oldest_needed: u64,
    /// The query's error. It is held back until the consumer needs a row that the query did not give, so that
    /// the batches before it are still delivered.
    error: Option<Error>,
}

impl StreamedRows {
    pub fn new(batches: Batches) -> Self {
        Self { batches: Some(batches), chunks: VecDeque::new(), rows_read: 0, oldest_needed: 0, error: None }
    }

    /// Reads until there are `min_rows` rows or the query ends, and returns how many have been read in all.
    ///
    /// Without `wait`, the call neither blocks nor fails. It returns `None` if the rows have not arrived.
    pub fn read_until(&mut self, min_rows: u64, wait: bool) -> Result<Option<u64>> {
        while self.rows_read < min_rows
            && let Some(batches) = &mut self.batches
        {
            let next = if wait { Poll::Ready(batches.next()) } else { batches.poll() };
            match next {
                Poll::Pending => return Ok(None),
                Poll::Ready(Some(Ok(batch))) => {
                    let chunk = RowChunk::new(self.rows_read, batch);
                    self.rows_read = chunk.rows.end;
                    if chunk.rows.end > self.oldest_needed {
                        self.chunks.push_back(Arc::new(chunk));
                    }
                }
                Poll::Ready(Some(Err(error))) => {
                    self.batches = None;
                    self.error = Some(error);
                }
                Poll::Ready(None) => self.batches = None,
            }
        }
        if self.rows_read < min_rows
            && let Some(error) = &self.error
        {
            return if wait { Err(error.clone()) } else { Ok(None) };
        }
        Ok(Some(self.rows_read))
    }

    /// The chunks that overlap `rows`, in order.
    pub fn chunks_holding(&self, rows: Range<u64>) -> Arc<[Arc<RowChunk>]> {
        let first = self.chunks.partition_point(|chunk| chunk.rows.end <= rows.start);
        self.chunks.range(first..).take_while(|chunk| chunk.rows.start < rows.end).cloned().collect()
    }

    /// Drops the chunks that lie wholly before `row`.
    pub fn release_before(&mut self, row: u64) {
        self.oldest_needed = row;
        while self.chunks.front().is_some_and(|chunk| chunk.rows.end <= row) {
            self.chunks.pop_front();
        }
    }
}
