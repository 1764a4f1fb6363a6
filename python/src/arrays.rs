//! Memory that crosses between Python and the library with no copy.

use std::ffi::c_int;

use colfeed::arrow::buffer::Buffer;
use colfeed::binding::HostTensor;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::local::ProcessLocal;

/// A numeric column, exposed through Python's buffer protocol as writable memory. Any tensor or array that is
/// made over it keeps it alive.
#[pyclass(frozen, module = "colfeed._native")]
pub struct Elements {
    #[pyo3(get)]
    address: usize,
    /// The size in bytes.
    length: isize,
    #[pyo3(get)]
    dtype: String,
    #[pyo3(get)]
    shape: Vec<i64>,
    /// Keeps the memory at `address` alive.
    _bytes: ProcessLocal<Buffer>,
}

impl From<HostTensor> for Elements {
    fn from(HostTensor { bytes, dtype, sizes }: HostTensor) -> Self {
        let address = bytes.as_ptr().expose_provenance();
        let length = bytes.len() as isize;
        Self {
            address,
            length,
            dtype: dtype.to_string(),
            shape: sizes,
            _bytes: ProcessLocal::quick_to_drop(bytes),
        }
    }
}

#[pymethods]
impl Elements {
    unsafe fn __getbuffer__(this: Bound<Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { address, length, .. } = *this.get();
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python gives a valid view, and the view keeps `this` and so the bytes. They may be
        // written, because the loader hands each row to one batch and never reads it again.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
