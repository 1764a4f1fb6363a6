//! A tokio runtime that can be dropped anywhere.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use tokio::runtime::{Builder, Runtime};

use crate::error::{Result, no_thread};

/// A multi-threaded tokio runtime that does not wait for its threads when it is dropped.
pub(crate) struct IoRuntime {
    runtime: Option<Runtime>,
    /// Held while tokio tells its threads to end and detaches them. Each thread takes this lock before it
    /// ends, so that the two do not overlap. [`super::detached`] says why they must not.
    ///
    /// This leaves one gap: a thread that tokio ends for being idle, at the very moment of the drop. Closing
    /// it would mean keeping every idle thread for as long as the runtime lives.
    detaching: Arc<Mutex<()>>,
}

impl IoRuntime {
    pub fn new(threads: usize, stack_bytes: usize) -> Result<Self> {
        let detaching = Arc::new(Mutex::new(()));
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("colfeed-io").thread_stack_size(stack_bytes).enable_all();
        builder.on_thread_stop({
            let detaching = detaching.clone();
            // Taking the lock makes the thread wait until a drop that is under way has detached it.
            move || drop(detaching.lock())
        });
        Ok(Self { runtime: Some(builder.build().map_err(no_thread)?), detaching })
    }
}

impl Deref for IoRuntime {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        self.runtime.as_ref().expect("taken only on drop")
    }
}

impl Drop for IoRuntime {
    fn drop(&mut self) {
        // Dropping a `Runtime` waits for its threads, and tokio panics if that happens inside another
        // runtime, such as the caller's.
        if let Some(runtime) = self.runtime.take() {
            let _detaching = self.detaching.lock();
            runtime.shutdown_background();
        }
    }
}
