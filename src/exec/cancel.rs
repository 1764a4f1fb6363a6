//! How work is stopped.
//!
//! Whoever hands work to another thread makes a [`CancellationToken`] for it, and cancels that token
//! when the result is no longer wanted, usually by dropping a guard. The work notices in one of two ways:
//!
//! - A future runs under [`until_cancelled`], and is dropped at its next `await`.
//! - Blocking code runs under [`run_cancellable`], and fails at its next [`check`] or [`receive`]. These
//!   find the token in a thread-local, so it need not be passed down through every call.
//!
//! Ctrl-C in Python starts the same chain. The caller's thread runs under [`interruptible`], its wait fails,
//! and it cancels the token of the work that it was waiting for.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

pub(crate) use tokio_util::sync::{CancellationToken, DropGuard};

use super::detached::spawn_detached;
use crate::error::{Error, ErrorKind, Result, catch_panic};

/// How often blocking code asks whether it must stop: too short a time for a person to notice, and long
/// enough for the asking to cost nothing.
pub(crate) const INTERVAL: Duration = Duration::from_millis(20);

/// How the blocking code on one thread finds out that it must stop.
struct StopCheck {
    must_stop: Rc<dyn Fn() -> bool>,
    last_asked: Instant,
}

thread_local!(static STOP_CHECK: RefCell<Option<StopCheck>> = const { RefCell::new(None) });

/// Runs `work` on this thread. Its waits call `must_stop` now and then, and fail if that returns true.
///
/// If calls are nested, only the innermost `must_stop` is asked.
pub fn interruptible<T>(must_stop: impl Fn() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    let outer =
        STOP_CHECK.replace(Some(StopCheck { must_stop: Rc::new(must_stop), last_asked: Instant::now() }));
    let result = work();
    STOP_CHECK.set(outer);
    result
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Io, "interrupted")
}

/// Fails if the work on this thread must stop. It asks at most once in each [`INTERVAL`], so it is cheap to
/// call often. Outside [`interruptible`] it never fails.
pub(crate) fn check() -> Result<()> {
    // `must_stop` is cloned, so that the thread-local is not borrowed while it runs.
    let due = STOP_CHECK.with_borrow_mut(|stop_check| match stop_check {
        Some(stop_check) if stop_check.last_asked.elapsed() >= INTERVAL => {
            stop_check.last_asked = Instant::now();
            Some(stop_check.must_stop.clone())
        }
        _ => None,
    });
    if due.is_some_and(|must_stop| must_stop()) { Err(interrupted()) } else { Ok(()) }
}

/// Waits for the next message, and returns `None` if the sender has gone. The wait can be interrupted.
pub(crate) fn receive<T>(receiver: &Receiver<T>) -> Result<Option<T>> {
    loop {
        check()?;
        match receiver.recv_timeout(INTERVAL) {
            Err(RecvTimeoutError::Timeout) => {}
            message => return Ok(message.ok()),
        }
    }
}

/// Runs blocking `work` on this thread. Its waits fail once `token` is cancelled, and a panic is an error.
pub(crate) fn run_cancellable<T>(token: CancellationToken, work: impl FnOnce() -> Result<T>) -> Result<T> {
    interruptible(move || token.is_cancelled(), || catch_panic(work))
}

/// The result of `work`, or an error if `token` is cancelled first.
pub(crate) async fn until_cancelled<T>(
    token: CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        // The token is looked at first, so that work that is always ready stops too.
        biased;
        () = token.cancelled() => Err(interrupted()),
        outcome = work => outcome,
    }
}

/// Runs `work` on a thread that an interrupted caller does not wait for.
///
/// # Errors
///
/// Returns the error of `work`, or an error that says that the caller was interrupted.
pub fn abandonable<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let token = CancellationToken::new();
    let _cancel_on_return = token.clone().drop_guard();
    let (sender, receiver) = mpsc::channel();
    let run = move || drop(sender.send(run_cancellable(token, work)));
    spawn_detached(std::thread::Builder::new(), run)?;
    receive(&receiver)?.expect("panics are caught")
}
