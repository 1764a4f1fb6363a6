//! Makes calls into the Rust library behave as Python expects: they release the GIL, stop on Ctrl-C, and turn
//! the library's errors and warnings into Python's.

use std::cell::Cell;
use std::sync::{Arc, Mutex, mpsc};

use colfeed::{ErrorKind, Progress, Session, binding};
use pyo3::prelude::*;

use crate::local::ProcessLocal;

thread_local! {
    /// Whether this thread is in a call from Python into the library.
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
    /// The exception that a signal handler or a callback has raised during that call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Makes this thread's call into the library end with `exception`, in place of the library's own error. On a
/// thread of the library it does nothing.
pub fn raise_after_call(exception: PyErr) {
    if IS_IN_CALL.get() {
        RAISED.set(Some(exception));
    }
}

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

/// Makes the calls into the library for one query, and its loaders and transforms. The query's warnings and its
/// progress arise on any thread, so they are queued, and passed to Python on the thread that makes a call.
#[derive(Clone)]
pub struct Caller(Arc<Messages>);

/// What Python has not been told yet. The locks are taken only with the GIL, so none is held during a fork.
struct Messages {
    warnings: Mutex<mpsc::Receiver<String>>,
    /// The Python function that takes each warning.
    warn: Py<PyAny>,
    /// In a notebook, the reports of progress, and the Python function that shows one.
    progress: Option<(Mutex<mpsc::Receiver<Progress>>, Py<PyAny>)>,
}

impl Caller {
    /// Returns the caller, and `session` with its messages routed through that caller.
    pub fn new(session: Session, warn: Py<PyAny>, show_progress: Option<Py<PyAny>>) -> (Self, Session) {
        let (sender, warnings) = mpsc::channel();
        let mut session = session.on_warning(move |warning| drop(sender.send(warning.to_owned())));
        let (sender, reports) = mpsc::channel();
        if show_progress.is_some() {
            session = session.on_progress(move |progress| {
                let _ = sender.send(progress);
            });
        }
        let progress = show_progress.map(|show| (Mutex::new(reports), show));
        (Self(Arc::new(Messages { warnings: Mutex::new(warnings), warn, progress })), session)
    }

    /// Runs `work` as [`Self::wait`] does, and then passes on the queued warnings.
    pub fn call<T: Send, R: Send>(
        &self,
        py: Python,
        value: &ProcessLocal<T>,
        work: impl FnOnce(&mut T) -> colfeed::Result<R> + Send,
    ) -> PyResult<R> {
        let outcome = self.wait(py, value, work);
        // Python can be set to raise warnings as exceptions. Such an exception must not hide a real error.
        let warned = self.warn(py);
        outcome.and_then(|result| warned.map(|()| result))
    }

    /// Like [`Self::call`], for work that any number of threads and processes may do at a time.
    pub fn call_shared<R: Send>(
        &self,
        py: Python,
        work: impl FnOnce() -> colfeed::Result<R> + Send,
    ) -> PyResult<R> {
        self.call(py, &ProcessLocal::quick_to_drop(()), |()| work())
    }

    /// Passes the queued warnings to Python.
    pub fn warn(&self, py: Python) -> PyResult<()> {
        let Messages { warnings, warn, .. } = &*self.0;
        let next = || warnings.lock().expect("nothing panics with it").try_recv().ok();
        while let Some(warning) = next() {
            warn.call1(py, (warning,))?;
        }
        Ok(())
    }

    fn show_progress(&self, py: Python) -> PyResult<()> {
        let Some((reports, show)) = &self.0.progress else {
            return Ok(());
        };
        let latest = reports.lock().expect("nothing panics with it").try_iter().last();
        latest.map_or(Ok(()), |own| {
            show.call1(py, (own.activity, own.rows, own.total, own.has_ended)).map(drop)
        })
    }

    /// Runs Python's pending signal handlers, and shows the progress. If that raises, as Ctrl-C does, this keeps the
    /// exception for [`Self::wait`] and returns true.
    fn must_stop(&self) -> bool {
        let Some(Err(raised)) =
            Python::try_attach(|py| py.check_signals().and_then(|()| self.show_progress(py)))
        else {
            return false;
        };
        raise_after_call(raised);
        true
    }

    /// Runs `work` on `value` with the GIL released. If a signal handler raises while `work` is waiting, the work
    /// is interrupted and that exception is returned.
    pub fn wait<T: Send, R: Send>(
        &self,
        py: Python,
        value: &ProcessLocal<T>,
        work: impl FnOnce(&mut T) -> colfeed::Result<R> + Send,
    ) -> PyResult<R> {
        let caller = self.clone();
        let was_in_call = IS_IN_CALL.replace(true);
        let outcome = py.detach(|| binding::interruptible(move || caller.must_stop(), || value.with(work)));
        IS_IN_CALL.set(was_in_call);
        let (raised, outcome) = (RAISED.take(), outcome?);
        self.show_progress(py)?;
        match raised {
            Some(raised) => Err(raised),
            None => outcome.map_err(|error| exception(py, &error)),
        }
    }
}
