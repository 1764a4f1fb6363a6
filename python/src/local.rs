//! Guards values that depend on threads against use in a forked child process.

use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// A value that only the process that made it may use or drop. A forked child has none of the threads that
/// the value depends on, so there any use is an error, and the value is leaked.
pub struct ProcessLocal<T: Send> {
    value: Mutex<Option<T>>,
    /// The id of the process that made the value.
    process: u32,
    /// Whether dropping the value may wait for other threads, so that the GIL must be released first.
    waits_on_drop: bool,
}

impl<T: Send> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), process: std::process::id(), waits_on_drop: true }
    }

    /// Wraps a value whose drop waits for no thread, which saves releasing the GIL.
    pub fn quick_to_drop(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), process: std::process::id(), waits_on_drop: false }
    }

    /// Runs `work` on the value. This may wait for another thread, so the caller must not hold the GIL.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> PyResult<R> {
        if self.process != std::process::id() {
            return Err(PyRuntimeError::new_err(
                "this was started before a fork. Start it again in the child",
            ));
        }
        Ok(work(
            self.value.lock().unwrap_or_else(PoisonError::into_inner).as_mut().expect("taken only on drop"),
        ))
    }
}

impl<T: Send> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        let mut value = self.value.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if self.process == std::process::id() {
            if self.waits_on_drop {
                // The threads that the drop waits for may need the GIL, to allocate or free memory.
                let _ = Python::try_attach(|py| py.detach(|| value = None));
            } else {
                value = None;
            }
        }
        // If the value is still here, it belongs to a parent process or the interpreter is shutting down.
        std::mem::forget(value);
    }
}
