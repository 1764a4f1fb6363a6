//! Memory that crosses between Python and the library with no copy.

use std::ptr::NonNull;
use std::sync::Arc;

use colfeed::arrow::buffer::Buffer;
use colfeed::binding::{Allocator, Numbers, Region};
use pyo3::prelude::*;

use crate::local::Local;

/// A numeric column. Its memory is valid, and is its holder's to change, while this object lives.
#[pyclass(frozen, module = "colfeed._native")]
pub struct Elements {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    dtype: String,
    #[pyo3(get)]
    shape: Vec<i64>,
    _bytes: Local<Buffer>,
}

impl From<Numbers> for Elements {
    fn from(Numbers { bytes, dtype, sizes }: Numbers) -> Self {
        let address = bytes.as_ptr().expose_provenance();
        Self { address, dtype: dtype.to_string(), shape: sizes, _bytes: Local::quick_to_drop(bytes) }
    }
}

/// `allocate(bytes)` must give a new contiguous torch tensor of that many bytes in main memory.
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
