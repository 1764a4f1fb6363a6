//! Python's torch as the loader's [`Backend`]. Each step is a method of `Torch` in `_torch_backend.py`.

use std::ptr::NonNull;

use colfeed::Result;
use colfeed::arrow::array::RecordBatch;
use colfeed::binding::{self, Backend, ColumnData, HostTensor, Region};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arrays::Elements;
use crate::callbacks::{self, PromptlyFreed};
use crate::waiting::raise_after_call;

/// A tensor on its way to the package.
pub enum Tensor {
    /// The package makes a CPU tensor or a numpy array of it.
    Host(HostTensor),
    Torch(PromptlyFreed),
}

impl Tensor {
    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Host(host) => Elements::from(host.clone()).into_bound_py_any(py),
            Self::Torch(tensor) => Ok(tensor.bind(py).clone()),
        }
    }
}

pub struct Batch {
    /// The names, and the columns that are not tensors.
    pub arrow: RecordBatch,
    pub columns: Vec<ColumnData<Tensor>>,
}

impl Batch {
    /// A transform's result, in main memory of its own.
    pub fn owned(arrow: RecordBatch) -> Result<Self> {
        Ok(Self { columns: binding::owned_columns(&arrow, Tensor::Host)?, arrow })
    }
}

/// It has no object if every column stays in main memory, for which Python is never called.
pub struct Torch(pub Option<Py<PyAny>>);

impl Torch {
    /// Runs `work` on the package's object. An exception, such as torch's for a full GPU, fails the step.
    fn with<T>(&self, work: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> Result<T> {
        let object = self.0.as_ref().expect("a loader that uses a device has the object");
        let outcome = callbacks::attach(|py| {
            work(object.bind(py)).map_err(|cause| {
                let message = cause.to_string();
                raise_after_call(cause);
                message
            })
        });
        outcome.unwrap_or_else(|| Err("Python is exiting".to_owned())).map_err(binding::device_error)
    }
}

fn elements(hosts: Vec<HostTensor>) -> Vec<Elements> {
    hosts.into_iter().map(Elements::from).collect()
}

fn tensor(object: Bound<PyAny>) -> Tensor {
    Tensor::Torch(object.into())
}

impl Backend for Torch {
    type Tensor = Tensor;
    type Stream = Py<PyAny>;
    type Event = Py<PyAny>;
    type Batch = Batch;

    fn pin(&self, gpu: usize, bytes: usize) -> Result<Region> {
        let (address, owner) = self.with(|torch| {
            let tensor = torch.call_method1("pin", (gpu, bytes))?;
            Ok((tensor.call_method0("data_ptr")?.extract()?, PromptlyFreed::from(tensor)))
        })?;
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(address)).expect("never 0 bytes");
        // SAFETY: torch aligns a new tensor to 64, and nothing but the region refers to this one.
        Ok(unsafe { Region::new(start, bytes, owner) })
    }

    fn wrap(&self, host: HostTensor) -> Result<Tensor> {
        Ok(Tensor::Host(host))
    }

    fn map(&self, gpu: usize, host: HostTensor) -> Result<Tensor> {
        self.with(|torch| torch.call_method1("map", (gpu, Elements::from(host))).map(tensor))
    }

    fn start_copies(&self, gpu: usize, hosts: Vec<HostTensor>) -> Result<(Vec<Tensor>, Py<PyAny>)> {
        self.with(|torch| {
            let (tensors, done): (Vec<Bound<PyAny>>, _) =
                torch.call_method1("start_copies", (gpu, elements(hosts)))?.extract()?;
            Ok((tensors.into_iter().map(tensor).collect(), done))
        })
    }

    fn receive(&self, gpu: usize, tensors: &[Tensor], copied: &Py<PyAny>) -> Result<()> {
        self.with(|torch| {
            let tensors: Vec<_> =
                tensors.iter().map(|own| own.to_python(torch.py())).collect::<PyResult<_>>()?;
            torch.call_method1("receive", (gpu, tensors, copied)).map(drop)
        })
    }

    fn current_stream(&self, gpu: usize) -> Result<Py<PyAny>> {
        self.with(|torch| torch.call_method1("current_stream", (gpu,)).map(Bound::unbind))
    }

    fn record(&self, stream: &Py<PyAny>) -> Result<Py<PyAny>> {
        self.with(|torch| torch.call_method1("record", (stream,)).map(Bound::unbind))
    }

    fn has_reached(&self, event: &Py<PyAny>, wait: bool) -> Result<bool> {
        self.with(|torch| torch.call_method1("has_reached", (event, wait))?.extract())
    }

    fn concatenate(&self, gpu: Option<usize>, parts: Vec<HostTensor>) -> Result<Tensor> {
        self.with(|torch| torch.call_method1("concatenate", (gpu, elements(parts))).map(tensor))
    }

    fn select(&self, source: &Tensor, rows: Tensor) -> Result<Tensor> {
        self.with(|torch| {
            let py = torch.py();
            torch.call_method1("select", (source.to_python(py)?, rows.to_python(py)?)).map(tensor)
        })
    }

    fn batch(&self, arrow: RecordBatch, columns: Vec<ColumnData<Tensor>>) -> Batch {
        Batch { arrow, columns }
    }
}
