//! Cuts the segments of a scan into pieces, and fetches remote row groups ahead of their jobs.
//!
//! The segments may come in any order, and may return to a row group many times, as those of a block shuffle do.
//! All of them are known at the start. So a row group's reader lives exactly until its last piece, with its
//! dictionaries and the pages that are partly read.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::group::{Cursors, GroupReader};
use super::page_table::PageBuffers;
use super::{FileRead, Footer, Footers};
use crate::error::Result;
use crate::exec::{RunContext, Segment};
use crate::source::columnar::PendingBatch;

/// A row group is *small* if it is within both of these limits. The bytes are the uncompressed size of the columns
/// that are read.
const SMALL_GROUP_BATCHES: usize = 8;
const SMALL_GROUP_BYTES: u64 = 64 << 20;
/// With more rows, the columns that are packed together would not fit the CPU's cache. A piece of a few columns
/// is not bound by this.
const MAX_ROWS: usize = 8192;
const FEW_COLUMNS: usize = 8;
/// A piece is made larger, up to this size, if it can then end where a loader's batch does.
const MAX_ALIGNED_BYTES: usize = 8 << 20;
/// A piece of a wide table is made larger, up to this size and this many rows, to pay for each column's
/// bookkeeping.
const MAX_WIDE_BYTES: usize = 16 << 20;
const WIDE_ROWS: usize = 1024;
/// The most row groups, bytes and pieces by which the requests for remote files run ahead of the jobs.
const MAX_GROUPS_AHEAD: usize = 32;
const MAX_BYTES_AHEAD: u64 = 128 << 20;
const MAX_PIECES_AHEAD: usize = 4096;

/// What decides how many rows a piece has.
#[derive(Clone, Copy)]
pub(in crate::source) struct PieceSize {
    /// The rows of a batch of any columnar table.
    pub batch_rows: usize,
    pub bytes_per_row: usize,
    pub columns: usize,
}

/// A row group of which some pieces are still to be made.
struct OpenGroup {
    reader: Arc<GroupReader>,
    rows_left: usize,
    piece_rows: usize,
    /// The cursors of the pieces so far, by the row at which they will stand.
    cursors: HashMap<usize, Cursors>,
}

struct PlannedPiece {
    batch: Result<PendingBatch>,
    /// For the first piece of a remote row group, the bytes that have been asked for.
    requested_bytes: Option<u64>,
}

struct Pieces<F> {
    footers: Arc<Footers>,
    /// What is left of the segments. Their ranges are rows.
    segments: VecDeque<Segment>,
    /// The ranges of all the segments, by file.
    wanted: HashMap<usize, Vec<Range<u64>>>,
    size: PieceSize,
    run: RunContext,
    buffers: PageBuffers,
    open_file: F,
    /// An entry is alive while one of the file's row groups is, or while it is `last_read`.
    reads: HashMap<usize, Weak<FileRead>>,
    last_read: Option<Arc<FileRead>>,
    /// By file and group.
    groups: HashMap<(usize, usize), OpenGroup>,
    rows_planned: usize,
    ahead: VecDeque<PlannedPiece>,
    /// The `requested_bytes` in `ahead`.
    requests_ahead: VecDeque<u64>,
    groups_begun: usize,
}

/// The pieces of `segments`, in order. `open_file` says what to read of a file. It may be called again for a file
/// that the segments come back to.
pub(in crate::source) fn pieces<F: Fn(usize, Footer) -> Result<FileRead>>(
    footers: Arc<Footers>,
    segments: Vec<Segment>,
    size: PieceSize,
    run: &RunContext,
    open_file: F,
) -> impl Iterator<Item = Result<PendingBatch>> + use<F> {
    let mut wanted: HashMap<usize, Vec<Range<u64>>> = HashMap::new();
    for segment in &segments {
        wanted.entry(segment.file).or_default().push(segment.range.clone());
    }
    Pieces {
        footers,
        segments: segments.into(),
        wanted,
        size,
        run: run.clone(),
        buffers: PageBuffers::default(),
        open_file,
        reads: HashMap::new(),
        last_read: None,
        groups: HashMap::new(),
        rows_planned: 0,
        ahead: VecDeque::new(),
        requests_ahead: VecDeque::new(),
        groups_begun: 0,
    }
}

impl<F: Fn(usize, Footer) -> Result<FileRead>> Pieces<F> {
    /// What is read of the file of the first segment.
    fn file_read(&mut self) -> Result<Arc<FileRead>> {
        let file = self.segments[0].file;
        let read = match self.reads.get(&file).and_then(Weak::upgrade) {
            Some(read) => read,
            None => {
                let upcoming = self.segments.iter().map(|segment| segment.file);
                Arc::new((self.open_file)(file, self.footers.first_of(upcoming, &self.run.workers)?)?)
            }
        };
        self.reads.insert(file, Arc::downgrade(&read));
        Ok(self.last_read.insert(read).clone())
    }

