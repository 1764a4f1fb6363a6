//! Runs jobs in parallel, and yields their results in the jobs' order.
//!
//! A *job* is a closure that makes one *morsel* of a result, such as the rows of one piece of a CSV file. Jobs
//! come in *parts*. A part is an iterator of jobs, which only one worker at a time can advance, and which
//! does whatever has to be done in order, such as decompressing one file. Different parts can be advanced at
//! the same time.
//!
//! # Which job is next
//!
//! A worker takes the first part that has not ended and that no other worker is advancing. It makes that
//! part's next job, reserves a place for the result, lets go of the part, and runs the job. One thread does
//! both, so that the input is still in its CPU cache.
//!
//! A job is *in line* if every part before its own has ended, and is *early* otherwise. Only a few jobs may be
//! in line at once, which is enough to keep the workers busy while a part is quick to advance. Early jobs give
//! them something to do when it is slow. Each kind is also bounded by the bytes of its finished results, so
//! memory stays flat, and no worker ever waits for a slow consumer.
//!
//! An error is a result like any other: it arrives after the results of all earlier jobs, and ends the stream.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use futures::Stream;
use rayon::ThreadPool;

use super::{Metrics, RunContext, jobs_in_flight};
use crate::error::{Result, catch_panic};

/// For each worker, the bytes of finished results of each kind from which no more such jobs are started.
const WAITING_BYTES_PER_WORKER: usize = 8 << 20;
/// A result counts as at least this large, which bounds their number too.
const MIN_RESULT_BYTES: usize = 32 << 10;
/// Waking the consumer, and the threads that it wakes in turn, can cost a tenth as much as a job.
const RESULTS_PER_WAKE: usize = 3;
/// So many results at the start are handed over one by one, so that the first rows come soon.
const PROMPT_RESULTS: usize = 8;

/// A piece of work that can run on any thread. Once it has been made it must be run or dropped at once,
/// because other jobs may wait for it.
pub(crate) type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// One part: jobs in the order of their results. `next` may block on I/O.
pub(crate) type Jobs<T> = Box<dyn Iterator<Item = Result<Job<T>>> + Send>;

/// Parts in the order of their results. `next` must be quick, and leaves all I/O to the part.
pub(crate) type Parts<T> = Box<dyn Iterator<Item = Jobs<T>> + Send>;

/// A part that calls `open` when it is first advanced, and then has the jobs that this gives.
pub(crate) fn opened_later<T: 'static>(open: impl FnOnce() -> Result<Jobs<T>> + Send + 'static) -> Jobs<T> {
    Box::new(
        std::iter::once_with(open)
            .flat_map(|jobs| jobs.unwrap_or_else(|error| Box::new([Err(error)].into_iter()))),
    )
}

/// Extends each job by `then`, which gets its result.
pub(crate) fn map_jobs<T: 'static, U: 'static>(
    parts: Parts<T>,
    then: impl Fn(T) -> Result<U> + Send + Sync + 'static,
) -> Parts<U> {
    let then = Arc::new(then);
    Box::new(parts.map(move |jobs| -> Jobs<U> {
        let then = then.clone();
        Box::new(jobs.map(move |job| {
            let (job, then) = (job?, then.clone());
            Ok(Box::new(move || then(job()?)) as Job<U>)
        }))
    }))
}

enum PartState<T> {
    Idle(Jobs<T>),
    /// A worker is making the part's next job.
    Advancing,
    Ended,
}

/// The place of one job's result.
struct ResultSlot<T> {
    is_early: bool,
    /// The result and its size, once the job has run.
    outcome: Option<(Result<T>, usize)>,
}

struct Part<T> {
    state: PartState<T>,
    results: VecDeque<ResultSlot<T>>,
    /// How many results the consumer has taken, which is the number of the first in `results`.
    taken: usize,
}

/// The results of one kind that the consumer has not taken.
#[derive(Default)]
struct Waiting {
    /// Unfinished ones count too.
    results: usize,
    bytes: usize,
}

/// What the consumer and the workers change.
struct Schedule<T> {
    /// `None` once there are no more, or none are needed.
    unopened: Option<Parts<T>>,
    parts: VecDeque<Part<T>>,
    /// How many parts the consumer is done with, which is the number of the first in `parts`.
    finished_parts: usize,
    /// How many results the consumer has taken in all.
    taken: usize,
    in_line: Waiting,
    early: Waiting,
    /// How many calls of [`Scheduler::work`] are queued or running.
    tasks: usize,
    consumer: Option<Waker>,
}

