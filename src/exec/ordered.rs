//! Runs jobs in parallel, and yields their results in the jobs' order.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::Stream;
use futures::channel::oneshot;
use parking_lot::Mutex;

use super::RunContext;
use crate::error::{Error, Result, catch_panic};

/// Bounds memory on a machine with many cores. Reading, which is serial, limits the gain first.
const MAX_IN_FLIGHT: usize = 24;

pub(crate) type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// Making a job reads its input, and is done by one thread at a time.
pub(crate) type Jobs<T> = Box<dyn Iterator<Item = Result<Job<T>>> + Send>;

type JobOutcome<T> = Result<Option<T>>;

struct JobQueue<T> {
    /// `None` after the last job, or an error. Threads queue here, and parking_lot's queues do not
    /// survive a fork.
    jobs: std::sync::Mutex<Option<Jobs<T>>>,
    /// One for each task that has not taken a job yet, in the order in which they are awaited.
    replies: Mutex<VecDeque<oneshot::Sender<JobOutcome<T>>>>,
}

/// Jobs are started only a few ahead of the consumer, and none after the stream is dropped.
pub(crate) fn in_order<T: Send + 'static>(
    jobs: Jobs<T>,
    run: &RunContext,
) -> impl Stream<Item = Result<T>> + Send + use<T> {
    let shared = Arc::new(JobQueue { jobs: Some(jobs).into(), replies: Mutex::default() });
    let in_flight = (2 * run.workers.current_num_threads() + 2).min(MAX_IN_FLIGHT);
    let run = run.clone();
    futures::stream::try_unfold(VecDeque::new(), move |mut awaited| {
        while awaited.len() < in_flight {
            let (reply, receiver) = oneshot::channel();
            shared.replies.lock().push_back(reply);
            awaited.push_back(receiver);
            let (shared, metrics) = (shared.clone(), run.metrics.clone());
            run.workers.spawn_fifo(move || shared.work(&metrics));
        }
        async move {
            let oldest = awaited.pop_front().expect("filled above");
            let outcome = oldest.await.map_err(|_| Error::data("a worker thread stopped"))?;
            Ok(outcome?.map(|item| (item, awaited)))
        }
    })
}

impl<T> JobQueue<T> {
    /// The thread that reads a job's input also runs it, while that input is in its cache.
    fn work(&self, metrics: &super::Metrics) {
        let mut jobs = self.jobs.lock().expect("panics are caught");
        let Some(reply) = self.replies.lock().pop_front().filter(|reply| !reply.is_canceled()) else {
            return;
        };
        let job = metrics.read.time(|| catch_panic(|| jobs.as_mut().and_then(Iterator::next).transpose()));
        if !matches!(job, Ok(Some(_))) {
            *jobs = None;
        }
        drop(jobs);
        let outcome = job.and_then(|job| job.map(|job| metrics.parse.time(|| catch_panic(job))).transpose());
        // An error here means only that the consumer has gone.
        let _ = reply.send(outcome);
    }
}
