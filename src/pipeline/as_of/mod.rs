//! The operator of `ASOF JOIN`, which gives each left row with the right row that is nearest to it in time.
//!
//! The right side is kept in memory (`table.rs`), and the left is streamed past it, as a stage of a pipeline.
//! Under a memory limit that the right side passes, both are sorted on disk and merged (`merge.rs`). Either
//! way the result is in the order of the left side.

mod merge;
mod table;

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Schema, SchemaRef};
use colfeed_tensor::also_null;
use datafusion::common::tree_node::{TreeNodeIterator, TreeNodeRecursion};
use datafusion::common::utils::normalize_float_zero;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::{StreamExt, TryStreamExt, stream};

pub(super) use table::AsOfTable;

use crate::error::Result;
use crate::exec::{RunContext, evaluate};
use crate::sort::mapped;

/// Which right row a left row gets, among those with its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct AsOfMatch {
    /// Whether it is the earliest row after the left one, and the first of tied rows. Otherwise it is the
    /// latest before it, and the last of tied rows.
    pub looks_ahead: bool,
    /// Whether a row with the very same time counts.
    pub takes_equal: bool,
}

/// What is compared of one side's rows: the keys, and then the time.
#[derive(Clone, Debug)]
pub(crate) struct Compared(pub Vec<Arc<dyn PhysicalExpr>>);

impl Compared {
    /// The values, in which a time that is NaN is null. A row with a null in any of them matches nothing.
    fn values(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let plain = |values: ArrayRef| match values.as_any_dictionary_opt() {
            Some(dictionary) => Ok(cast(&values, dictionary.values().data_type())?),
            None => Ok(values),
        };
        let value_of = |expr: &Arc<dyn PhysicalExpr>| {
            evaluate(&**expr, batch).and_then(plain).map(|own| normalize_float_zero(&own))
        };
        let mut values: Vec<ArrayRef> = self.0.iter().map(value_of).collect::<Result<_>>()?;
        if let Some(times) = values.last_mut().filter(|times| times.data_type().is_floating()) {
            let doubles = cast(times, &DataType::Float64)?;
            let doubles = doubles.as_primitive::<Float64Type>().values();
            let is_number = BooleanBuffer::collect_bool(doubles.len(), |row| !doubles[row].is_nan());
            *times = also_null(times, Some(is_number.into()))?;
        }
        Ok(values)
    }

    fn types(&self, input: &SchemaRef) -> Result<Vec<DataType>> {
        let values = self.values(&RecordBatch::new_empty(input.clone()))?;
        Ok(values.iter().map(|own| own.data_type().clone()).collect())
    }
}

/// The rows that have no null in any of `values`.
fn can_match(values: &[ArrayRef]) -> BooleanBuffer {
    let union = |all: Option<NullBuffer>, own: &ArrayRef| {
        NullBuffer::union(all.as_ref(), own.logical_nulls().as_ref())
    };
    values
        .iter()
        .fold(None, union)
        .map_or_else(|| BooleanBuffer::new_set(values[0].len()), NullBuffer::into_inner)
}

#[derive(Clone, Debug)]
pub(crate) struct AsOfJoinExec {
    left: Arc<dyn ExecutionPlan>,
    right: Arc<dyn ExecutionPlan>,
    of_left: Compared,
    of_right: Compared,
    matching: AsOfMatch,
    /// Whether the run has a memory limit. It is then no stage of a pipeline.
    pub(super) may_spill: bool,
    properties: Arc<PlanProperties>,
}

impl AsOfJoinExec {
    pub fn new(
        [left, right]: [Arc<dyn ExecutionPlan>; 2],
        [of_left, of_right]: [Compared; 2],
        matching: AsOfMatch,
        may_spill: bool,
    ) -> Self {
        let added = right
            .schema()
            .fields()
            .iter()
            .map(|field| (**field).clone().with_nullable(true).into())
            .collect();
        let schema = Schema::new([left.schema().fields().to_vec(), added].concat());
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(Arc::new(schema)),
            Partitioning::UnknownPartitioning(1),
            left.pipeline_behavior(),
            left.boundedness(),
        ));
        Self { left, right, of_left, of_right, matching, may_spill, properties }
    }

    /// Reads all of the right side, with no regard for a memory limit.
    pub(super) async fn table(&self, context: &Arc<TaskContext>) -> datafusion::error::Result<AsOfTable> {
        let batches = self.right.execute(0, context.clone())?.try_collect().await?;
        Ok(AsOfTable::new(self, batches, RunContext::of(context.session_config().options())?)?)
    }

    async fn joined(self, context: Arc<TaskContext>) -> datafusion::error::Result<SendableRecordBatchStream> {
        let memory = MemoryConsumer::new("AsOfJoinInput").register(context.memory_pool());
        let run = RunContext::of(context.session_config().options())?;
        let mut right = self.right.execute(0, context.clone())?;
        // The other operators may have yet to ask for their share of the limit, so half of what is free is
        // left for them.
        let free = |limit: usize| limit.saturating_sub(context.memory_pool().reserved());
        let max_bytes = run.memory_limit.map_or(usize::MAX, |limit| free(limit) / 2);
        let mut batches = Vec::new();
        while let Some(batch) = right.try_next().await? {
            let bytes = AsOfTable::bytes_for(&batch)?;
            batches.push(batch);
            if memory.size() + bytes > max_bytes || memory.try_grow(bytes).is_err() {
                memory.try_resize(max_bytes)?;
                let right =
                    RecordBatchStreamAdapter::new(right.schema(), stream::iter(batches).map(Ok).chain(right));
                return merge::joined_on_disk(&self, Box::pin(right), memory, &context);
            }
        }
        let (table, pool) = (AsOfTable::new(&self, batches, run)?, run.pool.clone());
        Ok(mapped(self.left.execute(0, context.clone())?, self.schema(), move |batch| {
            let _held_with_the_table = &memory;
            Ok(table.probe(batch, &pool)?.columns().to_vec())
        }))
    }
}

impl DisplayAs for AsOfJoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let pairs =
            self.of_left.0.iter().zip(&self.of_right.0).map(|(left, right)| format!("({left}, {right})"));
        let name = if format == DisplayFormatType::TreeRender { "" } else { "AsOfJoinExec: " };
        write!(f, "{name}on=[{}]", pairs.collect::<Vec<_>>().join(", "))
    }
}

impl ExecutionPlan for AsOfJoinExec {
    fn name(&self) -> &str {
        "AsOfJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.left, &self.right]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> datafusion::error::Result<TreeNodeRecursion>,
    ) -> datafusion::error::Result<TreeNodeRecursion> {
        self.of_left.0.iter().chain(&self.of_right.0).apply_until_stop(visit)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        let compared = [self.of_left.clone(), self.of_right.clone()];
        Ok(Arc::new(Self::new(
            [children[0].clone(), children[1].clone()],
            compared,
            self.matching,
            self.may_spill,
        )))
    }

    fn execute(
        &self,
        _: usize,
        context: Arc<TaskContext>,
    ) -> datafusion::error::Result<SendableRecordBatchStream> {
        let batches = stream::once(self.clone().joined(context)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
