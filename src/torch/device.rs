//! Finds the device that the user asked for, and makes sure that it works.

use tch::{Cuda, Kind, Tensor};

use super::shim;
use crate::error::{Error, ErrorKind, Result};
use crate::loader::Device;

/// The `tch` device that a [`Device`] stands for.
pub(super) struct ChosenDevice {
    pub device: tch::Device,
    /// For [`Device::Auto`], a message that says what was chosen, and why if it is the CPU.
    pub warning: Option<String>,
}

impl Device {
    /// The `tch` device that this stands for, such as a `VarStore` needs. A GPU is tried out first.
    ///
    /// # Errors
    ///
    /// [`Device`](crate::ErrorKind::Device) if a GPU is named and cannot be used. `Auto` then gives the CPU.
    pub fn resolve(self) -> Result<tch::Device> {
        self.choose().map(|chosen| chosen.device)
    }

    /// The same as [`Self::resolve`], with the warning that `Auto` gives.
    pub(super) fn choose(self) -> Result<ChosenDevice> {
        Ok(match self {
            Self::Cpu => ChosenDevice { device: tch::Device::Cpu, warning: None },
            Self::Cuda(index) => {
                let unusable = |cause| {
                    Error::new(
                        ErrorKind::Device,
                        format!(
                            "cannot use {self}: {cause}. To run without a GPU, choose the device cpu or auto"
                        ),
                    )
                };
                let gpu = working_gpu(index).map_err(unusable)?;
                ChosenDevice { device: tch::Device::Cuda(gpu), warning: None }
            }
            Self::Auto => match working_gpu(None) {
                Ok(gpu) => ChosenDevice {
                    device: tch::Device::Cuda(gpu),
                    warning: Some(format!("device auto chose cuda:{gpu}")),
                },
                Err(cause) => ChosenDevice {
                    device: tch::Device::Cpu,
                    warning: Some(format!("device auto chose cpu: {cause}")),
                },
            },
        })
    }
}

impl From<tch::Device> for Device {
    fn from(device: tch::Device) -> Self {
        match device {
            tch::Device::Cuda(index) => Self::Cuda(Some(index)),
            // Batches for any other backend are made on the CPU, and moved by the caller.
            _ => Self::Cpu,
        }
    }
}

/// Returns the number of the GPU at `index`, or of the current GPU, after running a kernel on it. A GPU that
/// libtorch has no kernels for looks present until then. The error says why the GPU cannot be used.
fn working_gpu(index: Option<usize>) -> Result<usize, String> {
    shim::load_cuda_library().map_err(|cause| format!("this libtorch has no CUDA support ({cause})"))?;
    let count = Cuda::device_count() as usize;
    if count == 0 {
        return Err("CUDA finds no GPU, or no driver that is new enough. CUDA 13 needs driver 580".to_owned());
    }
    let current = shim::current_gpu().map_err(|cause| cause.to_string())?;
    let gpu = index.unwrap_or(current);
    if gpu >= count {
        return Err(format!("the GPUs are numbered from 0 to {}", count - 1));
    }
    let sum = Tensor::f_ones([2], (Kind::Float, tch::Device::Cuda(gpu)))
        .and_then(|ones| ones.f_sum(None)?.f_double_value(&[]));
    sum.map(|_| gpu).map_err(|cause| {
        format!(
            "GPU {gpu} cannot run this libtorch's kernels ({}). PyPI's torch 2.11 needs compute capability \
             7.5; for an older GPU, build against the cu126 wheel from download.pytorch.org",
            cause.to_string().lines().next().unwrap_or_default()
        )
    })
}
