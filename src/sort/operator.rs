//! The operator that stands in for DataFusion's sort.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use colfeed_tensor::{OutputPool, bytes_per_row};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{LexOrdering, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};

use super::order::{SortKey, SortedOrder, sorted_order};
use super::rows::UnsortedRows;
use super::spilling::{by_column, mapped, numbered, sorted_with_spills};
use crate::exec::{Job, RunContext, WarningCounts, evaluate, huge_page_pool, in_order, on_worker, slices};

/// About how many bytes of rows one job copies into their order.
const JOB_BYTES: usize = 2 << 20;
/// Fewer bytes of rows than this are not worth huge pages.
const MIN_HUGE_PAGE_BYTES: usize = 16 << 20;

/// The order of rows that are equal in every key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Ties {
    InInputOrder,
    /// The values of a released query may rest on DataFusion's order. So if there are ties, it sorts the rows
    /// itself.
    AsDataFusion,
}

#[derive(Debug)]
pub(crate) struct StableSortExec {
    /// It describes the sort, and is not executed.
    sort: SortExec,
    ties: Ties,
    /// Whether it may give batches of more rows than the run's batch size.
    large_batches: bool,
}

impl StableSortExec {
    /// Does the work of `sort`, on `input` in place of its own.
    pub fn new(sort: &SortExec, input: Arc<dyn ExecutionPlan>, ties: Ties, large_batches: bool) -> Self {
        Self { sort: SortExec::new(sort.expr().clone(), input).with_fetch(sort.fetch()), ties, large_batches }
    }
}

/// The stable sort under a memory limit, or of only the first rows.
fn sort_on_disk(
    input: SendableRecordBatchStream,
    keys: LexOrdering,
    fetch: Option<usize>,
    context: &Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let (schema, input) = (input.schema(), numbered(input));
    let width = schema.fields().len();
    let keys = keys.into_iter().chain([by_column(&input.schema(), width, false)]);
    Ok(mapped(sorted_with_spills(input, keys, fetch, context)?, schema, move |batch| {
        Ok(batch.columns()[..width].to_vec())
    }))
}

async fn sort_in_memory(
    input: SendableRecordBatchStream,
    keys: LexOrdering,
    ties: Ties,
    context: Arc<TaskContext>,
) -> Result<SendableRecordBatchStream> {
    let schema = input.schema();
    let run = RunContext::of(context.session_config().options())?;
    let mut batches: Vec<RecordBatch> = input.try_collect().await?;
    batches.retain(|batch| batch.num_rows() > 0);
    let unsorted = || -> SendableRecordBatchStream {
        Box::pin(RecordBatchStreamAdapter::new(schema.clone(), stream::iter(batches.to_vec()).map(Ok)))
    };
    match (u32::try_from(batches.iter().map(RecordBatch::num_rows).sum::<usize>()), ties) {
        (Ok(0), _) => return Ok(unsorted()),
        (Ok(_), _) => {}
        (Err(_), Ties::InInputOrder) => return sort_on_disk(unsorted(), keys, None, &context),
        (Err(_), Ties::AsDataFusion) => return sorted_with_spills(unsorted(), keys, None, &context),
    }
    // A key may give warnings. They must come in the order of the rows, and not twice if DataFusion takes
    // over.
    let key_of = |key: &PhysicalSortExpr| -> crate::Result<SortKey> {
        let arrays = batches.iter().map(|batch| evaluate(&*key.expr, batch)).collect::<crate::Result<_>>()?;
        Ok(SortKey { arrays, options: key.options })
    };
    let (values, warnings) =
        WarningCounts::held_back(|| keys.iter().map(key_of).collect::<crate::Result<_>>());
    let values = values?;
    let metrics = run.metrics.clone();
    let SortedOrder { rows, has_ties } =
        on_worker(&run.workers, move || metrics.query.time(|| sorted_order(values))).await?;
    if has_ties && ties == Ties::AsDataFusion {
        return sorted_with_spills(unsorted(), keys, None, &context);
    }
    run.report.absorb(warnings, u64::saturating_add);

    let row_bytes = bytes_per_row(schema.fields()).max(1);
    let pool =
        if rows.len() * row_bytes < MIN_HUGE_PAGE_BYTES { OutputPool::default() } else { huge_page_pool(0) };
    // For a column of text, a job takes some time for each batch of the input, and so must not be much
    // smaller.
    let job_rows = (JOB_BYTES / row_bytes).max(batches.len()).min(run.max_batch_rows);
    let firsts = (0..rows.len()).step_by(job_rows);
    let metrics = run.metrics.clone();
    let unsorted =
        on_worker(&run.workers, move || metrics.query.time(|| UnsortedRows::new(&batches, pool))).await?;
    let metrics = run.metrics.clone();
    let copy_from = Arc::new(move |first: usize| {
        metrics.query.time(|| unsorted.copy(&rows[first..rows.len().min(first + job_rows)]))
    });
    let jobs = firsts.map(move |first| {
        let copy_from = copy_from.clone();
        Ok(Box::new(move || copy_from(first)) as Job<RecordBatch>)
    });
    let sorted =
        in_order(Box::new([Box::new(jobs) as _].into_iter()), run, RecordBatch::get_array_memory_size);
    Ok(Box::pin(RecordBatchStreamAdapter::new(schema, sorted.err_into())))
}

impl DisplayAs for StableSortExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", self.sort.expr()),
            _ => write!(f, "{}: expr=[{}]", self.name(), self.sort.expr()),
        }
    }
}

impl ExecutionPlan for StableSortExec {
    fn name(&self) -> &str {
        "StableSortExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.sort.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.sort.children()
    }

    fn fetch(&self) -> Option<usize> {
        self.sort.fetch()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.sort.apply_expressions(visit)
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self::new(&self.sort, children.swap_remove(0), self.ties, self.large_batches)))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (input, keys) =
            (self.sort.input().execute(partition, context.clone())?, self.sort.expr().clone());
        let fetch = self.fetch();
        if fetch.is_some() || RunContext::of(context.session_config().options())?.memory_limit.is_some() {
            return match self.ties {
                Ties::InInputOrder => sort_on_disk(input, keys, fetch, &context),
                Ties::AsDataFusion => sorted_with_spills(input, keys, fetch, &context),
            };
        }
        let rows = if self.large_batches { usize::MAX } else { context.session_config().batch_size() };
        let sorted = stream::once(sort_in_memory(input, keys, self.ties, context)).try_flatten();
        let pieces = sorted.map_ok(move |batch| stream::iter(slices(batch, rows)).map(Ok)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), pieces)))
    }
}
