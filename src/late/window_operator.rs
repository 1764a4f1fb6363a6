//! The operator that takes the place of DataFusion's window where that has a call of `history` or `future`.
//!
//! Its input is in the order of the `OVER` clause. It adds each row's arguments to the base rows, and holds a
//! batch back until the rows that `future` needs have come. It also computes `lead`, `lag` and `row_number`,
//! which usually stand in the same window, and which DataFusion would compute one value at a time.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BooleanArray, BooleanBufferBuilder, Int32Array, RecordBatch, UInt64Array, new_null_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{concat, nullif, partition};
use arrow::datatypes::{Field, Schema, SchemaRef};
use colfeed_tensor::{OutputPool, TensorType, also_null, bytes_of, elements_of};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNodeIterator, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::TryStreamExt;

use super::base_rows::BaseRows;
use super::unfold::Unfold;
use crate::error::{Error, Result};
use crate::exec::{RunContext, batch_of, cancel, evaluate, slices};

/// A column that the operator adds.
#[derive(Clone)]
pub(super) enum WindowColumn {
    /// For each window, the number of its own row among the base rows. With offsets, it is null unless the
    /// rows at those are all in the partition. The numbers are unsigned, and typed as int32, which a loader
    /// gathers quickly.
    OwnRow(Option<RangeInclusive<i64>>),
    /// The windows themselves.
    Windows(Unfold),
    /// `lead` or `lag`: the input at this offset, or else the default.
    Shifted {
        input: Arc<dyn PhysicalExpr>,
        offset: i64,
        default: ScalarValue,
    },
    RowNumber,
}

impl WindowColumn {
    /// The rows that it reads, as offsets from the current one.
    fn offsets(&self) -> RangeInclusive<i64> {
        match self {
            Self::OwnRow(Some(offsets)) => offsets.clone(),
            Self::Windows(unfold) => unfold.window().span.offsets(),
            Self::Shifted { offset, .. } => *offset..=*offset,
            Self::OwnRow(None) | Self::RowNumber => 0..=0,
        }
    }
}

/// All that the operator computes.
pub(super) struct WindowPlan {
    pub partition_by: Vec<Arc<dyn PhysicalExpr>>,
    /// The columns of the base rows.
    pub arguments: Vec<Arc<dyn PhysicalExpr>>,
    pub base: Arc<BaseRows>,
    /// Whether the base rows outlive the batches. Otherwise only those that are still needed are held.
    pub keeps_base: bool,
    /// The pool to copy the base rows to, if they may not stay in memory.
    pub spill: Option<OutputPool>,
    /// How many later rows some window has.
    pub rows_ahead: u64,
    pub columns: Vec<(Field, WindowColumn)>,
    /// Whether it may give batches of more rows than the run's batch size.
    pub large_batches: bool,
}

pub(super) struct RowWindowExec {
    input: Arc<dyn ExecutionPlan>,
    plan: Arc<WindowPlan>,
    properties: Arc<PlanProperties>,
}

impl RowWindowExec {
    pub fn over(
        input: Arc<dyn ExecutionPlan>,
        plan: Arc<WindowPlan>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let added = plan.columns.iter().map(|(field, _)| Arc::new(field.clone()));
        let schema = Schema::new(input.schema().fields().iter().cloned().chain(added).collect::<Vec<_>>());
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema)).extend(input.equivalence_properties().clone())?,
            input.output_partitioning().clone(),
            input.pipeline_behavior(),
            input.boundedness(),
        ));
        Ok(Arc::new(Self { input, plan, properties }))
    }
}

/// One run of the operator.
struct Windowing {
    /// `None` once it has ended.
    input: Option<SendableRecordBatchStream>,
    plan: Arc<WindowPlan>,
    schema: SchemaRef,
    batch_rows: usize,
    pool: OutputPool,
    /// The partition keys of the last row so far.
    last_keys: Option<Vec<ArrayRef>>,
    /// The batches that have yet to be given, with their rows.
    waiting: VecDeque<(Range<u64>, RecordBatch)>,
    /// For each column that shifts a value, the batches of that value that are still needed.
    shifted: Vec<VecDeque<(Range<u64>, ArrayRef)>>,
}

impl Windowing {
    /// The error is DataFusion's, so that one from the input keeps its type.
    async fn next(&mut self) -> datafusion::error::Result<Option<RecordBatch>> {
        loop {
            cancel::check()?;
            let (rows_so_far, has_ended) = (self.plan.base.read().rows(), self.input.is_none());
            let is_ready =
                |(rows, _): &mut (Range<u64>, _)| has_ended || rows.end + self.plan.rows_ahead <= rows_so_far;
            if let Some((rows, batch)) = self.waiting.pop_front_if(is_ready) {
                return Ok(Some(self.with_added_columns(rows, &batch)?));
            }
            let Some(input) = &mut self.input else {
                return Ok(None);
            };
            match input.try_next().await? {
                Some(batch) if batch.num_rows() > 0 => self.take_in(batch)?,
                Some(_) => {}
                None => self.input = None,
            }
        }
    }

