//! Starts threads that nothing waits for.
//!
//! Dropping a thread's `JoinHandle` detaches the thread, and that must not happen while the thread is ending.
//! glibc's `pthread_detach` marks the thread as detached, and then reads a record that is kept with the
//! thread's stack. If the thread ends between those two steps, the stack may be unmapped, and the read kills
//! the process (<https://sourceware.org/bugzilla/show_bug.cgi?id=19951>). An engine's stacks are especially
//! at risk: they are too large for glibc to keep for reuse, so it unmaps them soon after their threads end.
//!
//! So a thread must either be joined, or be kept from ending until it has been detached. [`spawn_detached`]
//! does that for a single thread, and [`super::IoRuntime`] for tokio's, with one gap that it describes.
//! rayon's workers need no help: they are detached as their pool is built, and end only when it is dropped.

use std::sync::mpsc;
use std::thread::Builder;

use crate::error::{Result, no_thread};

/// Runs `work` on a new thread, and does not wait for it.
pub(super) fn spawn_detached(thread: Builder, work: impl FnOnce() + Send + 'static) -> Result<()> {
    // Nothing is sent on this channel. It is disconnected once the thread has been detached.
    let (detaching, detached) = mpsc::channel::<()>();
    let run = move || {
        let _ = detached.recv();
        work();
    };
    drop(thread.spawn(run).map_err(no_thread)?);
    drop(detaching);
    Ok(())
}
