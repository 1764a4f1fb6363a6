//! Divides an export into tasks, and collects what the executors wrote.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::SessionConfigExt;
use colfeed_common::shorten;
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::TryStreamExt;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::operator::{self, FAILURE_END, FAILURE_START};
use super::tasks::{ClusterTask, ExportJob, TaskOutput, from_json, schema_hash, to_json};
use super::with_scheme;
use crate::analysis::{Divisible, bytes_of};
use crate::error::{BoxedError, Error, Result};
use crate::exec::{RunContext, ScanAssignment, WarningCounts, cancel};
use crate::export::{ExportSettings, PendingExport, Shards};
use crate::query::{OutputForm, Query, RunRequest};
use crate::source::{ByteRange, divide};
use crate::store::Bucket;

/// The input of one task, unless the number of shards says otherwise. A small input gets smaller
/// tasks, so that a small cluster is still kept busy.
const TASK_BYTES: u64 = 128 << 20;
const MIN_TASK_BYTES: u64 = 16 << 20;
const MIN_TASKS: u64 = 32;
/// Each task is a row in the plan, and the plan has to fit in one of Ballista's messages.
const MAX_TASKS: u64 = 8000;

/// How long to wait for a first executor, which may be just starting.
const EXECUTOR_WAIT: Duration = Duration::from_secs(10);

/// The client's side of one export.
struct Cluster<'a> {
    query: &'a Query,
    url: String,
    /// The encoded [`ExportJob`], which is sent with every set of tasks.
    job: Arc<[u8]>,
}

/// Has the executors of the scheduler at `url` write the query's rows, and adds their staged files to
/// `output`.
pub(crate) fn export(
    query: &Query,
    settings: &ExportSettings,
    url: &str,
    output: &mut PendingExport,
) -> Result<()> {
    if let Some(shards) = settings.shards.filter(|shards| *shards as u64 > MAX_TASKS) {
        return Err(Error::setting(format!("a cluster writes at most {MAX_TASKS} shards, not {shards}")));
    }
    let job = ExportJob {
        spec: query.spec_for_executors()?,
        schema_hash: schema_hash(query)?,
        settings: settings.clone(),
        staging: output.staging.clone(),
    };
    let cluster = Cluster { query, url: with_scheme(url), job: job.encode()? };
    cluster.wait_for_an_executor()?;
    // A query that is not repeatable is not divided: each task would have its own `now()`, and its own sample
    // of a table that all of them read.
    let divisible = query.plan_in(&OutputForm::AsQueried)?.divisible().filter(|_| query.is_repeatable());
    let assignments = match &divisible {
        Some(divisible) => cluster.assignments(divisible, settings.shards)?,
        None => {
            query.warn(
                "one executor runs all of this query. A cluster divides only what goes from files row by \
                 row: not sorts, aggregates, DISTINCT, windows, LIMIT, full joins, random() or now()",
            );
            vec![ScanAssignment::new()]
        }
    };
    let tasks: Vec<ClusterTask> = assignments
        .into_iter()
        .enumerate()
        .map(|(number, assignment)| ClusterTask::Write { number, assignment })
        .collect();
    // If every task also reads some table in full, each counts that table's warnings, and a sum would be too
    // large. The largest count is then reported, as a lower bound.
    let is_exact = divisible.is_none_or(|divisible| !divisible.reads_more);
    let counts = WarningCounts::default();
    for reply in cluster.run::<TaskOutput>("exporting", &tasks)? {
        output.written.extend(reply.written);
        counts.absorb(reply.tallies, if is_exact { u64::saturating_add } else { u64::max });
    }
    query.repeat_warnings(&counts.warnings(is_exact));
    // If no task wrote a file, the export still gets one that has the schema.
    let is_empty = output.written.is_empty();
    Shards::new(query, settings, &output.staging, &mut output.written).finish(is_empty)
}

