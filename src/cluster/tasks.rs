//! What an executor is asked to do, and how it does it.

use std::sync::{Arc, Mutex};

use arrow::ipc::writer::StreamWriter;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::exec::{ScanAssignment, WarningCount, WarningKind};
use crate::export::{ExportSettings, Shards, StagedFile, Staging};
use crate::query::{OutputForm, Query, QuerySpec, RunRequest, Session};
use crate::source::{ByteRange, scan_range};

/// The client and the executors must plan a query alike, so they must have the same version of colfeed.
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The job has to fit, with the tasks, in one of Ballista's messages, which hold 16 MiB.
const MAX_JOB_BYTES: usize = 8 << 20;

/// What the tasks of one export share.
#[derive(Serialize, Deserialize)]
pub(super) struct ExportJob {
    pub spec: QuerySpec,
    /// See [`schema_hash`].
    pub schema_hash: u64,
    pub settings: ExportSettings,
    pub staging: Staging,
}

/// One piece of work for an executor.
#[derive(Serialize, Deserialize)]
pub(super) enum ClusterTask {
    /// Finds where rows start in a range of a text file, so that the client can divide the file. The reply is
    /// a `ScannedRange`.
    ScanRange { scan: String, range: ByteRange },
    /// Runs the query on `share`, and stages the rows as shard `number`. The reply is a [`TaskOutput`].
    Write { number: usize, assignment: ScanAssignment },
}

/// The reply to [`ClusterTask::Write`]: the files that the task staged, and the warnings that it counted.
#[derive(Serialize, Deserialize)]
pub(super) struct TaskOutput {
    pub written: Vec<StagedFile>,
    pub tallies: Vec<(WarningKind, WarningCount)>,
}

/// A hash of the result's columns, by which an executor makes sure that it has planned the same query.
pub(super) fn schema_hash(query: &Query) -> Result<u64> {
    let empty_stream = StreamWriter::try_new(Vec::new(), &query.schema())?.into_inner()?;
    Ok(xxh3_64(&empty_stream))
}

pub(super) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|cause| {
        Error::setting(format!("this cannot be sent to a cluster: {cause}")).caused_by(cause)
    })
}

pub(super) fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|cause| Error::io("a message of the cluster", cause))
}

impl ExportJob {
    /// The job as it is sent: colfeed's version, a space and the job's JSON, all compressed with zstd.
    pub fn encode(&self) -> Result<Arc<[u8]>> {
        let text = format!("{VERSION} {}", to_json(self)?);
        let bytes = zstd::encode_all(text.as_bytes(), 3).expect("memory to memory");
        match bytes.len() <= MAX_JOB_BYTES {
            true => Ok(bytes.into()),
            false => Err(Error::setting(
                "the query's fit and list of files are over a cluster's limit of 8 MiB, compressed",
            )),
        }
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let text = zstd::decode_all(bytes).map_err(|cause| Error::io("a message of the cluster", cause))?;
        let json = text.strip_prefix(format!("{VERSION} ").as_bytes());
        from_json(json.ok_or_else(|| {
            Error::setting(format!("this executor is colfeed {VERSION}, and the export's is another version"))
        })?)
    }
}

/// A job whose query an executor has planned.
struct PlannedJob {
    /// The encoded job, by which later tasks of the same job are recognized.
    job: Arc<[u8]>,
    query: Query,
    settings: ExportSettings,
    staging: Staging,
}

/// Runs an executor's tasks. It keeps the latest job planned, so that the tasks of that job share one plan
/// and one set of threads.
#[derive(Default)]
pub(super) struct TaskRunner(Mutex<Option<Arc<PlannedJob>>>);

impl TaskRunner {
    fn planned(&self, job: &Arc<[u8]>) -> Result<Arc<PlannedJob>> {
        let mut last = self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if last.as_ref().is_none_or(|last| last.job != *job) {
            let ExportJob { spec, schema_hash: expected_schema, settings, staging } = ExportJob::decode(job)?;
            // The client has given the warnings of planning, and each task's reply has those of its run.
            let query = Session::new().on_warning(|_| ()).plan(spec)?;
            if schema_hash(&query)? != expected_schema {
                return Err(Error::data("the query has other columns here than where it was started"));
            }
            *last = Some(Arc::new(PlannedJob { job: job.clone(), query, settings, staging }));
        }
        Ok(last.clone().expect("set above"))
    }

    /// Runs one task of the encoded `job`. Both the task and the reply are JSON.
    pub fn run(&self, job: &Arc<[u8]>, task: &str) -> Result<String> {
        let PlannedJob { query, settings, staging, .. } = &*self.planned(job)?;
        let divided = query.plan_in(&OutputForm::AsQueried)?.divisible().unwrap_or_default().scans;
        let table = |scan: &str| {
            let found = divided.iter().find(|(name, _)| name == scan);
            found
                .map(|(_, table)| &**table)
                .ok_or_else(|| Error::data("the query has another plan here than where it was started"))
        };
        match from_json(task.as_bytes())? {
            ClusterTask::ScanRange { scan, range } => to_json(&scan_range(table(&scan)?, &range)?),
            ClusterTask::Write { number, assignment } => {
                // Each scan in the share must be one that this plan divides too.
                for (scan, _) in &assignment {
                    table(scan)?;
                }
                let request =
                    RunRequest { assignment: Arc::new(assignment), ..RunRequest::new(OutputForm::AsQueried) };
                let mut written = Vec::new();
                let mut shards = Shards::new(query, settings, staging, &mut written);
                shards.number = number;
                query.start(request.clone()).try_for_each(|batch| shards.write(batch?))?;
                shards.finish(false)?;
                to_json(&TaskOutput { written, tallies: request.report.tallies() })
            }
        }
    }
}
