//! A query's threads. They are its own, because a global pool does not survive a fork.

use std::num::NonZero;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use futures::future::{AbortHandle, AbortRegistration, Abortable};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result, catch_panic, no_thread};
use crate::interrupt::{interrupted, interruptible, receive};
use crate::runtime::OwnRuntime;

/// Planning and evaluation recurse as deep as the SQL nests. Untouched stack costs nothing.
const STACK_BYTES: usize = 128 << 20;
const MOST_THREADS: usize = 1024;

pub(crate) struct Engine {
    pub workers: Arc<ThreadPool>,
    runtime: OwnRuntime,
}

/// It keeps a flag, because a wait inside a poll can use up the thread's own token.
struct Unpark(Thread, AtomicBool);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.1.store(true, Ordering::Release);
        self.0.unpark();
    }
}

impl Engine {
    pub fn new(threads: Option<usize>) -> Result<Arc<Self>> {
        let threads = threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZero::get));
        if !(1..=MOST_THREADS).contains(&threads) {
            return Err(Error::setting(format!("threads must be from 1 to {MOST_THREADS}, not {threads}")));
        }
        let workers = ThreadPoolBuilder::new().num_threads(threads).thread_name(|at| format!("colfeed-{at}"));
        Ok(Arc::new(Self {
            workers: Arc::new(workers.build().map_err(no_thread)?),
            runtime: OwnRuntime::new(1, STACK_BYTES)?,
        }))
    }

    /// Between polls it parks in the standard library. With Ballista's features tokio parks in
    /// parking_lot, whose table of waiting threads is global, and would be corrupt in a forked child.
    fn run<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce() -> F,
        abort: AbortRegistration,
    ) -> Result<T> {
        let (runtime, handle) = (&self.runtime, abort.handle());
        let _inside = runtime.enter();
        let drive = || {
            let mut work = pin!(Abortable::new(work(), abort));
            let woken = Arc::new(Unpark(thread::current(), AtomicBool::new(false)));
            let waker = Waker::from(woken.clone());
            loop {
                match runtime.block_on(async { work.as_mut().poll(&mut Context::from_waker(&waker)) }) {
                    Poll::Ready(outcome) => return outcome.map_err(|_| interrupted())?,
                    Poll::Pending => {
                        while !woken.1.swap(false, Ordering::Acquire) {
                            thread::park();
                        }
                    }
                }
            }
        };
        interruptible(move || handle.is_aborted(), || catch_panic(drive))
    }

    fn thread() -> thread::Builder {
        thread::Builder::new().name("colfeed-query".to_owned()).stack_size(STACK_BYTES)
    }

    /// Waits for `work`. It runs on another thread, so the caller may be inside a runtime of its own.
    pub fn block_on<T: Send, F: Future<Output = Result<T>>>(
        &self,
        work: impl FnOnce() -> F + Send,
    ) -> Result<T> {
        let ((abort, registration), (sender, receiver)) = (AbortHandle::new_pair(), mpsc::channel());
        thread::scope(|scope| {
            let run = move || drop(sender.send(self.run(work, registration)));
            Self::thread().spawn_scoped(scope, run).map_err(no_thread)?;
            receive(&receiver).inspect_err(|_| abort.abort())?.expect("`run` catches panics")
        })
    }

    /// Runs `work` in the background, and gives its result to `then`.
    pub fn spawn<F: Future<Output = Result<()>>>(
        self: &Arc<Self>,
        work: impl FnOnce() -> F + Send + 'static,
        abort: AbortRegistration,
        then: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        let engine = self.clone();
        Self::thread().spawn(move || then(engine.run(work, abort))).map(drop).map_err(no_thread)
    }
}
