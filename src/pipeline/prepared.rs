//! A pipeline that is set up once, with its joins' tables, and then takes any number of callers' rows.
//!
//! It runs on the caller's thread, and the calls share nothing that changes. That makes it safe in many threads
//! and after a fork.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;

use super::operator::{Chain, PipelineExec, prepare, scan_of};
use super::output::PipelineSource;
use super::stages::{Morsel, Output, Pipeline};
use super::streamed_scan;
use crate::error::Result;
use crate::exec::{GivenRows, RunContext, WarningCounts, cancel};
use crate::source::ScanTable;

pub(crate) struct PreparedPipeline {
    pipeline: Arc<Pipeline>,
    scan: ScanTable,
}

impl PreparedPipeline {
    /// Returns `None` unless all of `plan` is one pipeline. It must have one scan, which is of a stand-in.
    pub async fn of(plan: &Arc<dyn ExecutionPlan>, context: &Arc<TaskContext>) -> Result<Option<Self>> {
        let Some(top) = plan.downcast_ref::<PipelineExec>().map(|pipeline| &pipeline.input) else {
            return Ok(None);
        };
        if scan_of(&**Chain::from(top).source).is_none() || streamed_scan(plan).is_none() {
            return Ok(None);
        }
        Ok(match prepare(top, context).await? {
            (pipeline, PipelineSource::Scan(scan)) => Some(Self { pipeline: Arc::new(pipeline), scan }),
            (_, PipelineSource::Batches(_)) => None,
        })
    }

    pub fn may_repeat_rows(&self) -> bool {
        self.pipeline.may_repeat_rows()
    }

    /// Returns the batches of the result, and counts its warnings in `report`.
    pub fn run(&self, rows: GivenRows, report: &WarningCounts) -> Result<Vec<RecordBatch>> {
        let run = RunContext { given_rows: Some(Arc::new(rows)), ..self.pipeline.run.clone() };
        let mut batches = Vec::new();
        for job in self.scan.jobs(&run).flatten() {
            collect(self.pipeline.run_batch(job?()?.batch), &mut batches, report)?;
        }
        Ok(batches)
    }
}

fn collect(morsel: Morsel, batches: &mut Vec<RecordBatch>, report: &WarningCounts) -> Result<()> {
    cancel::check()?;
    for output in morsel.outputs {
        match output {
            Output::Batch(batch) => batches.push(batch),
            Output::Warnings(warnings) => report.absorb(warnings, u64::saturating_add),
            Output::Deferred(mut jobs) => jobs.try_for_each(|job| collect(job?()?, batches, report))?,
            Output::Failed(error) => return Err(error),
            Output::Findings(_) => {}
        }
    }
    Ok(())
}
