//! Calls into the library: with the GIL free, Ctrl-C heard, and errors and warnings made Python's.

use std::cell::Cell;
use std::sync::{Arc, Mutex, mpsc};

use colfeed::{ErrorKind, Session, binding};
use pyo3::prelude::*;

use crate::local::ProcessLocal;

thread_local!(static RAISED_BY_SIGNAL: Cell<Option<PyErr>> = const { Cell::new(None) });

pub fn exception(py: Python, error: &colfeed::Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Sql => "SqlError",
        ErrorKind::Data => "DataError",
        ErrorKind::Io => "IoError",
        ErrorKind::Setting => "SettingError",
        ErrorKind::Device => "DeviceError",
        _ => "Error",
    };
    let place = error.location().map(|place| (&place.file, place.line, &place.column));
    let build = || -> PyResult<PyErr> {
        let exception = errors(py)?.call_method1(class, (binding::python_message(error),))?;
        if let Some((file, line, column)) = place {
            exception.setattr("file", file)?;
            exception.setattr("line", line)?;
            exception.setattr("column", column)?;
        }
        Ok(PyErr::from_value(exception))
    };
    build().unwrap_or_else(|error| error)
}

pub fn raise(py: Python, class: &str, message: String) -> PyErr {
    errors(py)
        .and_then(|errors| errors.call_method1(class, (message,)))
        .map_or_else(|error| error, PyErr::from_value)
}

fn errors(py: Python) -> PyResult<Bound<PyModule>> {
    py.import("colfeed._errors")
}

fn signal_was_raised() -> bool {
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    raised.map(|error| RAISED_BY_SIGNAL.set(Some(error))).is_some()
}

/// The calls of one query. Its warnings come from any thread, and are passed on from the caller's.
#[derive(Clone)]
pub struct Caller(Arc<(Mutex<mpsc::Receiver<String>>, Py<PyAny>)>);

impl Caller {
    pub fn new(session: Session, warn: Py<PyAny>) -> (Self, Session) {
        let (sender, receiver) = mpsc::channel();
        let session = session.on_warning(move |warning| drop(sender.send(warning.to_owned())));
        (Self(Arc::new((Mutex::new(receiver), warn))), session)
    }

    pub fn call<T: Send, R: Send>(
        &self,
        py: Python,
        value: &ProcessLocal<T>,
        work: impl FnOnce(&mut T) -> colfeed::Result<R> + Send,
    ) -> PyResult<R> {
        let outcome = wait(py, value, work);
        // A warning can be set to raise, and must not hide a real error.
        let warned = self.warn(py);
        outcome.and_then(|result| warned.map(|()| result))
    }

    pub fn warn(&self, py: Python) -> PyResult<()> {
        let (receiver, warn) = &*self.0;
        let next = || receiver.lock().expect("nothing panics with it").try_recv().ok();
        std::iter::from_fn(next).try_for_each(|warning| warn.call1(py, (warning,)).map(drop))
    }
}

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
