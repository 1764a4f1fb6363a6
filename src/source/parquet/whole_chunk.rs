//! Decodes all of a chunk at once, if its numbers hardly repeat and yet have a dictionary.
//!
//! That is how pyarrow and Spark store measurements by default. The dictionary is then about as large as the numbers,
//! and has to be kept until the chunk's last piece. Keeping the numbers in its place takes little more memory, and they
//! can be looked up while the dictionary is still in the CPU's cache.

use std::sync::{Arc, Mutex, OnceLock};

use arrow::array::ArrayRef;
use colfeed_tensor::OutputPool;
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;

use super::bytes::ByteSource;
use super::group::{Patience, lock};
use super::paged::{PagedChunk, PagedLayout};
use super::statistics::dictionary_bytes;

/// A shorter chunk is only a piece or two, which are better decoded just before they are packed.
const MIN_ROWS: usize = 16 << 10;

pub(super) struct WholeChunk {
    layout: PagedLayout,
    rows: usize,
    /// The job that decodes the chunk holds this.
    turn: Mutex<()>,
    decoded: OnceLock<ArrayRef>,
}

impl WholeChunk {
    /// `None` unless the chunk is long, and its numbers take at most half as much again as its dictionary.
    pub fn of(layout: &PagedLayout, chunk: &ColumnChunkMetaData, rows: usize) -> Option<Self> {
        let decoded_bytes = layout.number_bytes_per_row()?.checked_mul(rows)? as u64;
        (rows >= MIN_ROWS && decoded_bytes / 3 * 2 <= dictionary_bytes(chunk)).then(|| Self {
            layout: layout.clone(),
            rows,
            turn: Mutex::default(),
            decoded: OnceLock::new(),
        })
    }

    /// Decodes the chunk into `pool`, unless that has been done. Returns false if it would have had to wait for
    /// another job.
    pub fn load(
        &self,
        chunk: &ColumnChunkMetaData,
        source: &Arc<ByteSource>,
        pool: &OutputPool,
        patience: Patience,
    ) -> Result<bool> {
        if self.decoded.get().is_none()
            && let Some(_turn) = lock(&self.turn, patience)
            && self.decoded.get().is_none()
        {
            let (paged, rows) = (PagedChunk::new(self.layout.clone()), 0..self.rows);
            let claimed = paged.claim(chunk, source, &rows, std::slice::from_ref(&rows))?;
            let loaded = paged.load(chunk, source, &rows, &claimed, None, Patience::Wait)?;
            let numbers = paged.decode(&loaded.expect("it has waited"), pool)?;
            self.decoded.get_or_init(|| numbers);
        }
        Ok(self.decoded.get().is_some())
    }

    /// The chunk must have been loaded.
    pub fn numbers(&self) -> &ArrayRef {
        self.decoded.get().expect("it is loaded")
    }
}
