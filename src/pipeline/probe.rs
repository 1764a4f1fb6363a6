//! Joins one batch of the probe side with a [`JoinTable`].
//!
//! The result is in the order of the probe side. The matches of one row are in the order of the build side,
//! and a row that is kept without a match stands at its own place. Rows of the build side that are kept by
//! themselves can be known only at the end, and come last.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::SchemaRef;
use colfeed_tensor::{OutputPool, take_rows};
use datafusion::common::{JoinSide, JoinType};
use datafusion::physical_plan::joins::utils::ColumnIndex;

use super::join_table::{JoinTable, NO_KEY};
use super::stages::rows_where;
use crate::error::Result;
use crate::exec::batch_of;
use crate::exec::{Job, Jobs};

/// Takes the place of a build row beside a probe row that has no match. It equals [`NO_KEY`], so that the
/// keys found in a table with unique keys can be used as its rows unchanged.
const NO_ROW: u32 = NO_KEY;

/// Rows of a join's result, as indices into its two sides. A side that is empty here has no column in the
/// result, or is all null.
#[derive(Default)]
struct JoinedRows {
    probe: Vec<u32>,
    build: Vec<u32>,
    /// Whether each row has a match, for a join that gives this as a column.
    marks: Vec<bool>,
}

/// How far one batch has been joined.
struct Probe {
    table: Arc<JoinTable>,
    batch: RecordBatch,
    /// The number of each row's key in the table.
    keys: Vec<u32>,
    /// Whether each row has had a match so far.
    matched: Vec<bool>,
    /// The next row to look at, and how many rows with its key have been paired with it already.
    row: usize,
    paired: usize,
    piece_rows: usize,
    pool: OutputPool,
}

/// Returns the joined rows in pieces of about `piece_rows`. The iterator finds each piece's rows, and the job
/// copies them.
pub(super) fn probe(
    table: &Arc<JoinTable>,
    batch: RecordBatch,
    piece_rows: usize,
    pool: &OutputPool,
) -> Result<Jobs<RecordBatch>> {
    let plan = &table.plan;
    let encoded = plan.probe_keys(&batch)?;
    let mut keys = vec![NO_KEY; batch.num_rows()];
    table.keys.find_all(&encoded.bytes, encoded.ranges(), |row, _, key| keys[row] = key.unwrap_or(NO_KEY));
    // `NOT IN` drops a row whose answer is unknown, just as it does one with a match.
    let mut matched = vec![plan.is_not_in && table.has_null_key(); batch.num_rows()];
    for row in encoded.null_rows() {
        keys[row] = NO_KEY;
        matched[row] = plan.is_not_in && table.batch.num_rows() > 0;
    }
    let only_marks = matches!(plan.join_type, JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark);
    if only_marks && plan.filter.is_none() {
        // All rows with one key are marked together, so the first shows whether that has been seen to.
        let is_new = |rows: &&[u32]| {
            rows.first().is_some_and(|row| !table.matched[*row as usize].load(Ordering::Relaxed))
        };
        keys.iter().map(|key| table.rows_with(*key)).filter(is_new).for_each(|rows| mark(table, rows));
        return Ok(Box::new(std::iter::empty()));
    }
    let (table, pool) = (table.clone(), pool.clone());
    Ok(Box::new(Probe { table, batch, keys, matched, row: 0, paired: 0, piece_rows, pool }))
}

/// The query thread reads the marks only after it has the results of all jobs, which orders the two.
fn mark(table: &JoinTable, build_rows: &[u32]) {
    for matched in build_rows.iter().map(|row| &table.matched[*row as usize]) {
        // Writing only once keeps the cores from taking the cache line from each other.
        if !matched.load(Ordering::Relaxed) {
            matched.store(true, Ordering::Relaxed);
        }
    }
}

impl Iterator for Probe {
    type Item = Result<Job<RecordBatch>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.row == self.keys.len() {
            return None;
        }
        let (table, batch, pool) = (self.table.clone(), self.batch.clone(), self.pool.clone());
        Some(self.next_rows().map(|rows| -> Job<RecordBatch> {
            Box::new(move || {
                rows.gather(&table.plan.columns, &table.plan.schema, &table, Some(&batch), &pool)
            })
        }))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, (self.row == self.keys.len()).then_some(0))
    }
}