/// The state of the first result that the consumer cannot take yet.
enum NextResult {
    /// A worker has made its job.
    Begun,
    /// Making its job may take any time, as when the input is a pipe.
    NotBegun,
    /// There are no more results.
    None,
}

/// A part that a worker may advance.
struct Choice {
    /// The index in `Schedule::parts`. One past the end stands for the next unopened part.
    index: usize,
    is_early: bool,
}

struct Scheduler<T> {
    /// This is the standard library's mutex because threads wait on it, and parking_lot's queues of waiting
    /// threads do not survive a fork.
    schedule: Mutex<Schedule<T>>,
    workers: Arc<ThreadPool>,
    metrics: Arc<Metrics>,
    bytes_of: fn(&T) -> usize,
}

/// The stream of [`in_order`].
struct OrderedResults<T>(Arc<Scheduler<T>>);

/// Runs the jobs of `parts` on the run's workers, and returns their results as a stream, in order. `bytes_of`
/// tells about how much memory a result holds. No job is started after the stream is dropped.
pub(crate) fn in_order<T: Send + 'static>(
    parts: Parts<T>,
    run: &RunContext,
    bytes_of: fn(&T) -> usize,
) -> impl Stream<Item = Result<T>> + Send + Unpin + use<T> {
    let schedule = Schedule {
        unopened: Some(parts),
        parts: VecDeque::new(),
        finished_parts: 0,
        taken: 0,
        in_line: Waiting::default(),
        early: Waiting::default(),
        tasks: 0,
        consumer: None,
    };
    let (workers, metrics) = (run.workers.clone(), run.metrics.clone());
    OrderedResults(Arc::new(Scheduler { schedule: schedule.into(), workers, metrics, bytes_of }))
}

impl<T> Schedule<T> {
    fn waiting(&mut self, is_early: bool) -> &mut Waiting {
        if is_early { &mut self.early } else { &mut self.in_line }
    }

    /// The part to advance next, unless there is none or its results would pass their bound.
    fn choose(&self, workers: usize) -> Option<Choice> {
        let idle = self.parts.iter().position(|part| matches!(part.state, PartState::Idle(_)));
        let index = idle.or(self.unopened.is_some().then_some(self.parts.len()))?;
        let is_early = self.parts.range(..index).any(|part| matches!(part.state, PartState::Advancing));
        let waiting = if is_early { &self.early } else { &self.in_line };
        let has_room = waiting.bytes < workers * WAITING_BYTES_PER_WORKER
            && (is_early || waiting.results < jobs_in_flight(workers));
        has_room.then_some(Choice { index, is_early })
    }

    /// Takes the chosen part's jobs. Returns `None` if it was to be a new part, and there is no more.
    fn take_jobs(&mut self, index: usize) -> Option<Jobs<T>> {
        if let Some(part) = self.parts.get_mut(index) {
            let PartState::Idle(jobs) = std::mem::replace(&mut part.state, PartState::Advancing) else {
                unreachable!("only an idle part is chosen")
            };
            return Some(jobs);
        }
        let jobs = self.unopened.as_mut().and_then(Iterator::next);
        match jobs {
            Some(_) => {
                self.parts.push_back(Part { state: PartState::Advancing, results: VecDeque::new(), taken: 0 })
            }
            None => self.unopened = None,
        }
        jobs
    }

    /// The part with this number, or `None` if the stream has ended since a worker took it.
    fn part(&mut self, number: usize) -> Option<&mut Part<T>> {
        self.parts.get_mut(number - self.finished_parts)
    }

    /// How many results the consumer could take now, up to `RESULTS_PER_WAKE`, and what comes after them.
    fn ready_results(&self) -> (usize, NextResult) {
        let mut ready = 0;
        for part in &self.parts {
            for slot in &part.results {
                if slot.outcome.is_none() || ready == RESULTS_PER_WAKE {
                    return (ready, NextResult::Begun);
                }
                ready += 1;
            }
            if !matches!(part.state, PartState::Ended) {
                return (ready, NextResult::NotBegun);
            }
        }
        (ready, if self.unopened.is_some() { NextResult::NotBegun } else { NextResult::None })
    }

    /// The consumer's waker, if it is waiting and should go on now. While the workers have more to do and the
    /// next result is on its way, it is left to sleep until it can take several.
    fn consumer_to_wake(&mut self, workers_have_more: bool) -> Option<Waker> {
        self.consumer.as_ref()?;
        let may_wait = workers_have_more && self.taken >= PROMPT_RESULTS;
        let should_wake = match self.ready_results() {
            (_, NextResult::None) => true,
            (ready, NextResult::Begun) if may_wait => ready == RESULTS_PER_WAKE,
            (ready, _) => ready > 0,
        };
        self.consumer.take_if(|_| should_wake)
    }

