//! Memory that crosses between Python and the library with no copy.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Arc;

use colfeed::arrow::buffer::Buffer;
use colfeed::binding::{Allocator, HostTensor, Region};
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

/// An allocator that gets its memory from Python, which is how batches come to be in torch's pinned memory.
/// `allocate(bytes)` must return a new contiguous torch tensor of that many bytes in main memory. It is
/// called on the library's threads, which take the GIL to do so.
pub fn allocator(allocate: Py<PyAny>) -> Allocator {
    Arc::new(move |bytes| {
        let region = |py: Python| -> PyResult<Region> {
            let tensor = allocate.call1(py, (bytes,))?;
            let address: usize = tensor.call_method0(py, "data_ptr")?.extract(py)?;
            let start = NonNull::new(std::ptr::with_exposed_provenance_mut(address)).expect("never 0 bytes");
            // SAFETY: torch aligns a new tensor to 64, and nothing but the region refers to this one.
            Ok(unsafe { Region::new(start, bytes, tensor) })
        };
        Python::try_attach(|py| region(py).map_err(|cause| format!("cannot get pinned memory: {cause}")))
            .unwrap_or_else(|| Err("Python is shutting down".to_owned()))
    })
}
