//! The rows that the windows of one `OVER` clause are cut from.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use arrow::array::{Array, RecordBatch};
use arrow::buffer::{Buffer, NullBuffer};
use colfeed_tensor::{bytes_of, elements_of};

/// The arguments of some calls of `history` and `future`, for each row in the order of their window. The
/// operator adds rows while the workers already copy windows out of the earlier ones.
#[derive(Default)]
pub(crate) struct BaseRows(RwLock<Segments>);

#[derive(Default)]
pub(crate) struct Segments {
    segments: VecDeque<Segment>,
    /// The first row of each of `segments`. They are kept apart so that a search touches little memory.
    segment_starts: VecDeque<u64>,
    partition_starts: VecDeque<u64>,
    rows: u64,
    has_nulls: bool,
}

/// Some consecutive base rows.
pub(super) struct Segment {
    /// A column for each distinct argument. Only elements are null, and never whole rows of a tensor.
    batch: RecordBatch,
    /// The bytes of each column's elements, and which of those are null.
    pub columns: Vec<(Buffer, Option<NullBuffer>)>,
}

impl BaseRows {
    pub fn read(&self) -> RwLockReadGuard<'_, Segments> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Segments> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The position of the last of `starts` that is not after `row`. Rows often come in order, so `guess` is
/// tried first.
#[inline]
fn last_at_or_before(starts: &VecDeque<u64>, row: u64, guess: usize) -> usize {
    match starts.get(guess).is_some_and(|start| *start <= row)
        && starts.get(guess + 1).is_none_or(|next| row < *next)
    {
        true => guess,
        false => starts.partition_point(|start| *start <= row) - 1,
    }
}

impl Segments {
    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn has_nulls(&self) -> bool {
        self.has_nulls
    }

    pub fn batches(&self) -> impl Iterator<Item = &RecordBatch> {
        self.segments.iter().map(|segment| &segment.batch)
    }

    pub fn partition_starts(&self) -> impl Iterator<Item = u64> {
        self.partition_starts.iter().copied()
    }

    pub fn start_partitions(&mut self, first_rows: impl IntoIterator<Item = u64>) {
        self.partition_starts.extend(first_rows);
    }

    pub fn push(&mut self, batch: RecordBatch) {
        let parts = |column| {
            (bytes_of(column), elements_of(column).nulls().filter(|own| own.null_count() > 0).cloned())
        };
        let columns: Vec<_> = batch.columns().iter().map(parts).collect();
        self.has_nulls |= columns.iter().any(|(_, nulls)| nulls.is_some());
        self.segment_starts.push_back(self.rows);
        self.rows += batch.num_rows() as u64;
        self.segments.push_back(Segment { batch, columns });
    }

    /// Drops the segments and partitions that lie wholly before `row`.
    pub(super) fn release_before(&mut self, row: u64) {
        while self.segment_starts.get(1).is_some_and(|next| *next <= row) {
            self.segment_starts.pop_front();
            self.segments.pop_front();
        }
        while self.partition_starts.get(1).is_some_and(|next| *next <= row) {
            self.partition_starts.pop_front();
        }
    }

    /// The rows so far of the partition that holds `row`. `position` is a guess at where it is, and is
    /// corrected.
    #[inline]
    pub(super) fn partition_of(&self, row: u64, position: &mut usize) -> Range<u64> {
        *position = last_at_or_before(&self.partition_starts, row, *position);
        self.partition_starts[*position]
            ..self.partition_starts.get(*position + 1).copied().unwrap_or(self.rows)
    }

    /// The segment that holds `row`, and all of its rows. `position` is as for [`Self::partition_of`].
    #[inline]
    pub(super) fn segment_of(&self, row: u64, position: &mut usize) -> (&Segment, Range<u64>) {
        *position = last_at_or_before(&self.segment_starts, row, *position);
        let end = self.segment_starts.get(*position + 1).copied().unwrap_or(self.rows);
        (&self.segments[*position], self.segment_starts[*position]..end)
    }
}
