//! Turns the results of a pipeline's jobs into one stream of batches, on the query thread.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};

use super::stages::{Morsel, Output, Pipeline};
use crate::error::Result;
use crate::exec::{Parts, cancel, in_order, map_jobs};
use crate::source::ScanTable;

pub(super) enum PipelineSource {
    Scan(ScanTable),
    /// An operator of DataFusion's.
    Batches(SendableRecordBatchStream),
}

/// Something that the stream has yet to go through.
enum Pending {
    Outputs(std::vec::IntoIter<Output>),
    Morsels(BoxStream<'static, Result<Morsel>>),
    Batches(SendableRecordBatchStream),
    EndOfScan,
    /// The rows that the stage with this index gives last.
    Leftovers(usize),
}

struct PipelineOutput {
    pipeline: Arc<Pipeline>,
    scan: Option<ScanTable>,
    /// The last entry comes first, and what it leads to is pushed on top of it.
    pending: Vec<Pending>,
}

pub(super) fn pipeline_output(
    pipeline: Pipeline,
    source: PipelineSource,
) -> impl Stream<Item = datafusion::error::Result<RecordBatch>> {
    let pending = (0..pipeline.stage_count()).rev().map(Pending::Leftovers).collect();
    let mut output = PipelineOutput { pipeline: Arc::new(pipeline), scan: None, pending };
    match source {
        PipelineSource::Scan(scan) => {
            let pipeline = output.pipeline.clone();
            let jobs = map_jobs(scan.jobs(&pipeline.run), move |scanned| Ok(pipeline.run_scanned(scanned)));
            output.pending.push(Pending::EndOfScan);
            output.start(jobs);
            output.scan = Some(scan);
        }
        PipelineSource::Batches(batches) => output.pending.push(Pending::Batches(batches)),
    }
    futures::stream::try_unfold(output, async |mut output| {
        Ok(output.next().await?.map(|batch| (batch, output)))
    })
}

impl PipelineOutput {
    fn start(&mut self, jobs: Parts<Morsel>) {
        self.pending
            .push(Pending::Morsels(in_order(jobs, &self.pipeline.run, |morsel| morsel.bytes).boxed()));
    }

    /// The error is DataFusion's, so that one from the source keeps its type.
    async fn next(&mut self) -> datafusion::error::Result<Option<RecordBatch>> {
        while let Some(pending) = self.pending.pop() {
            // The workers may always be ahead, and then nothing here would yield.
            cancel::check()?;
            match pending {
                Pending::Outputs(mut outputs) => {
                    if let Some(output) = outputs.next() {
                        self.pending.push(Pending::Outputs(outputs));
                        if let Some(batch) = self.act_on(output)? {
                            return Ok(Some(batch));
                        }
                    }
                }
                Pending::Morsels(mut morsels) => {
                    if let Some(morsel) = morsels.try_next().await? {
                        self.pending.extend([
                            Pending::Morsels(morsels),
                            Pending::Outputs(morsel.outputs.into_iter()),
                        ]);
                    }
                }
                Pending::Batches(mut batches) => {
                    if let Some(batch) = batches.try_next().await? {
                        let outputs = self.pipeline.run_batch(batch).outputs.into_iter();
                        self.pending.extend([Pending::Batches(batches), Pending::Outputs(outputs)]);
                    }
                }
                Pending::EndOfScan => self.scan().record_end(&self.pipeline.run),
                Pending::Leftovers(stage) => {
                    if let Some(jobs) = self.pipeline.leftovers(stage) {
                        self.start(Box::new([jobs].into_iter()));
                    }
                }
            }
        }
        Ok(None)
    }

    fn scan(&self) -> &ScanTable {
        self.scan.as_ref().expect("only a scan has findings and an end")
    }

    fn act_on(&mut self, output: Output) -> Result<Option<RecordBatch>> {
        match output {
            Output::Batch(batch) => return Ok(Some(batch)),
            Output::Failed(error) => return Err(error),
            Output::Findings(findings) => self.scan().record(&findings, &self.pipeline.run),
            Output::Warnings(warnings) => self.pipeline.run.report.absorb(warnings, u64::saturating_add),
            Output::Deferred(jobs) => self.start(Box::new([jobs].into_iter())),
        }
        Ok(None)
    }
}
