//! Work that a pool may do ahead of time, and that its owner does itself if the pool has not.

use std::sync::{Arc, Mutex};

use rayon::ThreadPool;

use super::Job;
use crate::error::{Result, catch_panic};

enum TaskState<T> {
    Waiting(Job<T>),
    Done(Result<T>),
    Taken,
}

impl<T> TaskState<T> {
    fn take(&mut self) -> Option<Result<T>> {
        match std::mem::replace(self, Self::Taken) {
            Self::Waiting(job) => Some(catch_panic(job)),
            Self::Done(result) => Some(result),
            Self::Taken => None,
        }
    }
}

/// Dropping it cancels the work, if that has not begun.
pub(crate) struct BackgroundTask<T>(Arc<Mutex<TaskState<T>>>);

impl<T: Send + 'static> BackgroundTask<T> {
    pub fn new(job: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(TaskState::Waiting(Box::new(job)))))
    }

    pub fn start_on(&self, workers: &ThreadPool) {
        let task = Arc::downgrade(&self.0);
        workers.spawn_fifo(move || {
            if let Some(task) = task.upgrade() {
                Self(task).run_if_free();
            }
        });
    }

    /// Returns false if another thread is at it.
    pub fn run_if_free(&self) -> bool {
        let Ok(mut state) = self.0.try_lock() else {
            return false;
        };
        if let Some(result) = state.take() {
            *state = TaskState::Done(result);
        }
        true
    }

    pub fn finish(self) -> Result<T> {
        self.0.lock().expect("panics are caught").take().expect("only the owner takes the result")
    }
}
