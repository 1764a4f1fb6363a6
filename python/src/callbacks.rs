//! Lets the library's threads call Python, and stops them from doing so before the interpreter exits.
//!
//! Python does not wait for threads that it did not start. Once it has begun to exit, it ends any such thread
//! that asks for the GIL, and if that thread is inside torch's C++, the process aborts.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use pyo3::prelude::*;

static CALLS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

struct CallUnderWay;

impl Drop for CallUnderWay {
    fn drop(&mut self) {
        CALLS_UNDER_WAY.fetch_sub(1, SeqCst);
    }
}

/// Runs `work` with the GIL, on any thread. Returns `None` if Python is exiting.
pub fn attach<R>(work: impl FnOnce(Python) -> R) -> Option<R> {
    // The call is counted before the flag is read, so `end_callbacks` either sees it or is seen by it.
    CALLS_UNDER_WAY.fetch_add(1, SeqCst);
    let _counted = CallUnderWay;
    if IS_EXITING.load(SeqCst) {
        return None;
    }
    Python::try_attach(|py| {
        // A drop can call this while an exception is on its way up, and any call into Python would destroy that.
        let pending = PyErr::take(py);
        let result = work(py);
        if let Some(exception) = pending {
            exception.restore(py);
        }
        result
    })
}

/// Refuses new calls, and waits for those that are under way. The package registers it with `atexit`.
#[pyfunction]
pub fn end_callbacks(py: Python) {
    IS_EXITING.store(true, SeqCst);
    py.detach(|| {
        while CALLS_UNDER_WAY.load(SeqCst) > 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

/// For a forked child, which has none of the threads whose calls were counted.
#[pyfunction]
pub fn forget_callbacks() {
    CALLS_UNDER_WAY.store(0, SeqCst);
}

/// An object that holds much memory. A plain `Py` that is dropped without the GIL would keep that memory until
/// the program next calls colfeed, which may be never.
pub struct PromptlyFreed(Option<Py<PyAny>>);

impl PromptlyFreed {
    pub fn bind<'py>(&self, py: Python<'py>) -> &Bound<'py, PyAny> {
        self.0.as_ref().expect("taken only on drop").bind(py)
    }
}

impl From<Bound<'_, PyAny>> for PromptlyFreed {
    fn from(object: Bound<PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Drop for PromptlyFreed {
    fn drop(&mut self) {
        attach(|_| self.0 = None);
    }
}
