//! The rows of a running query that an epoch still needs.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;

use super::chunks::RowChunk;
use crate::error::{Error, Result};
use crate::query::Batches;

pub(super) struct StreamedRows {
    /// `None` once it has ended.
    batches: Option<Batches>,
    chunks: VecDeque<Arc<RowChunk>>,
    rows_read: u64,
    oldest_needed: u64,
    /// Kept back until the consumer needs a row that lies past it.
    error: Option<Error>,
}

impl StreamedRows {
    pub fn new(batches: Batches) -> Self {
        Self { batches: Some(batches), chunks: VecDeque::new(), rows_read: 0, oldest_needed: 0, error: None }
    }

    /// The rows read, once that is at least `wanted` or all that there are. Without `wait`, it is
    /// `None` if they are not there yet.
    pub fn reach(&mut self, wanted: u64, wait: bool) -> Result<Option<u64>> {
        while let Some(batches) = self.batches.as_mut().filter(|_| self.rows_read < wanted) {
            match if wait { Poll::Ready(batches.next()) } else { batches.poll() } {
                Poll::Pending => return Ok(None),
                Poll::Ready(Some(Ok(batch))) => {
                    let chunk = RowChunk::new(self.rows_read, batch);
                    self.rows_read = chunk.rows.end;
                    if chunk.rows.end > self.oldest_needed {
                        self.chunks.push_back(Arc::new(chunk));
                    }
                }
                Poll::Ready(end) => (self.batches, self.error) = (None, end.and_then(Result::err)),
            }
        }
        match self.error.as_ref().filter(|_| self.rows_read < wanted) {
            Some(error) if wait => Err(error.clone()),
            Some(_) => Ok(None),
            None => Ok(Some(self.rows_read)),
        }
    }

    pub fn holding(&self, rows: Range<u64>) -> Arc<[Arc<RowChunk>]> {
        let first = self.chunks.partition_point(|chunk| chunk.rows.end <= rows.start);
        self.chunks.range(first..).take_while(|chunk| chunk.rows.start < rows.end).cloned().collect()
    }

    pub fn release_before(&mut self, row: u64) {
        self.oldest_needed = row;
        while self.chunks.pop_front_if(|chunk| chunk.rows.end <= row).is_some() {}
    }
}