impl Probe {
    /// Moves on by up to `piece_rows` pairs of rows with equal keys, and returns them.
    fn next_pairs(&mut self) -> JoinedRows {
        use JoinType::*;
        let table = &*self.table;
        let one_is_enough =
            matches!(table.plan.join_type, RightSemi | RightAnti | RightMark) && table.plan.filter.is_none();
        let room = self.piece_rows.min(self.keys.len());
        let (mut probe, mut build) = (Vec::with_capacity(room), Vec::with_capacity(room));
        let (mut row, mut paired) = (self.row, self.paired);
        while row < self.keys.len() && probe.len() < self.piece_rows {
            match table.rows_with(self.keys[row]) {
                [] => {}
                [first, rest @ ..] if rest.is_empty() || one_is_enough => {
                    probe.push(row as u32);
                    build.push(*first);
                }
                several => {
                    let unpaired = &several[paired..];
                    let taken = &unpaired[..unpaired.len().min(self.piece_rows - probe.len())];
                    build.extend_from_slice(taken);
                    probe.resize(build.len(), row as u32);
                    if taken.len() < unpaired.len() {
                        paired += taken.len();
                        break;
                    }
                    paired = 0;
                }
            }
            row += 1;
        }
        (self.row, self.paired) = (row, paired);
        JoinedRows { probe, build, marks: Vec::new() }
    }

    /// The rows of the next piece of the usual join, which only looks up each row's key in a table with
    /// unique keys. Returns `None` for any other join.
    fn next_looked_up(&mut self) -> Option<JoinedRows> {
        let plan = &self.table.plan;
        let is_lookup = matches!(plan.join_type, JoinType::Inner | JoinType::Right) && plan.filter.is_none();
        if !is_lookup || !self.table.has_unique_keys() {
            return None;
        }
        let rows = self.row..self.keys.len().min(self.row + self.piece_rows);
        self.row = rows.end;
        let mut probe: Vec<u32> = (rows.start as u32..rows.end as u32).collect();
        let mut build = self.keys[rows].to_vec();
        if plan.join_type == JoinType::Inner && build.contains(&NO_ROW) {
            probe.retain(|row| self.keys[*row as usize] != NO_KEY);
            build.retain(|row| *row != NO_ROW);
        }
        Some(JoinedRows { probe, build, marks: Vec::new() })
    }

    /// The rows of the next piece.
    fn next_rows(&mut self) -> Result<JoinedRows> {
        if let Some(rows) = self.next_looked_up() {
            return Ok(rows);
        }
        let first_row = self.row as u32;
        let mut pairs = self.next_pairs();
        let table = &*self.table;
        if let Some(filter) = &table.plan.filter
            && !pairs.probe.is_empty()
        {
            let inputs = pairs.gather(
                filter.column_indices(),
                filter.schema(),
                table,
                Some(&self.batch),
                &self.pool,
            )?;
            let passes = rows_where(&**filter.expression(), &inputs)?;
            let kept = |rows: &[u32]| passes.values().set_indices().map(|at| rows[at]).collect();
            pairs = JoinedRows { probe: kept(&pairs.probe), build: kept(&pairs.build), marks: Vec::new() };
        }
        if table.plan.tracks_build_rows() {
            mark(table, &pairs.build);
        }
        if matches!(table.plan.join_type, JoinType::Inner | JoinType::Left) {
            return Ok(pairs);
        }
        pairs.probe.iter().for_each(|row| self.matched[*row as usize] = true);
        // These rows have now met all the rows with their key.
        let finished = first_row..self.row as u32;
        let has_match = |row: &u32| self.matched[*row as usize];
        let only = |probe: Vec<u32>| JoinedRows { probe, ..JoinedRows::default() };
        Ok(match table.plan.join_type {
            JoinType::Right | JoinType::Full => pairs.with_unmatched(finished.filter(|row| !has_match(row))),
            JoinType::RightSemi => only(finished.filter(has_match).collect()),
            JoinType::RightAnti => only(finished.filter(|row| !has_match(row)).collect()),
            JoinType::RightMark => JoinedRows {
                marks: finished.clone().map(|row| has_match(&row)).collect(),
                ..only(finished.collect())
            },
            _only_build_rows => JoinedRows::default(),
        })
    }
}

