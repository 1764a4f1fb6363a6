//! Rust wrappers around `shim.cpp`, which adds what `tch` lacks: tensors over foreign memory, pinned memory,
//! streams and events.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, NonNull};

use arrow::buffer::Buffer;
use colfeed_tensor::{Dtype, Region};
use tch::Tensor;
use torch_sys::C_tensor;

use crate::error::{Error, ErrorKind, Result};
use crate::loader::HostTensor;

/// Null on success, and otherwise the error's message.
type ShimError = *const c_char;
/// A pointer to a C++ object that only the shim looks into.
type Handle = *mut c_void;

unsafe extern "C" {
    fn colfeed_adopt(
        data: *const u8,
        sizes: *const i64,
        rank: usize,
        scalar_type: c_int,
        device: c_int,
        owner: Handle,
        release: unsafe extern "C" fn(Handle),
        out: &mut *mut C_tensor,
    ) -> ShimError;
    safe fn colfeed_current_gpu(out: &mut c_int) -> ShimError;
    safe fn colfeed_pin(bytes: usize, device: c_int, pinned: &mut Handle, data: &mut *mut u8) -> ShimError;
    fn colfeed_unpin(pinned: Handle);
    safe fn colfeed_new_stream(device: c_int, out: &mut Handle) -> ShimError;
    safe fn colfeed_current_stream(device: c_int, out: &mut Handle) -> ShimError;
    fn colfeed_drop_stream(stream: Handle);
    fn colfeed_upload(host: *const C_tensor, stream: Handle, out: &mut *mut C_tensor) -> ShimError;
    fn colfeed_record(stream: Handle, out: &mut Handle) -> ShimError;
    fn colfeed_receive_upload(tensor: *const C_tensor, done: Handle) -> ShimError;
    fn colfeed_is_reached(event: Handle, wait: bool, out: &mut bool) -> ShimError;
    fn colfeed_drop_event(event: Handle);
}

fn check(failure: ShimError) -> Result<()> {
    if failure.is_null() {
        return Ok(());
    }
    // SAFETY: the shim returned a C string that lasts until this thread's next failure.
    Err(Error::new(ErrorKind::Device, unsafe { CStr::from_ptr(failure) }.to_string_lossy()))
}

/// A C++ object on the heap, and the function that deletes it.
struct Owned {
    handle: Handle,
    delete: unsafe extern "C" fn(Handle),
}

// SAFETY: libtorch's streams, events and pinned blocks may be used and freed on any thread, and
// the shim does not change them once they are made.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle came from the shim with this deleter, and is not used again.
        unsafe { (self.delete)(self.handle) }
    }
}

pub(super) struct CudaStream(Owned);

pub(super) struct CudaEvent(Owned);

/// A tensor over `bytes`, with no copy, that keeps them alive until its last view is dropped. With
/// `mapped_on`, they are pinned memory and the tensor is on that GPU.
///
/// # Safety
/// Tensors are writable, so the caller must ensure one of two things: that nothing else reads `bytes` from
/// now on, or that nothing writes to the tensor.
pub(super) unsafe fn adopt(
    HostTensor { bytes, dtype, sizes }: HostTensor,
    mapped_on: Option<usize>,
) -> Result<Tensor> {
    unsafe extern "C" fn release(owner: Handle) {
        // SAFETY: `owner` is the box made below, and the shim calls this once.
        drop(unsafe { Box::from_raw(owner.cast::<Buffer>()) });
    }
    // The type's number in `c10::ScalarType`, and the bytes in one element.
    let (scalar_type, size) = match dtype {
        Dtype::UInt8 => (0, 1),
        Dtype::Int32 => (3, 4),
        Dtype::Int64 => (4, 8),
        Dtype::Float16 => (5, 2),
        Dtype::Float32 => (6, 4),
        Dtype::Float64 => (7, 8),
        Dtype::Bool => (11, 1),
        other => unreachable!("{other} has no scalar type here"),
    };
    assert_eq!(sizes.iter().product::<i64>() * size, bytes.len() as i64);
    let data = bytes.as_ptr();
    let device = mapped_on.map_or(-1, |gpu| gpu as c_int);
    let owner = Box::into_raw(Box::new(bytes)).cast();
    let mut tensor = ptr::null_mut();
    // SAFETY: the sizes cover exactly the buffer, which `owner` keeps alive. On success the shim
    // has made a new tensor, which tch frees with `delete` as it does its own.
    unsafe {
        check(colfeed_adopt(
            data,
            sizes.as_ptr(),
            sizes.len(),
            scalar_type,
            device,
            owner,
            release,
            &mut tensor,
        ))?;
        Ok(Tensor::from_ptr(tensor))
    }
}

