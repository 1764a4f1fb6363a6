//! Lets a thread that waits inside colfeed be told to stop, as Python must on Ctrl-C.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result, catch_panic, no_thread};

/// Too short for a person to notice, and too long to cost anything.
pub(crate) const INTERVAL: Duration = Duration::from_millis(20);

struct Watch {
    must_stop: Rc<dyn Fn() -> bool>,
    asked: Instant,
}

thread_local!(static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) });

/// Runs `work`. Its waits on this thread ask `must_stop` now and then, and fail if it says so.
pub fn interruptible<T>(must_stop: impl Fn() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    let outer = WATCH.replace(Some(Watch { must_stop: Rc::new(must_stop), asked: Instant::now() }));
    let result = work();
    WATCH.set(outer);
    result
}

pub(crate) fn interrupted() -> Error {
    Error::new(ErrorKind::Io, "interrupted")
}

pub(crate) fn check() -> Result<()> {
    let due = WATCH.with_borrow_mut(|watch| {
        let watch = watch.as_mut().filter(|watch| watch.asked.elapsed() >= INTERVAL)?;
        watch.asked = Instant::now();
        Some(watch.must_stop.clone())
    });
    if due.is_some_and(|must_stop| must_stop()) { Err(interrupted()) } else { Ok(()) }
}

/// The next message, or `None` if the sender has gone.
pub(crate) fn receive<T>(receiver: &Receiver<T>) -> Result<Option<T>> {
    loop {
        check()?;
        match receiver.recv_timeout(INTERVAL) {
            Err(RecvTimeoutError::Timeout) => {}
            message => return Ok(message.ok()),
        }
    }
}

/// Makes `work`, which another thread will run, stop once the guard that comes with it is dropped.
pub(crate) fn while_awaited<T>(work: impl FnOnce() -> Result<T>) -> (Arc<()>, impl FnOnce() -> Result<T>) {
    let guard = Arc::new(());
    let caller = Arc::downgrade(&guard);
    (guard, move || interruptible(move || caller.strong_count() == 0, || catch_panic(work)))
}

/// Runs `work` on a thread that an interrupted caller does not wait for.
pub fn abandonable<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let ((sender, receiver), (_guard, work)) = (mpsc::channel(), while_awaited(work));
    std::thread::Builder::new().spawn(move || drop(sender.send(work()))).map_err(no_thread)?;
    receive(&receiver)?.expect("panics are caught")
}
