//! The right side of an `ASOF JOIN` in memory, sorted by key and time, and the search of it.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{SortOptions, concat_batches, filter, filter_record_batch};
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, Rows, SortField};
use colfeed_tensor::{KeyTable, OutputPool, take_rows};
use datafusion::physical_plan::ExecutionPlan;

use super::{AsOfJoinExec, AsOfMatch, Compared, can_match};
use crate::error::{Error, Result};
use crate::exec::{RunContext, batch_of};
use crate::pipeline::join_keys::KeyEncoder;
use crate::sort::{SortKey, codes_of, has_codes, sorted_order};

/// About how much memory a row needs beside its own values, for its key, its time and the sort.
const INDEX_BYTES_PER_ROW: usize = 64;

/// The times of the table's rows, in a form that is quick to compare.
enum Times {
    Codes(Vec<u64>),
    /// For types that have no codes, such as text and decimals.
    Encoded(RowConverter, Rows),
}

pub(in crate::pipeline) struct AsOfTable {
    pub schema: SchemaRef,
    of_left: Compared,
    matching: AsOfMatch,
    /// The right rows that can match, by key and then by time.
    rows: RecordBatch,
    times: Times,
    /// `None` if the join has no keys. All rows then have the key 0.
    encoder: Option<KeyEncoder>,
    /// Numbers the distinct keys.
    keys: KeyTable,
    /// The rows with key `n` are `key_starts[n]..key_starts[n + 1]`.
    key_starts: Vec<u32>,
}

impl AsOfTable {
    /// The memory that the rows of `batch` take while the table is built, which copies them.
    pub(super) fn bytes_for(batch: &RecordBatch) -> Result<usize> {
        let sizes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
        Ok(2 * sizes.sum::<Result<usize, _>>()? + INDEX_BYTES_PER_ROW * batch.num_rows())
    }

    pub(super) fn new(join: &AsOfJoinExec, batches: Vec<RecordBatch>, run: &RunContext) -> Result<Self> {
        let mut all = concat_batches(&join.right.schema(), &batches)?;
        drop(batches);
        if all.num_rows() >= u32::MAX as usize {
            return Err(Error::data(
                "the right side of an ASOF JOIN has more than the limit of 4 billion rows",
            ));
        }
        let mut values = join.of_right.values(&all)?;
        let usable = BooleanArray::new(can_match(&values), None);
        all = filter_record_batch(&all, &usable)?;
        values = values.iter().map(|own| filter(own, &usable)).collect::<Result<_, _>>()?;
        let times = values.pop().expect("the time is the last");

        let mut keys = KeyTable::default();
        let mut key_of_row = vec![0; all.num_rows()];
        let mut encoder = None;
        if !values.is_empty() {
            let own = KeyEncoder::new(values.iter().map(|key| key.data_type().clone()).collect(), false)
                .ok_or_else(|| Error::sql("the keys of an ASOF JOIN cannot be lists or structs"))?;
            let encoded = encoder.insert(own).encode(&values)?;
            keys.add_all(&encoded.bytes, encoded.ranges(), |row, key| key_of_row[row] = key);
        }
        let mut key_starts = vec![0; keys.len().max(1) + 1];
        key_of_row.iter().for_each(|key| key_starts[*key as usize + 1] += 1);
        for key in 1..key_starts.len() {
            key_starts[key] += key_starts[key - 1];
        }

        let ascending = |values: ArrayRef| SortKey { arrays: vec![values], options: SortOptions::default() };
        let sort_keys = vec![ascending(Arc::new(UInt32Array::from(key_of_row))), ascending(times.clone())];
        let order = UInt32Array::from(run.workers.install(|| sorted_order(sort_keys))?.rows);
        let in_order = |column: &ArrayRef| take_rows(column, &order, &OutputPool::default());
        let rows = batch_of(
            all.schema_ref(),
            all.columns().iter().map(in_order).collect::<Result<_, _>>()?,
            order.len(),
        )?;
        let times = match in_order(&times)? {
            times if has_codes(times.data_type()) => Times::Codes(codes_of(&times)),
            times => {
                let converter = RowConverter::new(vec![SortField::new(times.data_type().clone())])?;
                let encoded = converter.convert_columns(&[times])?;
                Times::Encoded(converter, encoded)
            }
        };
        let (schema, of_left, matching) = (join.schema(), join.of_left.clone(), join.matching);
        Ok(Self { schema, of_left, matching, rows, times, encoder, keys, key_starts })
    }

    /// The rows of `left`, each followed by its match or by nulls.
    pub fn probe(&self, left: &RecordBatch, pool: &OutputPool) -> Result<RecordBatch> {
        let mut values = self.of_left.values(left)?;
        let usable = can_match(&values);
        let times = values.pop().expect("the time is the last");
        let rows_with = |key: u32| self.key_starts[key as usize]..self.key_starts[key as usize + 1];
        let mut candidates = vec![rows_with(0); left.num_rows()];
        if let Some(encoder) = &self.encoder {
            let encoded = encoder.encode(&values)?;
            self.keys.find_all(&encoded.bytes, encoded.ranges(), |row, _, key| {
                candidates[row] = key.map_or(0..0, rows_with)
            });
        }
        (!&usable).set_indices().for_each(|row| candidates[row] = 0..0);

        // A match is the last row before a boundary in time or, looking ahead, the first after it.
        let AsOfMatch { looks_ahead, takes_equal } = self.matching;
        let is_before =
            |order: std::cmp::Ordering| order.is_lt() | (order.is_eq() & (takes_equal != looks_ahead));
        let boundaries = match &self.times {
            Times::Codes(own) => {
                let sought = codes_of(&times);
                boundaries(&candidates, |row, candidate| is_before(own[candidate].cmp(&sought[row])))
            }
            Times::Encoded(converter, own) => {
                let sought = converter.convert_columns(&[times])?;
                boundaries(&candidates, |row, candidate| is_before(own.row(candidate).cmp(&sought.row(row))))
            }
        };
        let matched = |row: usize| {
            Some(boundaries[row].wrapping_sub(u32::from(!looks_ahead)))
                .filter(|own| candidates[row].contains(own))
        };
        let nulls =
            NullBuffer::new(BooleanBuffer::collect_bool(left.num_rows(), |row| matched(row).is_some()));
        let matches = (0..left.num_rows()).map(|row| matched(row).unwrap_or(0)).collect();
        let matches = UInt32Array::new(matches, Some(nulls).filter(|nulls| nulls.null_count() > 0));

        let mut columns = left.columns().to_vec();
        for column in self.rows.columns() {
            columns.push(take_rows(column, &matches, pool)?);
        }
        batch_of(&self.schema, columns, left.num_rows())
    }
}

/// For each row, the first of its candidates that is not before it, by a binary search. All the searches take
/// one step at a time together, so that the CPU can wait for many of their cache misses at once.
fn boundaries(candidates: &[Range<u32>], is_before: impl Fn(usize, usize) -> bool) -> Vec<u32> {
    let mut open = candidates.to_vec();
    let longest = candidates.iter().map(Range::len).max().unwrap_or(0);
    for _ in 0..usize::BITS - longest.leading_zeros() {
        for (row, range) in open.iter_mut().enumerate().filter(|(_, range)| range.start < range.end) {
            let middle = range.start.midpoint(range.end);
            let halves = (middle + 1..range.end, range.start..middle);
            *range = std::hint::select_unpredictable(is_before(row, middle as usize), halves.0, halves.1);
        }
    }
    open.into_iter().map(|range| range.start).collect()
}
