//! The side of a hash join that is kept in memory, which is called the *build* side. The side that streams
//! past it is the *probe* side.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use colfeed_tensor::KeyTable;
use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter, build_join_schema};
use futures::TryStreamExt;

use super::join_keys::{EncodedKeys, KeyEncoder};
use super::join_sides::left_is_larger;
use crate::error::{Error, Result};
use crate::exec::evaluate;

/// Stands for the key of a row that can match nothing.
pub(super) const NO_KEY: u32 = u32::MAX;

/// What a join gives, stated as if the build side were written on the left, as DataFusion has it.
pub(super) struct JoinPlan {
    /// Whether the two sides are the other way round in the operator that this stands for.
    pub streams_left: bool,
    pub join_type: JoinType,
    /// Whether this is `NOT IN`, for which a null on either side makes the answer unknown.
    pub is_not_in: bool,
    pub filter: Option<JoinFilter>,
    /// Where each column of the result comes from. One that is of neither side says whether a row has a
    /// match.
    pub columns: Vec<ColumnIndex>,
    pub schema: SchemaRef,
    build: Arc<dyn ExecutionPlan>,
    build_keys: Vec<Arc<dyn PhysicalExpr>>,
    probe_keys: Vec<Arc<dyn PhysicalExpr>>,
    encoder: KeyEncoder,
}

impl JoinPlan {
    /// Returns `None` for a join that has to be left to DataFusion.
    pub fn of(join: &HashJoinExec) -> Option<Self> {
        let (left_schema, right_schema) = (join.left().schema(), join.right().schema());
        let mut types = Vec::new();
        for (left, right) in join.on() {
            let own = left.data_type(&left_schema).ok()?;
            types.push(right.data_type(&right_schema).ok().filter(|other| *other == own)?);
        }
        let all_columns = build_join_schema(&left_schema, &right_schema, join.join_type()).1;
        let columns = match join.projection.as_deref() {
            Some(kept) => kept.iter().map(|at| all_columns[*at].clone()).collect(),
            None => all_columns,
        };
        let (build_keys, probe_keys) = join.on().iter().cloned().unzip();
        let plan = Self {
            streams_left: false,
            join_type: *join.join_type(),
            is_not_in: join.null_aware,
            filter: join.filter().cloned(),
            columns,
            schema: join.schema(),
            build: join.left().clone(),
            build_keys,
            probe_keys,
            encoder: KeyEncoder::new(types, join.null_equality() == NullEquality::NullEqualsNull)?,
        };
        if !plan.is_not_in {
            return Some(plan);
        }
        let is_plain = plan.join_type == JoinType::LeftAnti && plan.filter.is_none() && join.on().len() == 1;
        let from_probe = |column: &ColumnIndex| ColumnIndex { index: column.index, side: JoinSide::Right };
        (is_plain && left_is_larger(join)).then(|| Self {
            streams_left: true,
            join_type: JoinType::RightAnti,
            columns: plan.columns.iter().map(from_probe).collect(),
            build: join.right().clone(),
            build_keys: plan.probe_keys,
            probe_keys: plan.build_keys,
            ..plan
        })
    }

    /// Whether the result depends on which rows of the build side have had a match.
    pub fn tracks_build_rows(&self) -> bool {
        use JoinType::*;
        matches!(self.join_type, Left | Full | LeftSemi | LeftAnti | LeftMark)
    }

    fn keys(&self, keys: &[Arc<dyn PhysicalExpr>], batch: &RecordBatch) -> Result<EncodedKeys> {
        let columns: Vec<ArrayRef> = keys.iter().map(|key| evaluate(&**key, batch)).collect::<Result<_>>()?;
        self.encoder.encode(&columns)
    }

    pub fn probe_keys(&self, batch: &RecordBatch) -> Result<EncodedKeys> {
        self.keys(&self.probe_keys, batch)
    }
}

