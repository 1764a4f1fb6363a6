//! Runs jobs in parallel, and yields their results in the jobs' order.
//!
//! A *job* is a closure that needs no other job, such as one that parses a piece of a CSV file. Jobs come
//! from an iterator, and making one reads its input, so they are made one at a time. They then run side by
//! side, and can finish in any order.
//!
//! # How the results come back in order
//!
//! Nothing is numbered or sorted. Each result travels through a one-shot channel of its own, and the two ends
//! of the channels wait in two queues that have the same order:
//!
//! 1. The consumer makes a channel, puts the receiver at the back of its own queue and the sender at the back
//!    of [`JobQueue::senders`], and spawns a task for a worker. That task is not tied to any job or channel
//!    yet.
//! 2. A task locks the iterator. While it holds that lock, it takes both the oldest sender and the next job.
//!    So the nth job always gets the nth sender, whichever task runs first.
//! 3. The task releases the lock, runs the job, and sends the result.
//! 4. The consumer awaits only its oldest receiver. A result that is ready early waits in its channel.
//!
//! An error is a result like any other, so it arrives after the results of all earlier jobs, and ends the
//! stream. The end of the iterator arrives in the same way, as `Ok(None)`.
//!
//! The consumer adds channels only when it is asked for an item, and only up to a fixed number. That bounds
//! the results in memory, and no worker ever waits for a slow consumer.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::Stream;
use futures::channel::oneshot;
use parking_lot::Mutex;

use super::RunContext;
use crate::error::{Error, Result, catch_panic};

/// The most jobs that may be ahead of the consumer. This bounds memory on a machine with many cores, where
/// more jobs would gain little, because reading is serial and becomes the limit first.
const MAX_IN_FLIGHT: usize = 24;

/// A piece of work that can run on any thread.
pub(crate) type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// Jobs, in the order of their results. `next` reads a job's input, and is called by one thread at a time.
pub(crate) type Jobs<T> = Box<dyn Iterator<Item = Result<Job<T>>> + Send>;

/// What a task sends to the consumer. `Ok(None)` means that there are no more jobs.
type JobOutcome<T> = Result<Option<T>>;

/// What the consumer shares with the workers' tasks.
struct JobQueue<T> {
    /// `None` once the iterator has ended or failed. This is the standard library's mutex because threads
    /// wait on it, and parking_lot's queues of waiting threads do not survive a fork.
    jobs: std::sync::Mutex<Option<Jobs<T>>>,
    /// One sender for each task that has not taken a job yet, in the order in which the consumer awaits them.
    senders: Mutex<VecDeque<oneshot::Sender<JobOutcome<T>>>>,
}

/// Runs `jobs` on the run's workers, and returns their results as a stream, in order.
///
/// Jobs are started only a few ahead of the consumer, and none is started after the stream is dropped.
pub(crate) fn in_order<T: Send + 'static>(
    jobs: Jobs<T>,
    run: &RunContext,
) -> impl Stream<Item = Result<T>> + Send + use<T> {
    let queue = Arc::new(JobQueue { jobs: Some(jobs).into(), senders: Mutex::default() });
    let in_flight = (2 * run.workers.current_num_threads() + 2).min(MAX_IN_FLIGHT);
    let run = run.clone();
    futures::stream::try_unfold(VecDeque::new(), move |mut receivers| {
        while receivers.len() < in_flight {
            let (sender, receiver) = oneshot::channel();
            queue.senders.lock().push_back(sender);
            receivers.push_back(receiver);
            let (queue, metrics) = (queue.clone(), run.metrics.clone());
            run.workers.spawn_fifo(move || queue.run_next_job(&metrics));
        }
        async move {
            let oldest = receivers.pop_front().expect("filled above");
            let outcome = oldest.await.map_err(|_| Error::data("a worker thread stopped"))?;
            Ok(outcome?.map(|item| (item, receivers)))
        }
    })
}

impl<T> JobQueue<T> {
    /// Makes the next job, runs it, and sends its result. One thread does both the making and the running,
    /// so that the input is still in that thread's CPU cache.
    fn run_next_job(&self, metrics: &super::Metrics) {
        // The order of the results depends on taking the sender and the job under this one lock.
        let mut jobs = self.jobs.lock().expect("panics are caught");
        let Some(sender) = self.senders.lock().pop_front().filter(|sender| !sender.is_canceled()) else {
            // The stream has been dropped.
            return;
        };
        let job = metrics.read.time(|| catch_panic(|| jobs.as_mut().and_then(Iterator::next).transpose()));
        if !matches!(job, Ok(Some(_))) {
            *jobs = None;
        }
        drop(jobs);
        let outcome = match job {
            Ok(Some(job)) => metrics.parse.time(|| catch_panic(job)).map(Some),
            Ok(None) => Ok(None),
            Err(error) => Err(error),
        };
        // An error here means only that the consumer has gone.
        let _ = sender.send(outcome);
    }
}