    fn take_in(&mut self, batch: RecordBatch) -> Result<()> {
        let plan = self.plan.clone();
        let values_of = |exprs: &[Arc<dyn PhysicalExpr>]| -> Result<Vec<ArrayRef>> {
            exprs.iter().map(|expr| evaluate(&**expr, &batch)).collect()
        };
        let starts = self.partition_starts(values_of(&plan.partition_by)?)?;
        let columns =
            values_of(&plan.arguments)?.into_iter().map(|column| as_base_column(column, plan.spill.as_ref()));
        let columns: Vec<ArrayRef> = columns.collect::<Result<_>>()?;
        let field =
            |(at, column): (usize, &ArrayRef)| Field::new(at.to_string(), column.data_type().clone(), true);
        let schema = Schema::new(columns.iter().enumerate().map(field).collect::<Vec<_>>());
        let segment = batch_of(&Arc::new(schema), columns, batch.num_rows())?;

        let mut base = plan.base.write();
        let mut next_row = base.rows();
        base.start_partitions(starts.into_iter().map(|start| next_row + start as u64));
        base.push(segment);
        let all_rows = next_row..base.rows();
        drop(base);
        for ((_, column), held) in plan.columns.iter().zip(&mut self.shifted) {
            if let WindowColumn::Shifted { input, .. } = column {
                held.push_back((all_rows.clone(), evaluate(&**input, &batch)?));
            }
        }
        for piece in slices(batch, self.batch_rows) {
            let rows = next_row..next_row + piece.num_rows() as u64;
            next_row = rows.end;
            self.waiting.push_back((rows, piece));
        }
        Ok(())
    }

    /// The rows of a batch with these `keys` at which a partition starts.
    fn partition_starts(&mut self, keys: Vec<ArrayRef>) -> Result<Vec<usize>> {
        let last_keys = self.last_keys.replace(keys.iter().map(|key| key.slice(key.len() - 1, 1)).collect());
        if keys.is_empty() {
            return Ok(if last_keys.is_none() { vec![0] } else { Vec::new() });
        }
        let mut starts: Vec<usize> = partition(&keys)?.ranges().iter().map(|rows| rows.start).collect();
        if let Some(last_keys) = last_keys {
            let pair = |(last, key): (&ArrayRef, &ArrayRef)| concat(&[last, &key.slice(0, 1)]);
            let pairs: Vec<ArrayRef> = last_keys.iter().zip(&keys).map(pair).collect::<Result<_, _>>()?;
            if partition(&pairs)?.len() == 1 {
                starts.remove(0);
            }
        }
        Ok(starts)
    }

    fn with_added_columns(&mut self, rows: Range<u64>, batch: &RecordBatch) -> Result<RecordBatch> {
        let partitions = Partitions::around(rows.clone(), &self.plan.base);
        let mut columns = batch.columns().to_vec();
        for ((_, column), held) in self.plan.columns.iter().zip(&mut self.shifted) {
            columns.push(match column {
                WindowColumn::OwnRow(offsets) => {
                    let end = u32::try_from(rows.end).map_err(|_| {
                        Error::data(
                            "the input of history() or future() has more than the limit of 4 billion rows",
                        )
                    })?;
                    let nulls = offsets.as_ref().map(|offsets| partitions.have_rows_at(offsets).into());
                    Arc::new(Int32Array::new((rows.start as u32..end).map(u32::cast_signed).collect(), nulls))
                }
                WindowColumn::Windows(unfold) => {
                    let span = &unfold.window().span;
                    let nulls =
                        span.pad.is_none().then(|| NullBuffer::new(partitions.have_rows_at(&span.offsets())));
                    let is_valid = |at: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(at));
                    let own_rows =
                        (0..batch.num_rows()).map(|at| is_valid(at).then_some(rows.start + at as u64));
                    unfold.windows(own_rows, nulls.clone(), &self.pool)?
                }
                WindowColumn::Shifted { offset, default, .. } => {
                    let values = rows_of(held, rows.start as i64 + offset..rows.end as i64 + offset)?;
                    while held.len() > 1 && held[0].0.end as i64 <= rows.end as i64 + offset {
                        held.pop_front();
                    }
                    let is_outside = BooleanArray::new(!&partitions.have_rows_at(&column.offsets()), None);
                    match default.is_null() {
                        true => nullif(&values, &is_outside)?,
                        false => zip(&is_outside, &default.to_scalar()?, &values)?,
                    }
                }
                WindowColumn::RowNumber => Arc::new(partitions.row_numbers()),
            });
        }
        if !self.plan.keeps_base {
            let earliest =
                self.plan.columns.iter().map(|(_, column)| *column.offsets().start()).fold(0, i64::min);
            self.plan.base.write().release_before(rows.end.saturating_add_signed(earliest));
        }
        batch_of(&self.schema, columns, batch.num_rows())
    }
}

