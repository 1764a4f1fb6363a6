//! Work that a worker may do ahead of time, and that its owner does itself if no worker has.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use futures::channel::oneshot;
use rayon::ThreadPool;

use super::{Job, RunContext, untimed};
use crate::error::{Result, catch_panic};

/// How many unclaimed results are enough to keep `workers` threads busy. More would only hold more memory.
pub(crate) fn jobs_in_flight(workers: usize) -> usize {
    2 * workers + 2
}

enum TaskState<T> {
    Waiting(Job<T>),
    Done(Result<T>),
    Taken,
}

impl<T> TaskState<T> {
    /// Takes the result, and first runs the job if nothing has run it. Returns `None` if it was taken before.
    fn take_result(&mut self) -> Option<Result<T>> {
        match std::mem::replace(self, Self::Taken) {
            Self::Waiting(job) => Some(catch_panic(job)),
            Self::Done(result) => Some(result),
            Self::Taken => None,
        }
    }
}

/// A job that runs at most once, on whichever thread gets to it first. That thread holds the mutex while the
/// job runs, so waiting for the mutex is waiting for the job.
///
/// Dropping the task cancels the job, if it has not begun.
pub(crate) struct BackgroundTask<T>(Arc<Mutex<TaskState<T>>>);

impl<T: Send + 'static> BackgroundTask<T> {
    pub fn new(job: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(TaskState::Waiting(Box::new(job)))))
    }

    /// Queues the job on `workers`. The queue holds only a weak reference, so that a dropped task is not run.
    pub fn start_on(&self, workers: &ThreadPool) {
        let task = Arc::downgrade(&self.0);
        workers.spawn_fifo(move || {
            if let Some(task) = task.upgrade() {
                Self(task).run_if_free();
            }
        });
    }

    /// Runs the job on this thread, unless it is done already. Returns false, without waiting, if another
    /// thread is running it.
    pub fn run_if_free(&self) -> bool {
        let Ok(mut state) = self.0.try_lock() else {
            return false;
        };
        if let Some(result) = state.take_result() {
            *state = TaskState::Done(result);
        }
        true
    }

    /// Calls `work` with the job's result, if the job has succeeded by now. It never waits.
    pub fn if_done<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        match &mut *self.0.try_lock().ok()? {
            TaskState::Done(Ok(result)) => Some(work(result)),
            _ => None,
        }
    }

    /// Returns the job's result. It runs the job here if no thread has begun it, and waits if one has.
    pub fn finish(self) -> Result<T> {
        self.0.lock().expect("panics are caught").take_result().expect("only the owner takes the result")
    }
}

/// Runs `work` on this thread, and at the same time on up to `max_helpers` of the run's workers, if they are free.
/// Each call of `work` must take pieces of one job until there are none left.
///
/// Unlike rayon's own waits, this one starts no other job on the waiting thread. Such a job could need the result
/// of the one that it has interrupted.
pub(crate) fn with_helpers(
    run: &RunContext,
    max_helpers: usize,
    work: impl Fn() + Clone + Send + 'static,
) -> Result<()> {
    let count = if run.stays_on_caller { 0 } else { max_helpers.min(run.workers.current_num_threads()) };
    let helpers: Vec<_> = std::iter::repeat_n(work.clone(), count)
        .map(|work| {
            BackgroundTask::new(move || {
                work();
                Ok(())
            })
        })
        .collect();
    helpers.iter().for_each(|helper| helper.start_on(&run.workers));
    work();
    untimed(|| helpers.into_iter().try_for_each(BackgroundTask::finish))
}

/// Starts `job` on `workers`, and gives its result. It is for a thread that must stay free to hand out more
/// work. Dropping the future cancels the job, if it has not begun.
pub(crate) fn on_worker<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    workers: &ThreadPool,
    job: F,
) -> impl Future<Output = Result<T>> + use<T, F> {
    let (sender, receiver) = oneshot::channel();
    workers.spawn_fifo(move || {
        if !sender.is_canceled() {
            // An error here means only that the result is no longer wanted.
            let _ = sender.send(catch_panic(job));
        }
    });
    async { receiver.await.expect("a job that is wanted is run, and its panic is caught") }
}

/// Runs jobs on the workers as one thread supplies them, and gives that thread their results in order.
pub(crate) struct TaskQueue<'w, T> {
    workers: &'w ThreadPool,
    tasks: VecDeque<BackgroundTask<T>>,
}

impl<'w, T: Send + 'static> TaskQueue<'w, T> {
    pub fn new(workers: &'w ThreadPool) -> Self {
        Self { workers, tasks: VecDeque::new() }
    }

    /// Starts `job`. Once there are enough to keep the workers busy, it also returns the oldest one's result,
    /// so that the memory that the jobs hold is bounded.
    pub fn push(&mut self, job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Option<T>> {
        let task = BackgroundTask::new(job);
        task.start_on(self.workers);
        self.tasks.push_back(task);
        if self.tasks.len() > jobs_in_flight(self.workers.current_num_threads()) {
            self.pop()
        } else {
            Ok(None)
        }
    }

    /// The result of the oldest job, or `None` if there is no job.
    pub fn pop(&mut self) -> Result<Option<T>> {
        self.tasks.pop_front().map(BackgroundTask::finish).transpose()
    }
}
