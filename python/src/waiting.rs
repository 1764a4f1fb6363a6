//! Makes calls into the Rust library behave as Python expects: they release the GIL, stop on Ctrl-C, and turn
//! the library's errors and warnings into Python's.

use std::cell::Cell;
use std::sync::{Arc, Mutex, mpsc};

use colfeed::{ErrorKind, Session, binding};
use pyo3::prelude::*;

use crate::local::ProcessLocal;

// The exception that a signal handler raised during this thread's current call, kept until it returns.
thread_local!(static RAISED_BY_SIGNAL: Cell<Option<PyErr>> = const { Cell::new(None) });

/// The Python exception for `error`, with the file, line and column of the bad input if it has them.
pub fn exception(py: Python, error: &colfeed::Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Sql => "SqlError",
        ErrorKind::Data => "DataError",
        ErrorKind::Io => "IoError",
        ErrorKind::Setting => "SettingError",
        ErrorKind::Device => "DeviceError",
        _ => "Error",
    };
    let location = error.location().map(|location| (&location.file, location.line, &location.column));
    let build = || -> PyResult<PyErr> {
        let exception = errors_module(py)?.call_method1(class, (binding::python_message(error),))?;
        if let Some((file, line, column)) = location {
            exception.setattr("file", file)?;
            exception.setattr("line", line)?;
            exception.setattr("column", column)?;
        }
        Ok(PyErr::from_value(exception))
    };
    build().unwrap_or_else(|error| error)
}

/// An exception of the class of this name in `colfeed._errors`.
pub fn raise(py: Python, class: &str, message: String) -> PyErr {
    errors_module(py)
        .and_then(|errors_module| errors_module.call_method1(class, (message,)))
        .map_or_else(|error| error, PyErr::from_value)
}

fn errors_module(py: Python) -> PyResult<Bound<PyModule>> {
    py.import("colfeed._errors")
}

/// Runs Python's pending signal handlers. If one raises, as that for Ctrl-C does, this keeps the exception
/// for [`wait`] and returns true.
fn signal_was_raised() -> bool {
    let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) else {
        return false;
    };
    RAISED_BY_SIGNAL.set(Some(raised));
    true
}

/// Makes the calls into the library for one query and its loaders. The query's warnings arise on any
/// thread, so they are queued, and passed to Python on the thread that makes a call.
#[derive(Clone)]
pub struct Caller(Arc<WarningQueue>);

/// The warnings that Python has not been given yet.
struct WarningQueue {
    receiver: Mutex<mpsc::Receiver<String>>,
    /// The Python function that takes each message.
    warn: Py<PyAny>,
}

impl Caller {
    /// Returns the caller, and `session` with its warnings routed through that caller to `warn`.
    pub fn new(session: Session, warn: Py<PyAny>) -> (Self, Session) {
        let (sender, receiver) = mpsc::channel();
        let session = session.on_warning(move |warning| drop(sender.send(warning.to_owned())));
        (Self(Arc::new(WarningQueue { receiver: Mutex::new(receiver), warn })), session)
    }

    /// Runs `work` as [`wait`] does, and then passes on the queued warnings.
    pub fn call<T: Send, R: Send>(
        &self,
        py: Python,
        value: &ProcessLocal<T>,
        work: impl FnOnce(&mut T) -> colfeed::Result<R> + Send,
    ) -> PyResult<R> {
        let outcome = wait(py, value, work);
        // Python can be set to raise warnings as exceptions. Such an exception must not hide a real error.
        let warned = self.warn(py);
        outcome.and_then(|result| warned.map(|()| result))
    }

    /// Passes the queued warnings to Python.
    pub fn warn(&self, py: Python) -> PyResult<()> {
        let WarningQueue { receiver, warn } = &*self.0;
        let next = || receiver.lock().expect("nothing panics with it").try_recv().ok();
        while let Some(warning) = next() {
            warn.call1(py, (warning,))?;
        }
        Ok(())
    }
}

/// Runs `work` on `value` with the GIL released. If a signal handler raises while `work` is waiting, the work
/// is interrupted and that exception is returned.
pub fn wait<T: Send, R: Send>(
    py: Python,
    value: &ProcessLocal<T>,
    work: impl FnOnce(&mut T) -> colfeed::Result<R> + Send,
) -> PyResult<R> {
    let outcome = py.detach(|| binding::interruptible(signal_was_raised, || value.with(work)))?;
    match RAISED_BY_SIGNAL.take() {
        Some(raised) => Err(raised),
        None => outcome.map_err(|error| exception(py, &error)),
    }
}
