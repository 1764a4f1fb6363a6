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

use super::operator::{self, FAILURE};
use super::tasks::{ClusterTask, ExportJob, TaskOutput, from_json, schema_hash, to_json};
use super::with_scheme;
use crate::analysis::{Divisible, bytes_of};
use crate::error::{BoxedError, Error, Result};
use crate::exec::{ScanAssignment, WarningCounts, cancel};
use crate::export::{ExportSettings, PendingExport, Shards};
use crate::query::{OutputForm, Query, RunRequest};
use crate::source::{ByteRange, divide};
use crate::store::Bucket;

/// The input of one task, unless the number of shards says otherwise. A small input gets smaller
/// tasks, so that a small cluster is still kept busy.
const TASK_BYTES: u64 = 128 << 20;
const MIN_TASK_BYTES: u64 = 16 << 20;
const MIN_TASKS: u64 = 32;
/// Each is a row of the plan, which has to fit in one of Ballista's messages.
const MAX_TASKS: u64 = 8000;

/// For executors that are just starting.
const PATIENCE: Duration = Duration::from_secs(10);

struct Cluster<'a> {
    query: &'a Query,
    url: String,
    job: Arc<[u8]>,
}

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
    // Each task would have its own `now()`, and its own sample of a table that all of them read.
    let divisible = query.plan_in(&OutputForm::AsQueried)?.divisible().filter(|_| query.is_repeatable());
    let shares = match &divisible {
        Some(divisible) => cluster.shares(divisible, settings.shards)?,
        None => {
            query.warn(
                "one executor runs all of this query. A cluster divides only what goes from files row by row: \
                 not sorts, aggregates, DISTINCT, windows, LIMIT, full joins, random() or now()",
            );
            vec![ScanAssignment::new()]
        }
    };
    let tasks: Vec<ClusterTask> =
        shares.into_iter().enumerate().map(|(number, share)| ClusterTask::Write { number, share }).collect();
    // Every task counts the odd rows of a table that all of them read, so a sum would be too large.
    let (report, exact) = (WarningCounts::default(), divisible.is_none_or(|divisible| !divisible.reads_more));
    for part in cluster.run::<TaskOutput>("exporting", &tasks)? {
        output.written.extend(part.written);
        report.absorb(part.tallies, if exact { u64::saturating_add } else { u64::max });
    }
    query.repeat_warnings(&report.warnings(exact));
    let is_empty = output.written.is_empty();
    Shards::new(query, settings, &output.staging, &mut output.written).finish(is_empty)
}

impl Cluster<'_> {
    /// Ballista would queue the job for as long as it has no executor.
    fn wait_for_an_executor(&self) -> Result<()> {
        let failed = |cause: BoxedError| Error::io(format!("the cluster at {}", self.url), cause);
        std::net::TcpStream::connect(&self.url["http://".len()..]).map_err(|cause| failed(cause.into()))?;
        let (scheduler, start) = (Bucket::connect(&format!("{}/readyz", self.url))?.0, Instant::now());
        // Each request is itself retried for some seconds.
        while scheduler.download("", std::io::sink()).is_err() {
            cancel::check()?;
            if start.elapsed() > PATIENCE {
                return Err(Error::io_message(
                    format!("the cluster at {}", self.url),
                    "it is not a scheduler, or has no executor. Start one with colfeed cluster executor",
                ));
            }
            std::thread::sleep(cancel::INTERVAL * 10);
        }
        Ok(())
    }

    /// Consecutive runs of the input, of about one size.
    fn shares(&self, divisible: &Divisible, shards: Option<usize>) -> Result<Vec<ScanAssignment>> {
        let total = bytes_of(&divisible.scans).max(1);
        let usual = total.div_ceil((total / MIN_TASKS).clamp(MIN_TASK_BYTES, TASK_BYTES));
        let tasks = shards.map_or(usual.min(MAX_TASKS), |shards| shards as u64);
        // A stretch may have to be held in memory, so a large task has several segments.
        let target = total.div_ceil(tasks * total.div_ceil(tasks * TASK_BYTES));
        let nothing: ScanAssignment =
            divisible.scans.iter().map(|(scan, _)| (scan.clone(), Vec::new())).collect();
        let (mut shares, mut before) = (vec![nothing; tasks as usize], 0);
        for (at, (scan, table)) in divisible.scans.iter().enumerate() {
            let cross_all = |stretches: &[ByteRange]| {
                let task =
                    |stretch: &ByteRange| ClusterTask::Cross { scan: scan.clone(), stretch: stretch.clone() };
                let batches = stretches.chunks(MAX_TASKS as usize);
                let replies =
                    batches.map(|some| self.run("finding rows", &some.iter().map(task).collect::<Vec<_>>()));
                Ok(replies.collect::<Result<Vec<_>>>()?.concat())
            };
            for (segment, bytes) in divide(&**table, target, cross_all)? {
                let task = u128::from(before + bytes / 2) * u128::from(tasks) / u128::from(total);
                shares[task.min(u128::from(tasks - 1)) as usize][at].1.push(segment);
                before += bytes;
            }
        }
        shares.retain(|share| share.iter().any(|(_, segments)| !segments.is_empty()));
        Ok(shares)
    }

    /// The reply to each of `tasks`.
    fn run<T: DeserializeOwned>(&self, doing: &str, tasks: &[ClusterTask]) -> Result<Vec<T>> {
        let plan = operator::plan(&self.job, &tasks.iter().map(to_json).collect::<Result<Vec<_>>>()?)?;
        // A lost executor then costs only the tasks that it had.
        let config =
            SessionConfig::new_with_ballista().set_str("ballista.scheduler.max_partitions_per_task", "1");
        let spinner = indicatif::ProgressBar::new_spinner().with_message(format!(
            "{doing}: {} tasks on {}",
            tasks.len(),
            self.url
        ));
        spinner.enable_steady_tick(Duration::from_millis(200));
        let batches = self.query.engine().block_on(|| async {
            let (codec, session, own) =
                (operator::codec(), format!("colfeed-{:032x}", fastrand::u128(..)), config.ballista_config());
            let replies = execute_physical_plan::<PhysicalPlanNode>(
                self.url.clone(),
                &own,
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

    /// Runs a failed task's share here. That gives the error as a local export would, or widens a
    /// type, which only this process may do. If it goes well, the executor itself is the cause.
    fn explain(&self, failure: &str, tasks: &[ClusterTask]) -> Error {
        let ours = || {
            let (number, message) =
                failure.split_once(FAILURE[0])?.1.split_once(FAILURE[1])?.0.split_once(' ')?;
            Some((tasks.get(number.parse::<usize>().ok()?)?, percent_decode_str(message).decode_utf8_lossy()))
        };
        let Some((task, message)) = ours() else {
            return Error::io_message(format!("the cluster at {}", self.url), shorten(failure, 600));
        };
        let on_executor = Error::io_message("on an executor", message);
        let ClusterTask::Write { share, .. } = task else {
            return on_executor;
        };
        let plan = || self.query.plan_in(&OutputForm::AsQueried).ok();
        let before = plan();
        let request = RunRequest { share: Arc::new(share.clone()), ..RunRequest::new(OutputForm::AsQueried) };
        match self.query.start(request).find_map(Result::err) {
            Some(error) => error,
            None if plan().zip(before).is_some_and(|(now, before)| !Arc::ptr_eq(&now, &before)) => {
                on_executor.restartable()
            }
            None => on_executor,
        }
    }
}