    /// Returns the next result, or `Ready(None)` at the end.
    fn take_result(&mut self) -> Poll<Option<Result<T>>> {
        while let Some(part) = self.parts.front_mut() {
            if let Some(slot) = part.results.pop_front_if(|slot| slot.outcome.is_some()) {
                part.taken += 1;
                self.taken += 1;
                let (result, bytes) = slot.outcome.expect("checked above");
                let waiting = self.waiting(slot.is_early);
                waiting.results -= 1;
                waiting.bytes -= bytes;
                return Poll::Ready(Some(result));
            }
            if !matches!(part.state, PartState::Ended) || !part.results.is_empty() {
                return Poll::Pending;
            }
            self.parts.pop_front();
            self.finished_parts += 1;
        }
        if self.unopened.is_none() { Poll::Ready(None) } else { Poll::Pending }
    }
}

impl<T> Scheduler<T> {
    fn lock(&self) -> MutexGuard<'_, Schedule<T>> {
        self.schedule.lock().expect("no job runs under this lock")
    }

    /// Drops all that is waiting. The jobs that are running find their parts gone, and drop their results.
    fn stop(&self) {
        let mut schedule = self.lock();
        let waiting = (schedule.unopened.take(), std::mem::take(&mut schedule.parts));
        // Freeing a batch can take Python's lock, so it must not happen under ours.
        drop(schedule);
        drop(waiting);
    }
}

impl<T: Send + 'static> Scheduler<T> {
    /// Releases the lock after a change, and then wakes whoever has something to do now. One more worker is
    /// enough, because that worker does the same once it has taken a part.
    fn release(self: &Arc<Self>, mut schedule: MutexGuard<'_, Schedule<T>>) {
        let workers = self.workers.current_num_threads();
        let workers_have_more = schedule.choose(workers).is_some();
        let needs_task = workers_have_more && schedule.tasks < workers;
        schedule.tasks += usize::from(needs_task);
        let consumer = schedule.consumer_to_wake(workers_have_more);
        drop(schedule);
        if needs_task {
            let scheduler = self.clone();
            self.workers.spawn_fifo(move || scheduler.work());
        }
        if let Some(consumer) = consumer {
            consumer.wake();
        }
    }

    /// Makes and runs at most one job. Each job is a task of its own, so that other work on the same pool, such
    /// as gathering a batch, gets its turn.
    fn work(self: Arc<Self>) {
        self.run_next_job();
        let mut schedule = self.lock();
        schedule.tasks -= 1;
        self.release(schedule);
    }

    fn run_next_job(self: &Arc<Self>) -> Option<()> {
        let mut schedule = self.lock();
        let Choice { index, is_early } = schedule.choose(self.workers.current_num_threads())?;
        let mut jobs = schedule.take_jobs(index)?;
        let part_number = schedule.finished_parts + index;
        self.release(schedule);

        let mut advance = || self.metrics.read.time(|| catch_panic(|| jobs.next().transpose()));
        // No other thread could make the job that is next in line any sooner.
        let job =
            if is_early { advance() } else { self.metrics.serial_read.time_on_cpu(advance) }.transpose();

        let mut schedule = self.lock();
        let part = schedule.part(part_number)?;
        part.state = if let Some(Ok(_)) = job { PartState::Idle(jobs) } else { PartState::Ended };
        let job = job?;
        let result_number = part.taken + part.results.len();
        part.results.push_back(ResultSlot { is_early, outcome: None });
        schedule.waiting(is_early).results += 1;
        self.release(schedule);

        let result = job.and_then(|job| self.metrics.parse.time(|| catch_panic(job)));
        let bytes = result.as_ref().map_or(0, self.bytes_of).max(MIN_RESULT_BYTES);

        let mut schedule = self.lock();
        let part = schedule.part(part_number)?;
        part.results[result_number - part.taken].outcome = Some((result, bytes));
        schedule.waiting(is_early).bytes += bytes;
        Some(())
    }
}

impl<T: Send + 'static> Stream for OrderedResults<T> {
    type Item = Result<T>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        let mut schedule = self.0.lock();
        let next = schedule.take_result();
        schedule.consumer = next.is_pending().then(|| context.waker().clone());
        if let Poll::Ready(Some(Err(_))) = next {
            drop(schedule);
            self.0.stop();
        } else {
            self.0.release(schedule);
        }
        next
    }
}

impl<T> Drop for OrderedResults<T> {
    fn drop(&mut self) {
        self.0.stop();
    }
}
