//! An `ASOF JOIN` in bounded memory.
//!
//! Both sides are sorted by key and time, with the time running backwards if the join looks ahead. A left
//! row's match is then the last right row that comes before it. The result is sorted once more, back into the
//! order of the left side.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, concat_batches, filter_record_batch, take};
use arrow::datatypes::{Field, Schema, SchemaRef};
use arrow::row::{RowConverter, Rows, SortField};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};

use super::{AsOfJoinExec, AsOfMatch, Compared, can_match};
use crate::exec::batch_of;
use crate::sort::{by_column, mapped, numbered, sorted_within};

/// Adds the compared values to the columns of `input`.
fn with_values(input: SendableRecordBatchStream, compared: &Compared) -> Result<SendableRecordBatchStream> {
    let added = compared.types(&input.schema())?.into_iter().enumerate();
    let added =
        added.map(|(at, data_type)| Field::new(format!("#compared{at}"), data_type, true).into()).collect();
    let (schema, compared) =
        (Schema::new([input.schema().fields().to_vec(), added].concat()), compared.clone());
    Ok(mapped(input, Arc::new(schema), move |batch| Ok([batch.columns(), &compared.values(batch)?].concat())))
}

/// `memory` is for its three sorts.
pub(super) fn joined_on_disk(
    join: &AsOfJoinExec,
    right: SendableRecordBatchStream,
    memory: MemoryReservation,
    context: &Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let share = memory.size() / 3;
    let (left_width, right_width) = (join.left.schema().fields().len(), right.schema().fields().len());
    let (keys, backwards) = (join.of_left.0.len() - 1, join.matching.looks_ahead);
    // After a side's own columns come its keys, its time, and its row's number, which breaks ties.
    let sorted = |side: SendableRecordBatchStream, width: usize| {
        let (side, time) = (numbered(side), width + keys);
        let schema = side.schema();
        sorted_within(
            share,
            side,
            (width..=time + 1).map(|at| by_column(&schema, at, backwards && at >= time)),
            context,
        )
    };
    let left = sorted(with_values(join.left.execute(0, context.clone())?, &join.of_left)?, left_width)?;
    let right = with_values(right, &join.of_right)?;
    let schema = right.schema();
    let usable_rows = right.map(move |batch| {
        let batch = batch?;
        Ok(filter_record_batch(&batch, &BooleanArray::new(can_match(&batch.columns()[right_width..]), None))?)
    });
    let right = sorted(Box::pin(RecordBatchStreamAdapter::new(schema, usable_rows)), right_width)?;

    let types = join.of_left.types(&join.left.schema())?;
    let field = |at: usize| {
        SortField::new_with_options(
            types[at].clone(),
            SortOptions { descending: backwards && at == keys, nulls_first: true },
        )
    };
    let merge = Merge {
        in_order: RowConverter::new((0..=keys).map(field).collect())?,
        by_key: RowConverter::new((0..keys).map(field).collect())?,
        matching: join.matching,
        matches_schema: Arc::new(Schema::new(&join.schema().fields()[left_width..])),
        window: None,
        passed: 0,
        right: Some(right),
    };
    let number = left.schema().fields()[left_width + keys + 1].clone();
    let schema = Arc::new(Schema::new([&join.schema().fields()[..], &[number]].concat()));
    let joined = futures::stream::try_unfold(
        (left, merge, schema.clone()),
        move |(mut left, mut merge, schema)| async move {
            let Some(batch) = left.try_next().await? else {
                return Ok(None);
            };
            let (own, added) = batch.columns().split_at(left_width);
            let matches = merge.matches_for(&added[..=keys]).await?;
            let joined =
                batch_of(&schema, [own, matches.columns(), &added[keys + 1..]].concat(), batch.num_rows())?;
            Ok(Some((joined, (left, merge, schema))))
        },
    );
    let width = left_width + right_width;
    let by_number = [by_column(&schema, width, false)];
    let in_order =
        sorted_within(share, Box::pin(RecordBatchStreamAdapter::new(schema, joined)), by_number, context)?;
    Ok(mapped(in_order, join.schema(), move |batch| {
        let _held_until_the_end = &memory;
        Ok(batch.columns()[..width].to_vec())
    }))
}

