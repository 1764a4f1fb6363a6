//! Finds the device that the user asked for, and makes sure that it works.

use tch::{Cuda, Kind, Tensor};

use super::shim;
use crate::error::{Error, ErrorKind, Result};
use crate::loader::Device;

impl Device {
    /// The `tch` device that this stands for, such as a `VarStore` needs. A GPU is tried out
    /// first. Call this before anything in `tch` asks about CUDA: it loads libtorch's CUDA half.
    ///
    /// # Errors
    ///
    /// [`Device`](crate::ErrorKind::Device) if a GPU is named and cannot be used. `Auto` then gives the CPU.
    pub fn resolve(self) -> Result<tch::Device> {
        self.choose().map(|(device, _)| device)
    }

    /// For `Auto`, also says what was chosen and why.
    pub(super) fn choose(self) -> Result<(tch::Device, Option<String>)> {
        Ok(match self {
            Self::Cpu => (tch::Device::Cpu, None),
            Self::Cuda(index) => {
                let unusable = |cause| {
                    Error::new(
                        ErrorKind::Device,
                        format!(
                            "cannot use {self}: {cause}. To run without a GPU, choose the device cpu or auto"
                        ),
                    )
                };
                (tch::Device::Cuda(working_gpu(index).map_err(unusable)?), None)
            }
            Self::Auto => match working_gpu(None) {
                Ok(gpu) => (tch::Device::Cuda(gpu), Some(format!("device auto chose cuda:{gpu}"))),
                Err(cause) => (tch::Device::Cpu, Some(format!("device auto chose cpu: {cause}"))),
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

fn working_gpu(index: Option<usize>) -> Result<usize, String> {
    shim::load_cuda_library().map_err(|cause| format!("this libtorch has no CUDA support ({cause})"))?;
    let count = Cuda::device_count() as usize;
    if count == 0 {
        return Err("CUDA finds no GPU, or no driver".to_owned());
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
