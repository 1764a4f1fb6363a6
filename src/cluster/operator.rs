//! Our one operator, which turns each task into its reply, and how Ballista sends it.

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

use super::tasks::TaskRunner;
use crate::exec::cancel::{CancellationToken, run_cancellable};

/// One task or one reply, with its number.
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

pub(super) fn rows(batch: &RecordBatch) -> impl Iterator<Item = (u64, &str)> {
    let numbers = batch.column(0).as_primitive::<UInt64Type>().values().iter().copied();
    numbers.zip(batch.column(1).as_string::<i32>().iter().flatten())
}

/// Ballista divides only scans of files and of memory among its tasks, so the tasks are the latter.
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
        worker: Arc::default(),
    }))))
}

/// Ballista passes on only the text of an error, so that has the task's number between these.
pub(super) const FAILURE: [&str; 2] = ["<colfeed ", " colfeed>"];

#[derive(Clone)]
struct TasksExec {
    job: Arc<[u8]>,
    input: Arc<dyn ExecutionPlan>,
    worker: Arc<TaskRunner>,
}

impl TasksExec {
    async fn run(self, tasks: RecordBatch) -> Result<RecordBatch> {
        let (number, task) =
            rows(&tasks).map(|(number, task)| (number, task.to_owned())).next().expect("one task a batch");
        // Ballista cancels a task by dropping this future, which does not stop a blocking thread.
        let token = CancellationToken::new();
        let _cancel_on_drop = token.clone().drop_guard();
        let work = move || run_cancellable(token, || self.worker.run(&self.job, &task));
        let reply =
            tokio::task::spawn_blocking(work).await.map_err(|cause| internal_datafusion_err!("{cause}"))?;
        let encoded = |error: crate::Error| {
            percent_encoding::utf8_percent_encode(&error.to_string(), percent_encoding::NON_ALPHANUMERIC)
                .to_string()
        };
        row(
            number,
            &reply.map_err(|error| {
                exec_datafusion_err!("{}{number} {}{}", FAILURE[0], encoded(error), FAILURE[1])
            })?,
        )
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

#[derive(Default)]
struct Codec(Arc<TaskRunner>);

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
        Ok(Arc::new(TasksExec { job: job.into(), input, worker: self.0.clone() }))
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
