//! The DataFusion operator that runs tasks on an executor, and the codec with which Ballista sends it there.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, StringArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{exec_datafusion_err, internal_datafusion_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_proto::physical_plan::{
    ComposedPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalProtoConverterExtension,
};
use futures::TryStreamExt;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::tasks::TaskRunner;
use crate::exec::cancel::{CancellationToken, run_cancellable};

/// A batch of one row, which holds a task or a reply as JSON, with the task's number.
fn row(number: u64, json: &str) -> Result<RecordBatch> {
    let schema = Schema::new(vec![
        Field::new("number", DataType::UInt64, false),
        Field::new("json", DataType::Utf8, false),
    ]);
    Ok(RecordBatch::try_new(
        schema.into(),
        vec![Arc::new(UInt64Array::from(vec![number])), Arc::new(StringArray::from(vec![json]))],
    )?)
}

/// The number and the JSON of each row in a batch of tasks or replies.
pub(super) fn rows(batch: &RecordBatch) -> impl Iterator<Item = (u64, &str)> {
    let numbers = batch.column(0).as_primitive::<UInt64Type>().values().iter().copied();
    numbers.zip(batch.column(1).as_string::<i32>().iter().flatten())
}

/// The plan that runs `tasks`, and gives a row for each reply. Ballista spreads only scans of files and of
/// memory over its executors, so the tasks are a table in memory, with one partition each.
pub(super) fn plan(job: &Arc<[u8]>, tasks: &[String]) -> Result<Arc<dyn ExecutionPlan>> {
    let partitions = tasks.iter().zip(0..).map(|(task, number)| Ok(vec![row(number, task)?]));
    let input = MemorySourceConfig::try_new_exec(
        &partitions.collect::<Result<Vec<_>>>()?,
        row(0, "")?.schema(),
        None,
    )?;
    // With a second stage, Ballista itself fetches the replies, and redoes those of a lost executor.
    Ok(Arc::new(CoalescePartitionsExec::new(Arc::new(TasksExec {
        job: job.clone(),
        input,
        runner: Arc::default(),
    }))))
}

/// Ballista passes on only the text of an error. So a failed task puts its number and its percent-encoded
/// message between this mark and [`FAILURE_END`], where the client finds them.
pub(super) const FAILURE_START: &str = "<colfeed ";
pub(super) const FAILURE_END: &str = " colfeed>";

/// The operator that turns each task of its input into that task's reply.
#[derive(Clone)]
struct TasksExec {
    job: Arc<[u8]>,
    input: Arc<dyn ExecutionPlan>,
    runner: Arc<TaskRunner>,
}

impl TasksExec {
    async fn run(self, tasks: RecordBatch) -> Result<RecordBatch> {
        let (number, task) =
            rows(&tasks).map(|(number, task)| (number, task.to_owned())).next().expect("one task a batch");
        // Ballista cancels a task by dropping this future, which does not stop a blocking thread.
        let token = CancellationToken::new();
        let _cancel_on_drop = token.clone().drop_guard();
        let work = move || run_cancellable(token, || self.runner.run(&self.job, &task));
        let reply =
            tokio::task::spawn_blocking(work).await.map_err(|cause| internal_datafusion_err!("{cause}"))?;
        match reply {
            Ok(reply) => row(number, &reply),
            Err(error) => {
                let message = utf8_percent_encode(&error.to_string(), NON_ALPHANUMERIC).to_string();
                Err(exec_datafusion_err!("{FAILURE_START}{number} {message}{FAILURE_END}"))
            }
        }
    }
}

impl fmt::Debug for TasksExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for TasksExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for TasksExec {
    fn name(&self) -> &str {
        "ColfeedTasksExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children[0].clone(), ..(*self).clone() }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let own = self.clone();
        let replies = self.input.execute(partition, context)?.and_then(move |task| own.clone().run(task));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), replies)))
    }
}

/// Encodes a [`TasksExec`] as the bytes of its job. All the operators that it decodes share one
/// [`TaskRunner`].
#[derive(Default)]
struct Codec(Arc<TaskRunner>);

/// The codec for our operator and for Ballista's. The client, the scheduler and the executors must all use
/// it.
pub(super) fn codec() -> Arc<dyn PhysicalExtensionCodec> {
    let codecs: Vec<Arc<dyn PhysicalExtensionCodec>> =
        vec![Arc::new(Codec::default()), Arc::new(BallistaPhysicalExtensionCodec::default())];
    Arc::new(ComposedPhysicalExtensionCodec::new(codecs))
}

impl fmt::Debug for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ColfeedCodec")
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        job: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let input = inputs.first().ok_or_else(|| internal_datafusion_err!("the tasks are missing"))?.clone();
        Ok(Arc::new(TasksExec { job: job.into(), input, runner: self.0.clone() }))
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        out: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let own = node
            .downcast_ref::<TasksExec>()
            .ok_or_else(|| internal_datafusion_err!("not colfeed's operator"))?;
        out.extend_from_slice(&own.job);
        Ok(())
    }
}