impl Cluster<'_> {
    /// Fails unless the scheduler has an executor, or soon gets one. Ballista itself would queue the job for
    /// as long as it has none.
    fn wait_for_an_executor(&self) -> Result<()> {
        let failed = |cause: BoxedError| Error::io(format!("the cluster at {}", self.url), cause);
        std::net::TcpStream::connect(&self.url["http://".len()..]).map_err(|cause| failed(cause.into()))?;
        let (scheduler, _) = Bucket::connect(&format!("{}/readyz", self.url))?;
        let start = Instant::now();
        // Each request is itself retried for some seconds.
        while scheduler.download("", std::io::sink()).is_err() {
            cancel::check()?;
            if start.elapsed() > EXECUTOR_WAIT {
                return Err(Error::io_message(
                    format!("the cluster at {}", self.url),
                    "it is not a scheduler, or has no executor. Start one with colfeed cluster executor",
                ));
            }
            std::thread::sleep(cancel::INTERVAL * 10);
        }
        Ok(())
    }

    /// Divides the input into a share for each task. The shares are consecutive runs of the input, of about
    /// equal size. Empty ones are left out, so there may be fewer than `shards`.
    fn assignments(&self, divisible: &Divisible, shards: Option<usize>) -> Result<Vec<ScanAssignment>> {
        let total_bytes = bytes_of(&divisible.scans).max(1);
        let default_task_bytes = (total_bytes / MIN_TASKS).clamp(MIN_TASK_BYTES, TASK_BYTES);
        let default_tasks = total_bytes.div_ceil(default_task_bytes).min(MAX_TASKS);
        let tasks = shards.map_or(default_tasks, |shards| shards as u64);
        // Finding the rows in a range of bytes may take all of it into memory, so a large task is made of
        // several segments.
        let segments_per_task = total_bytes.div_ceil(tasks * TASK_BYTES);
        let segment_bytes = total_bytes.div_ceil(tasks * segments_per_task);
        let empty_share: ScanAssignment =
            divisible.scans.iter().map(|(scan, _)| (scan.clone(), Vec::new())).collect();
        let mut assignments = vec![empty_share; tasks as usize];
        let mut bytes_before = 0;
        let run = RunContext::new(self.query.thread_pool());
        for (scan_index, (scan, table)) in divisible.scans.iter().enumerate() {
            // The executors find where rows start, so that the client need not read the text.
            let scan_all = |ranges: &[ByteRange]| {
                let task =
                    |range: &ByteRange| ClusterTask::ScanRange { scan: scan.clone(), range: range.clone() };
                let batches = ranges.chunks(MAX_TASKS as usize);
                let replies =
                    batches.map(|some| self.run("finding rows", &some.iter().map(task).collect::<Vec<_>>()));
                Ok(replies.collect::<Result<Vec<_>>>()?.concat())
            };
            for (segment, bytes) in divide(&**table, segment_bytes, &run, scan_all)? {
                // A segment goes to the task in whose part of the input its middle lies.
                let middle = bytes_before + bytes / 2;
                let task = u128::from(middle) * u128::from(tasks) / u128::from(total_bytes);
                let (_, segments) = &mut assignments[task.min(u128::from(tasks - 1)) as usize][scan_index];
                segments.push(segment);
                bytes_before += bytes;
            }
        }
        assignments.retain(|assignment| assignment.iter().any(|(_, segments)| !segments.is_empty()));
        Ok(assignments)
    }

    /// Runs `tasks` on the cluster, and returns their replies in the same order. `activity` labels the
    /// spinner.
    fn run<T: DeserializeOwned>(&self, activity: &str, tasks: &[ClusterTask]) -> Result<Vec<T>> {
        let plan = operator::plan(&self.job, &tasks.iter().map(to_json).collect::<Result<Vec<_>>>()?)?;
        // With one of our tasks in each of Ballista's, a lost executor costs only the tasks that it had.
        let config =
            SessionConfig::new_with_ballista().set_str("ballista.scheduler.max_partitions_per_task", "1");
        let spinner = indicatif::ProgressBar::new_spinner().with_message(format!(
            "{activity}: {} tasks on {}",
            tasks.len(),
            self.url
        ));
        spinner.enable_steady_tick(Duration::from_millis(200));
        let batches = self.query.engine().block_on(|| async {
            let codec = operator::codec();
            let session = format!("colfeed-{:032x}", fastrand::u128(..));
            let ballista_config = config.ballista_config();
            let replies = execute_physical_plan::<PhysicalPlanNode>(
                self.url.clone(),
                &ballista_config,
                plan,
                &*codec,
                session,
                config,
            );
            Ok(async { replies.await?.try_collect::<Vec<_>>().await }.await)
        });
        spinner.finish_and_clear();
        let batches = batches?.map_err(|error| self.explain(&error.to_string(), tasks))?;
        let mut replies: Vec<_> = batches.iter().flat_map(operator::rows).collect();
        replies.sort_unstable();
        if !replies.iter().map(|(number, _)| *number).eq(0..tasks.len() as u64) {
            return Err(Error::io_message(
                &self.url,
                format!("{} replies came for {} tasks", replies.len(), tasks.len()),
            ));
        }
        replies.iter().map(|(_, json)| from_json(json.as_bytes())).collect()
    }

    /// Turns the text of Ballista's failure into our error.
    ///
    /// If a task that writes has failed, its share is run again in this process. That gives the same error as
    /// a local export would, or widens a type, which only this process may do. If that run does neither, the
    /// executor itself is the cause.
    fn explain(&self, failure: &str, tasks: &[ClusterTask]) -> Error {
        let failed_task = || {
            let (_, rest) = failure.split_once(FAILURE_START)?;
            let (marked, _) = rest.split_once(FAILURE_END)?;
            let (number, message) = marked.split_once(' ')?;
            Some((tasks.get(number.parse::<usize>().ok()?)?, percent_decode_str(message).decode_utf8_lossy()))
        };
        let Some((task, message)) = failed_task() else {
            return Error::io_message(format!("the cluster at {}", self.url), shorten(failure, 600));
        };
        let on_executor = Error::io_message("on an executor", message);
        let ClusterTask::Write { assignment, .. } = task else {
            return on_executor;
        };
        let plan = || self.query.plan_in(&OutputForm::AsQueried).ok();
        let before = plan();
        let request =
            RunRequest { assignment: Arc::new(assignment.clone()), ..RunRequest::new(OutputForm::AsQueried) };
        match self.query.start(request).find_map(Result::err) {
            Some(error) => error,
            None if plan().zip(before).is_some_and(|(now, before)| !Arc::ptr_eq(&now, &before)) => {
                on_executor.restartable()
            }
            None => on_executor,
        }
    }
}