/// Moves the nulls of a tensor's rows to its elements, and its bytes to `spill` if there is one.
fn as_base_column(column: ArrayRef, spill: Option<&OutputPool>) -> Result<ArrayRef> {
    let tensor = TensorType::of_any_rank(column.data_type()).expect("checked at planning");
    let null_rows = column.nulls().map(|nulls| nulls.expand(tensor.width()));
    let mut elements = also_null(elements_of(&column), null_rows)?;
    if let Some(pool) = spill {
        let copy = tensor.array_of_bytes(pool.filled(bytes_of(&elements).iter().copied())?);
        elements = also_null(elements_of(&copy), elements.nulls().cloned())?;
    }
    Ok(tensor.array(elements, None))
}

/// The values of `rows`, with nulls for those that lie before or after all that is `held`.
fn rows_of(held: &VecDeque<(Range<u64>, ArrayRef)>, mut rows: Range<i64>) -> Result<ArrayRef> {
    let nulls = |count: i64| new_null_array(held[0].1.data_type(), count as usize);
    let before = (held[0].0.start as i64).clamp(rows.start, rows.end) - rows.start;
    let mut parts = vec![nulls(before)];
    rows.start += before;
    for (own, values) in held {
        let end = rows.end.min(own.end as i64);
        if rows.start < end {
            parts.push(values.slice((rows.start - own.start as i64) as usize, (end - rows.start) as usize));
            rows.start = end;
        }
        if rows.is_empty() {
            break;
        }
    }
    parts.push(nulls(rows.end - rows.start));
    Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

/// The partitions that the rows of one batch lie in. Each entry has a partition's rows, and those of the
/// batch in it.
struct Partitions(Vec<(Range<i64>, Range<i64>)>);

impl Partitions {
    fn around(mut rows: Range<u64>, base: &BaseRows) -> Self {
        let (base, mut position, mut found) = (base.read(), 0, Vec::new());
        while !rows.is_empty() {
            let whole = base.partition_of(rows.start, &mut position);
            let end = whole.end.min(rows.end);
            found.push((whole.start as i64..whole.end as i64, rows.start as i64..end as i64));
            (rows.start, position) = (end, position + 1);
        }
        Self(found)
    }

    /// For each row of the batch, whether the rows at all the `offsets` from it are in its partition.
    fn have_rows_at(&self, offsets: &RangeInclusive<i64>) -> BooleanBuffer {
        let mut marks = BooleanBufferBuilder::new(0);
        for (whole, own) in &self.0 {
            let first = (whole.start - offsets.start()).clamp(own.start, own.end);
            let end = (whole.end - offsets.end()).clamp(first, own.end);
            marks.append_n((first - own.start) as usize, false);
            marks.append_n((end - first) as usize, true);
            marks.append_n((own.end - end) as usize, false);
        }
        marks.finish()
    }

    fn row_numbers(&self) -> UInt64Array {
        let numbers =
            self.0.iter().flat_map(|(whole, own)| own.clone().map(|row| (row - whole.start + 1) as u64));
        numbers.collect::<Vec<_>>().into()
    }
}

impl fmt::Debug for RowWindowExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for RowWindowExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<&str> = self.plan.columns.iter().map(|(field, _)| field.name().as_str()).collect();
        match format {
            DisplayFormatType::TreeRender => write!(f, "select_list={}", names.join(", ")),
            _ => write!(f, "{}: [{}]", self.name(), names.join(", ")),
        }
    }
}

impl ExecutionPlan for RowWindowExec {
    fn name(&self) -> &str {
        "RowWindowExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> datafusion::error::Result<TreeNodeRecursion>,
    ) -> datafusion::error::Result<TreeNodeRecursion> {
        let shifted = self.plan.columns.iter().filter_map(|(_, column)| match column {
            WindowColumn::Shifted { input, .. } => Some(input),
            _ => None,
        });
        self.plan.partition_by.iter().chain(&self.plan.arguments).chain(shifted).apply_until_stop(visit)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        Self::over(children.swap_remove(0), self.plan.clone())
    }

    /// A recursive query runs it again for each round. The base rows then go on from those of the last round.
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let config = context.session_config();
        let windowing = Windowing {
            input: Some(self.input.execute(partition, context.clone())?),
            plan: self.plan.clone(),
            schema: self.schema(),
            batch_rows: if self.plan.large_batches { usize::MAX } else { config.batch_size() },
            pool: RunContext::of(config.options())?.pool.clone(),
            last_keys: None,
            waiting: VecDeque::new(),
            shifted: vec![VecDeque::new(); self.plan.columns.len()],
        };
        let batches = futures::stream::try_unfold(windowing, async |mut windowing| {
            Ok(windowing.next().await?.map(|batch| (batch, windowing)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