pub(super) fn current_gpu() -> Result<usize> {
    let mut gpu = 0;
    check(colfeed_current_gpu(&mut gpu))?;
    Ok(gpu as usize)
}

/// Allocates pinned memory through `gpu`.
pub(super) fn pin(bytes: usize, gpu: usize) -> Result<Region> {
    let (mut pinned, mut data) = (ptr::null_mut(), ptr::null_mut());
    check(colfeed_pin(bytes, gpu as c_int, &mut pinned, &mut data))?;
    let pinned = Owned { handle: pinned, delete: colfeed_unpin };
    let data =
        NonNull::new(data).ok_or_else(|| Error::new(ErrorKind::Device, "there is no pinned memory left"))?;
    // SAFETY: CUDA aligns host allocations to at least 256, and the block is ours until `pinned` drops.
    Ok(unsafe { Region::new(data, bytes, pinned) })
}

impl CudaStream {
    /// A stream of `gpu` other than its default one.
    pub fn new(gpu: usize) -> Result<Self> {
        let mut stream = ptr::null_mut();
        check(colfeed_new_stream(gpu as c_int, &mut stream))?;
        Ok(Self(Owned { handle: stream, delete: colfeed_drop_stream }))
    }

    /// The calling thread's stream on `gpu`.
    pub fn current(gpu: usize) -> Result<Self> {
        let mut stream = ptr::null_mut();
        check(colfeed_current_stream(gpu as c_int, &mut stream))?;
        Ok(Self(Owned { handle: stream, delete: colfeed_drop_stream }))
    }

    /// Queues a copy of `host` to this stream's GPU. Its memory must be kept until the copy is done.
    pub fn upload(&self, host: &Tensor) -> Result<Tensor> {
        let mut tensor = ptr::null_mut();
        // SAFETY: both handles are live. On success the shim has made a new tensor.
        unsafe {
            check(colfeed_upload(host.as_ptr(), self.0.handle, &mut tensor))?;
            Ok(Tensor::from_ptr(tensor))
        }
    }

    /// An event that marks the end of the work that is queued now.
    pub fn record(&self) -> Result<CudaEvent> {
        let mut event = ptr::null_mut();
        // SAFETY: the handle is a live stream.
        check(unsafe { colfeed_record(self.0.handle, &mut event) })?;
        Ok(CudaEvent(Owned { handle: event, delete: colfeed_drop_event }))
    }
}

impl CudaEvent {
    /// Makes the calling thread's stream wait for this event before it uses `uploaded`.
    pub fn receive(&self, uploaded: &Tensor) -> Result<()> {
        // SAFETY: both handles are live.
        check(unsafe { colfeed_receive_upload(uploaded.as_ptr(), self.0.handle) })
    }

    /// With `wait`, the call blocks until the answer is yes.
    pub fn is_reached(&self, wait: bool) -> Result<bool> {
        let mut is_reached = false;
        // SAFETY: the handle is a live event.
        check(unsafe { colfeed_is_reached(self.0.handle, wait, &mut is_reached) })?;
        Ok(is_reached)
    }
}

/// Loads `libtorch_cuda` for the life of the process. Where a GPU could work, the shim has done so before
/// `main`, so what this adds is the reason for a failure.
pub(super) fn load_cuda_library() -> Result<(), libloading::Error> {
    // SAFETY: the library's initialisers only register its kernels with the libtorch that is
    // loaded already, and it is never unloaded.
    unsafe { libloading::Library::new(libloading::library_filename("torch_cuda")) }.map(std::mem::forget)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_tensor_shares_its_buffer_and_frees_it_after_the_last_view() {
        let values = Arc::new(vec![1f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let (address, alive) = (values.as_ptr(), Arc::downgrade(&values));
        // SAFETY: the buffer owns `values`, and the test never writes to the tensor.
        let tensor = unsafe {
            let bytes = Buffer::from_custom_allocation(NonNull::from(&values[..]).cast(), 24, values);
            adopt(HostTensor { bytes, dtype: Dtype::Float32, sizes: vec![2, 3] }, None).unwrap()
        };
        assert_eq!(tensor.data_ptr().addr(), address.addr());

        let view = tensor.select(0, 1);
        drop(tensor);
        assert!(alive.upgrade().is_some());
        let weight = Tensor::ones([3], tch::kind::FLOAT_CPU).set_requires_grad(true);
        let loss = weight.dot(&view);
        drop(view);
        assert!(alive.upgrade().is_some(), "autograd still holds the view");
        loss.backward();
        assert_eq!(Vec::<f32>::try_from(weight.grad()).unwrap(), [4.0, 5.0, 6.0]);
        drop(loss);
        assert!(alive.upgrade().is_none());
    }
}
