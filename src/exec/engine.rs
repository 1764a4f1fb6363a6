//! A query's threads. They are its own, because a global pool does not survive a fork.

use std::num::NonZero;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::IoRuntime;
use super::cancel::{CancellationToken, receive, run_cancellable, until_cancelled};
use crate::error::{Error, Result, no_thread};

/// Planning and evaluation recurse as deep as the SQL nests. Untouched stack costs nothing.
const STACK_BYTES: usize = 128 << 20;
const MAX_THREADS: usize = 1024;

pub(crate) struct Engine {
    pub workers: Arc<ThreadPool>,
    runtime: IoRuntime,
}

/// Wakes the query thread. A blocking call inside `poll` also parks that thread, and can consume the
/// token of our `unpark`, so each wake-up is recorded in a flag as well.
struct QueryThreadWaker {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for QueryThreadWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

impl Engine {
    pub fn new(threads: Option<usize>) -> Result<Arc<Self>> {
        let threads = threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZero::get));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::setting(format!("threads must be from 1 to {MAX_THREADS}, not {threads}")));
        }
        let workers = ThreadPoolBuilder::new().num_threads(threads).thread_name(|at| format!("colfeed-{at}"));
        Ok(Arc::new(Self {
            workers: Arc::new(workers.build().map_err(no_thread)?),
            runtime: IoRuntime::new(1, STACK_BYTES)?,
        }))
    }

    /// Between polls it parks in the standard library. With Ballista's features tokio parks in
    /// parking_lot, whose table of waiting threads is global, and would be corrupt in a forked child.
    fn run<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce() -> F,
        token: CancellationToken,
    ) -> Result<T> {
        let _inside_runtime = self.runtime.enter();
        run_cancellable(token.clone(), || {
            let mut work = pin!(until_cancelled(token, work()));
            let state =
                Arc::new(QueryThreadWaker { thread: thread::current(), is_woken: AtomicBool::new(false) });
            let waker = Waker::from(state.clone());
            loop {
                let poll_once = async { work.as_mut().poll(&mut Context::from_waker(&waker)) };
                if let Poll::Ready(outcome) = self.runtime.block_on(poll_once) {
                    return outcome;
                }
                while !state.is_woken.swap(false, Ordering::Acquire) {
                    thread::park();
                }
            }
        })
    }

    fn thread() -> thread::Builder {
        thread::Builder::new().name("colfeed-query".to_owned()).stack_size(STACK_BYTES)
    }

    /// Waits for `work`. It runs on another thread, so the caller may be inside a runtime of its own.
    pub fn block_on<T: Send, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce() -> F + Send,
    ) -> Result<T> {
        let token = CancellationToken::new();
        let (sender, receiver) = mpsc::channel();
        thread::scope(|scope| {
            // The scope waits for the thread, so a caller that is interrupted has to stop the work first.
            let _cancel_on_return = token.clone().drop_guard();
            let run = move || drop(sender.send(self.run(work, token)));
            Self::thread().spawn_scoped(scope, run).map_err(no_thread)?;
            receive(&receiver)?.expect("`run` catches panics")
        })
    }

    /// Runs `work` in the background, and gives its result to `then`.
    pub fn spawn<F: Future<Output = Result<()>>>(
        self: &Arc<Self>,
        work: impl FnOnce() -> F + Send + 'static,
        token: CancellationToken,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        let engine = self.clone();
        Self::thread().spawn(move || then(engine.run(work, token))).map(drop).map_err(no_thread)
    }
}
