//! The threads that plan and run a query. Each query has its own, because a global pool does not survive a
//! fork.

use std::num::NonZero;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::IoRuntime;
use super::cancel::{CancellationToken, receive, run_cancellable, until_cancelled};
use super::detached::spawn_detached;
use crate::error::{Error, Result, no_thread};

/// The stack is large because planning and evaluation recurse as deep as the SQL nests. The part of it that
/// is never touched costs no memory.
const STACK_BYTES: usize = 128 << 20;
/// Workers evaluate expressions but plan nothing.
const WORKER_STACK_BYTES: usize = STACK_BYTES / 4;
const MAX_THREADS: usize = 1024;

/// A pool of workers for CPU-bound jobs, and a tokio runtime for DataFusion. Each future that the engine is
/// given is polled on a new thread, its *query thread*. A query shares its engine with those planned on its
/// result.
pub(crate) struct Engine {
    pub workers: Arc<ThreadPool>,
    /// Whether `workers` are fewer than the cores because other ranks need the rest.
    shares_cores: bool,
    runtime: IoRuntime,
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS)
}

/// How many processes of a distributed job run on this machine, as torchrun, accelerate or mpirun says.
fn ranks_on_this_machine() -> usize {
    let ranks = |name| std::env::var(name).ok()?.parse().ok().map(NonZero::<usize>::get);
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"].into_iter().find_map(ranks).unwrap_or(1)
}

fn start_workers(threads: usize) -> Result<Arc<ThreadPool>> {
    if !(1..=MAX_THREADS).contains(&threads) {
        return Err(Error::setting(format!("threads must be from 1 to {MAX_THREADS}, not {threads}")));
    }
    let workers = ThreadPoolBuilder::new()
        .num_threads(threads)
        .stack_size(WORKER_STACK_BYTES)
        .thread_name(|index| format!("colfeed-{index}"));
    Ok(Arc::new(workers.build().map_err(no_thread)?))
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
    /// `threads` is the number of workers. The default is this process's share of the cores.
    pub fn new(threads: Option<usize>) -> Result<Arc<Self>> {
        let own_threads = threads.unwrap_or_else(|| cores().div_ceil(ranks_on_this_machine()));
        Ok(Arc::new(Self {
            workers: start_workers(own_threads)?,
            shares_cores: threads.is_none() && own_threads < cores(),
            runtime: IoRuntime::new(1, STACK_BYTES)?,
        }))
    }

    /// The workers for a job that the other ranks on this machine are waiting for, which leaves their cores
    /// free.
    pub fn workers_while_others_wait(&self) -> Result<Arc<ThreadPool>> {
        if self.shares_cores { start_workers(cores()) } else { Ok(self.workers.clone()) }
    }

    /// Polls `work` on this thread until it ends or `token` is cancelled.
    ///
    /// The runtime's `block_on` is used for only one poll at a time, and between polls the thread parks
    /// through the standard library. With Ballista's features, tokio would park through parking_lot, whose
    /// table of waiting threads is global and would be corrupt in a forked child.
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

    fn query_thread() -> thread::Builder {
        thread::Builder::new().name("colfeed-query".to_owned()).stack_size(STACK_BYTES)
    }

    /// Runs `work` on a new query thread, and waits for its result. Because that is another thread, the
    /// caller may be inside an async runtime of its own.
    pub fn block_on<T: Send, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce() -> F + Send,
    ) -> Result<T> {
        let token = CancellationToken::new();
        let (sender, receiver) = mpsc::channel();
        thread::scope(|scope| {
            let cancel_on_drop = token.clone().drop_guard();
            let run = move || drop(sender.send(self.run(work, token)));
            let thread = Self::query_thread().spawn_scoped(scope, run).map_err(no_thread)?;
            let outcome = receive(&receiver);
            // A caller that was interrupted has to stop the work before it waits for the thread.
            drop(cancel_on_drop);
            // The scope would wait too, but it would detach the thread first. `super::detached` says why that
            // is not safe.
            thread.join().expect("`run` catches panics");
            outcome?.expect("the thread sends its result before it ends")
        })
    }

    /// Runs `work` on a new query thread, which then calls `on_end` with the result. This does not wait.
    pub fn spawn<F: Future<Output = Result<()>>>(
        self: &Arc<Self>,
        work: impl FnOnce() -> F + Send + 'static,
        token: CancellationToken,
        on_end: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        let engine = self.clone();
        spawn_detached(Self::query_thread(), move || on_end(engine.run(work, token)))
    }
}