/// The build side's rows, and an index of them by key. The workers share it.
pub(super) struct JoinTable {
    pub plan: JoinPlan,
    pub batch: RecordBatch,
    /// Numbers the distinct keys.
    pub keys: KeyTable,
    /// The rows with key `n` are `rows_by_key[key_starts[n]..key_starts[n + 1]]`, in their own order.
    key_starts: Vec<u32>,
    rows_by_key: Vec<u32>,
    /// Whether each row has had a match. It is empty unless the plan tracks that.
    pub matched: Vec<AtomicBool>,
    _memory: MemoryReservation,
}

impl JoinTable {
    /// Reads all of the build side. The error is DataFusion's, which tells a lack of memory by its type.
    pub async fn build(plan: JoinPlan, context: &Arc<TaskContext>) -> datafusion::error::Result<Self> {
        let memory = MemoryConsumer::new("HashJoinInput").register(context.memory_pool());
        let mut input = plan.build.execute(0, context.clone())?;
        let mut batches = Vec::new();
        let mut keys = KeyTable::default();
        let mut key_of_row = Vec::new();
        let mut row_bytes = 0;
        while let Some(batch) = input.try_next().await? {
            let first = key_of_row.len();
            if first + batch.num_rows() >= NO_KEY as usize {
                return Err(Error::data(
                    "the smaller side of a join has more than the limit of 4 billion rows",
                )
                .into());
            }
            let encoded = plan.keys(&plan.build_keys, &batch)?;
            keys.add_all(&encoded.bytes, encoded.ranges(), |_, key| key_of_row.push(key));
            encoded.null_rows().into_iter().for_each(|row| key_of_row[first + row] = NO_KEY);
            for column in batch.columns() {
                row_bytes += column.to_data().get_slice_memory_size()?;
            }
            memory.try_resize(row_bytes + keys.allocated_bytes() + 3 * size_of_val(&key_of_row[..]))?;
            batches.push(batch);
        }
        let batch = concat_batches(&plan.build.schema(), &batches)?;
        let (key_starts, rows_by_key) = group_by_key(&key_of_row, keys.len());
        let tracked_rows = if plan.tracks_build_rows() { batch.num_rows() } else { 0 };
        let matched = (0..tracked_rows).map(|_| AtomicBool::new(false)).collect();
        Ok(Self { plan, batch, keys, key_starts, rows_by_key, matched, _memory: memory })
    }

    /// The rows that have this key, which may be [`NO_KEY`].
    #[inline]
    pub fn rows_with(&self, key: u32) -> &[u32] {
        match self.key_starts.get(key as usize..key as usize + 2) {
            Some(&[start, end]) => &self.rows_by_key[start as usize..end as usize],
            _ => &[],
        }
    }

    /// Whether every row has a key of its own. Each key's number is then that of its row.
    pub fn has_unique_keys(&self) -> bool {
        !self.has_null_key() && self.keys.len() == self.batch.num_rows()
    }

    pub fn has_null_key(&self) -> bool {
        self.rows_by_key.len() < self.batch.num_rows()
    }
}

/// A counting sort, which gives `JoinTable::key_starts` and `JoinTable::rows_by_key`.
fn group_by_key(key_of_row: &[u32], keys: usize) -> (Vec<u32>, Vec<u32>) {
    let keyed_rows = || key_of_row.iter().enumerate().filter(|(_, key)| **key != NO_KEY);
    let mut bounds = vec![0u32; keys + 1];
    keyed_rows().for_each(|(_, key)| bounds[*key as usize] += 1);
    for key in 1..=keys {
        bounds[key] += bounds[key - 1];
    }
    // Each bound is now where its key's rows end. Filling them in from the back moves it to where they start.
    let mut rows = vec![0; bounds[keys] as usize];
    for (row, key) in keyed_rows().rev() {
        bounds[*key as usize] -= 1;
        rows[bounds[*key as usize] as usize] = row as u32;
    }
    (bounds, rows)
}