    fn piece_rows(&self, reader: &GroupReader, group_rows: usize) -> usize {
        let PieceSize { batch_rows, bytes_per_row, columns } = self.size;
        let (bytes, unpaged_bytes) = reader.uncompressed_bytes();
        let is_small = group_rows <= SMALL_GROUP_BATCHES * batch_rows && bytes <= SMALL_GROUP_BYTES;
        // Cursors would make the pieces of one group wait for each other, so whole groups run side by side.
        if is_small && (self.run.order_rests_on_batches || unpaged_bytes > bytes / 8) {
            return group_rows;
        }
        if self.run.order_rests_on_batches {
            return batch_rows;
        }
        let cached_rows = if columns > FEW_COLUMNS { batch_rows.min(MAX_ROWS) } else { batch_rows };
        let rows = cached_rows.max(columns.min(WIDE_ROWS).min(MAX_WIDE_BYTES / bytes_per_row));
        let multiple = self.run.row_multiple;
        let aligned = match rows >= multiple {
            true => (rows + multiple / 2) / multiple * multiple,
            false if multiple.saturating_mul(bytes_per_row) <= MAX_ALIGNED_BYTES => multiple,
            false => rows,
        };
        aligned.min(self.run.max_batch_rows)
    }

    fn open_group(&self, file: usize, read: &Arc<FileRead>, group: usize) -> OpenGroup {
        let rows = read.footer.rows_of(group);
        let in_group = |row: u64| (row.clamp(rows.start, rows.end) - rows.start) as usize;
        let wanted = self.wanted[&file].iter().map(|range| in_group(range.start)..in_group(range.end));
        let wanted: Vec<Range<usize>> = wanted.filter(|range| !range.is_empty()).collect();
        let rows_left = wanted.iter().map(ExactSizeIterator::len).sum();
        let reader = GroupReader::new(&self.footers.files, file, read, group, wanted, &self.buffers);
        let piece_rows = self.piece_rows(&reader, in_group(rows.end));
        OpenGroup { reader: Arc::new(reader), rows_left, piece_rows, cursors: HashMap::new() }
    }

    /// The file's read and the row group in which the next piece starts. It drops the segments that have ended.
    fn next_group(&mut self) -> Result<Option<(Arc<FileRead>, usize)>> {
        while let Some(Segment { range, .. }) = self.segments.front().cloned() {
            if !range.is_empty() {
                let read = self.file_read()?;
                if let Some(group) = read.footer.group_holding(range.start) {
                    return Ok(Some((read, group)));
                }
            }
            self.segments.pop_front();
        }
        Ok(None)
    }

    fn plan_piece(&mut self) -> Result<Option<PlannedPiece>> {
        let Some((read, group)) = self.next_group()? else {
            return Ok(None);
        };
        let Segment { file, range, .. } = self.segments[0].clone();
        let mut requested_bytes = None;
        let mut open = match self.groups.remove(&(file, group)) {
            Some(open) => open,
            None => {
                let open = self.open_group(file, &read, group);
                if !self.footers.files[file].is_local() {
                    open.reader.source()?;
                    let sizes = read.chunks(group).map(|chunk| chunk.compressed_size() as u64);
                    requested_bytes = Some(sizes.fold(0, u64::saturating_add).min(MAX_BYTES_AHEAD));
                }
                open
            }
        };
        let group_rows = read.footer.rows_of(group);
        let available = (range.end.min(group_rows.end) - range.start) as usize;
        let multiple = self.run.row_multiple;
        let is_aligned = open.piece_rows < available && open.piece_rows.is_multiple_of(multiple);
        let count =
            available.min(open.piece_rows - if is_aligned { self.rows_planned % multiple } else { 0 });
        let first = (range.start - group_rows.start) as usize;
        let rows = first..first + count;
        self.rows_planned += count;
        self.segments[0].range.start += count as u64;

        let reader = open.reader.clone();
        let new_cursors = || reader.cursors_from(&rows, open.piece_rows.min(available));
        let cursors = open.cursors.remove(&rows.start).unwrap_or_else(new_cursors);
        open.rows_left -= count;
        if open.rows_left > 0 {
            open.cursors.insert(rows.end, cursors.clone());
            self.groups.insert((file, group), open);
        }
        let load = Box::new(move || reader.load(&rows, &cursors));
        let batch = PendingBatch { file, rows: range.start..range.start + count as u64, load };
        Ok(Some(PlannedPiece { batch: Ok(batch), requested_bytes }))
    }

    /// The lead grows with the row groups that have been begun, so that a look at the first rows costs little.
    fn should_plan_ahead(&self) -> bool {
        self.requests_ahead.len() < self.groups_begun.min(MAX_GROUPS_AHEAD)
            && self.requests_ahead.iter().sum::<u64>() < MAX_BYTES_AHEAD
            && self.ahead.len() < MAX_PIECES_AHEAD
    }
}

impl<F: Fn(usize, Footer) -> Result<FileRead>> Iterator for Pieces<F> {
    type Item = Result<PendingBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ahead.is_empty() || self.should_plan_ahead() {
            let piece = self.plan_piece().unwrap_or_else(|error| {
                self.segments.clear();
                Some(PlannedPiece { batch: Err(error), requested_bytes: None })
            });
            let Some(piece) = piece else {
                break;
            };
            self.requests_ahead.extend(piece.requested_bytes);
            self.ahead.push_back(piece);
        }
        let piece = self.ahead.pop_front()?;
        if piece.requested_bytes.is_some() {
            self.requests_ahead.pop_front();
            self.groups_begun += 1;
        }
        Some(piece.batch)
    }
}