/// The pieces that have the build side's own rows, or `None` if the join keeps none. All probes must be done.
pub(super) fn leftover_pieces(
    table: &Arc<JoinTable>,
    piece_rows: usize,
    pool: &OutputPool,
) -> Option<Jobs<RecordBatch>> {
    if !table.plan.tracks_build_rows() {
        return None;
    }
    let (table, pool) = (table.clone(), pool.clone());
    Some(Box::new((0..table.matched.len()).step_by(piece_rows).map(move |start| {
        let (table, pool) = (table.clone(), pool.clone());
        let job = move || {
            let has_match = |row: &u32| table.matched[*row as usize].load(Ordering::Relaxed);
            let is_kept = |row: &u32| match table.plan.join_type {
                JoinType::LeftMark => true,
                JoinType::LeftSemi => has_match(row),
                _ => !has_match(row),
            };
            let end = table.matched.len().min(start + piece_rows);
            let build: Vec<u32> = (start as u32..end as u32).filter(is_kept).collect();
            let rows = JoinedRows { probe: Vec::new(), marks: build.iter().map(has_match).collect(), build };
            rows.gather(&table.plan.columns, &table.plan.schema, &table, None, &pool)
        };
        Ok(Box::new(job) as Job<RecordBatch>)
    })))
}

impl JoinedRows {
    /// Adds probe rows that have no match, each at its place. They must be in order.
    fn with_unmatched(self, unmatched: impl Iterator<Item = u32>) -> Self {
        let mut merged = Self::default();
        let mut copied = 0;
        for row in unmatched {
            let before = copied + self.probe[copied..].iter().take_while(|paired| **paired < row).count();
            merged.probe.extend(self.probe[copied..before].iter().chain([&row]));
            merged.build.extend(self.build[copied..before].iter().chain([&NO_ROW]));
            copied = before;
        }
        merged.probe.extend(&self.probe[copied..]);
        merged.build.extend(&self.build[copied..]);
        merged
    }

    /// Copies `columns` of these rows into a batch. With no `probe` batch, that side is all null.
    fn gather(
        &self,
        columns: &[ColumnIndex],
        schema: &SchemaRef,
        table: &JoinTable,
        probe: Option<&RecordBatch>,
        pool: &OutputPool,
    ) -> Result<RecordBatch> {
        let rows = self.probe.len().max(self.build.len());
        let nulls = self
            .build
            .contains(&NO_ROW)
            .then(|| NullBuffer::new(BooleanBuffer::collect_bool(rows, |at| self.build[at] != NO_ROW)));
        let in_range = self.build.iter().map(|row| if *row == NO_ROW { 0 } else { *row });
        let build_rows = UInt32Array::new(in_range.collect(), nulls);
        // If each row has one match, as is usual, the probe side needs no copy.
        let first = self.probe.first().copied().unwrap_or(0);
        let is_run =
            self.probe.iter().zip(first..).fold(true, |all, (row, expected)| all & (*row == expected));
        let probe_rows = (!is_run).then(|| UInt32Array::from(self.probe.clone()));
        let column = |(at, column): (usize, &ColumnIndex)| -> Result<ArrayRef> {
            Ok(match (column.side, probe, &probe_rows) {
                _ if rows == 0 => new_null_array(schema.field(at).data_type(), 0),
                (JoinSide::Left, ..) if table.batch.num_rows() > 0 => {
                    take_rows(table.batch.column(column.index), &build_rows, pool)?
                }
                (JoinSide::Right, Some(probe), Some(own)) => {
                    take_rows(probe.column(column.index), own, pool)?
                }
                (JoinSide::Right, Some(probe), None) => {
                    probe.column(column.index).slice(first as usize, rows)
                }
                (JoinSide::Left | JoinSide::Right, ..) => new_null_array(schema.field(at).data_type(), rows),
                (JoinSide::None, ..) => Arc::new(BooleanArray::from(self.marks.clone())),
            })
        };
        batch_of(schema, columns.iter().enumerate().map(column).collect::<Result<_>>()?, rows)
    }
}