/// The compared values of some rows, as bytes.
struct Encoded {
    /// Keys and time, which compare in the order of the sort.
    in_order: Rows,
    /// `None` if the join has no keys.
    keys: Option<Rows>,
}

/// Goes through the sorted right side, as far as the left rows ask.
struct Merge {
    in_order: RowConverter,
    by_key: RowConverter,
    matching: AsOfMatch,
    matches_schema: SchemaRef,
    /// The latest batch of the right side, with the last row of the batch before in front.
    window: Option<(RecordBatch, Encoded)>,
    /// How many rows of `window` come before the current left row.
    passed: usize,
    /// `None` once it has ended.
    right: Option<SendableRecordBatchStream>,
}

impl Merge {
    fn encode(&self, values: &[ArrayRef]) -> Result<Encoded> {
        let keys = &values[..values.len() - 1];
        let keys = (!keys.is_empty()).then(|| self.by_key.convert_columns(keys)).transpose()?;
        Ok(Encoded { in_order: self.in_order.convert_columns(values)?, keys })
    }

    /// The right side's own columns for some left rows, which have these compared `values`.
    async fn matches_for(&mut self, values: &[ArrayRef]) -> Result<RecordBatch> {
        let (left, usable) = (self.encode(values)?, can_match(values));
        let (mut pieces, mut matches) = (Vec::new(), Vec::new());
        for row in 0..usable.len() {
            while self.pass_rows_before(&left, row)
                && let Some(right) = &mut self.right
            {
                match right.try_next().await? {
                    Some(batch) => {
                        pieces.push(self.rows_at(std::mem::take(&mut matches))?);
                        self.move_on_to(batch)?;
                    }
                    None => self.right = None,
                }
            }
            let has_same_keys = |candidate: &usize| {
                let keys =
                    self.window.as_ref().and_then(|(_, right)| right.keys.as_ref()).zip(left.keys.as_ref());
                keys.is_none_or(|(right, left)| right.row(*candidate) == left.row(row))
            };
            let candidate = self.passed.checked_sub(1).filter(|_| usable.value(row));
            matches.push(candidate.filter(has_same_keys).map(|own| own as u32));
        }
        pieces.push(self.rows_at(matches)?);
        Ok(concat_batches(&self.matches_schema, &pieces)?)
    }

    /// Returns whether that has used up the window.
    fn pass_rows_before(&mut self, left: &Encoded, row: usize) -> bool {
        let Some((batch, right)) = &self.window else {
            return true;
        };
        let comes_before = |candidate: &usize| {
            let order = right.in_order.row(*candidate).cmp(&left.in_order.row(row));
            order.is_lt() || order.is_eq() && self.matching.takes_equal
        };
        self.passed += (self.passed..batch.num_rows()).take_while(comes_before).count();
        self.passed == batch.num_rows()
    }

    fn move_on_to(&mut self, mut batch: RecordBatch) -> Result<()> {
        if let Some((last, _)) = self.window.as_ref().filter(|_| self.passed > 0) {
            batch = concat_batches(batch.schema_ref(), [&last.slice(self.passed - 1, 1), &batch])?;
            self.passed = 1;
        }
        let encoded =
            self.encode(&batch.columns()[self.matches_schema.fields().len()..batch.num_columns() - 1])?;
        self.window = Some((batch, encoded));
        Ok(())
    }

    /// The window's rows at `matches`, with nulls for `None`.
    fn rows_at(&self, matches: Vec<Option<u32>>) -> Result<RecordBatch> {
        let (matches, no_rows) =
            (UInt32Array::from(matches), RecordBatch::new_empty(self.matches_schema.clone()));
        let columns = self.window.as_ref().map_or(&no_rows, |(batch, _)| batch).columns();
        let columns = columns[..no_rows.num_columns()].iter().map(|column| take(column, &matches, None));
        Ok(batch_of(&self.matches_schema, columns.collect::<Result<_, _>>()?, matches.len())?)
    }
}
