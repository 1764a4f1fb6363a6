//! Values that have threads behind them.

use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Usable only in the process that made it, because a forked child has none of its threads.
pub struct ProcessLocal<T: Send> {
    value: Mutex<Option<T>>,
    process: u32,
    waits_on_drop: bool,
}

impl<T: Send> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), process: std::process::id(), waits_on_drop: true }
    }

    pub fn quick_to_drop(value: T) -> Self {
        Self { value: Mutex::new(Some(value)), process: std::process::id(), waits_on_drop: false }
    }

    /// It may wait for another thread, so the caller must not hold the GIL.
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
        match (self.process == std::process::id(), self.waits_on_drop) {
            // The threads that it waits for may need the GIL, to get or free memory.
            (true, true) => _ = Python::try_attach(|py| py.detach(|| value = None)),
            (true, false) => value = None,
            (false, _) => {}
        }
        // What is left belongs to a parent process, or the interpreter is shutting down.
        std::mem::forget(value);
    }
}
