//! A tokio runtime that can be dropped anywhere.

use std::ops::Deref;

use tokio::runtime::{Builder, Runtime};

use crate::error::{Result, no_thread};

/// A multi-threaded tokio runtime that does not wait for its threads when it is dropped.
pub(crate) struct IoRuntime(Option<Runtime>);

impl IoRuntime {
    pub fn new(threads: usize, stack_bytes: usize) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("colfeed-io").thread_stack_size(stack_bytes).enable_all();
        Ok(Self(Some(builder.build().map_err(no_thread)?)))
    }
}

impl Deref for IoRuntime {
    type Target = Runtime;

    fn deref(&self) -> &Runtime {
        self.0.as_ref().expect("taken only on drop")
    }
}

impl Drop for IoRuntime {
    fn drop(&mut self) {
        // Dropping a `Runtime` waits for its threads, and tokio panics if that happens inside another
        // runtime, such as the caller's.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
