// The parts of libtorch that tch lacks: tensors that own foreign memory, pinned memory, streams and events.
//
// It uses only libtorch's device-neutral interfaces, so it builds with no CUDA toolkit.
// A function that can fail returns null on success, and otherwise an error message. The caller must copy
// the message at once, because the thread's next failure overwrites it.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <dlfcn.h>

#include <memory>
#include <string>

namespace {

// Runs `work`, and turns any exception into a message, since none may unwind into Rust.
template <typename Work>
const char* attempt(Work&& work) noexcept {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "unknown C++ exception";
  }
  return message.c_str();
}

c10::Device gpu(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(c10::kCUDA); }

// The linker drops libtorch_cuda, since nothing names a symbol in it. Loading it when a GPU is asked for is
// too late: libtorch decides for good that there is no CUDA at the first seed or backward pass. So it is
// loaded before `main`. That takes time, so it is done only on a machine that has NVIDIA's driver.
__attribute__((constructor)) void load_cuda_before_main() {
  if (dlopen("libcuda.so.1", RTLD_LAZY)) {
    dlopen("libtorch_cuda.so", RTLD_LAZY);
  }
}

}  // namespace

// Each call on an event below holds a device guard. libtorch would otherwise switch to the event's GPU and
// back in a way that opens a CUDA context on the thread's own GPU.
extern "C" {

// Makes a tensor over `data`, with no copy.
// With `device` >= 0, `data` is pinned memory and the tensor is that GPU's view of it.
// `release(owner)` is called exactly once: after the last view is gone, or on failure.
const char* colfeed_adopt(void* data, const int64_t* sizes, size_t rank, int scalar_type, int device,
                          void* owner, void (*release)(void*), at::Tensor** out) {
  return attempt([&] {
    std::unique_ptr<void, void (*)(void*)> held(owner, release);
    const c10::Device place = device < 0 ? c10::Device(c10::kCPU) : gpu(device);
    const auto options = at::TensorOptions(static_cast<c10::ScalarType>(scalar_type)).device(place);
    auto maker = at::for_blob(data, at::IntArrayRef(sizes, rank));
    maker.options(options).target_device(place).context(held.release(), release);
    *out = new at::Tensor(maker.make_tensor());
  });
}

const char* colfeed_current_gpu(int* out) {
  return attempt([&] {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    *out = cuda().getDevice().index();
  });
}

const char* colfeed_pin(size_t bytes, int device, at::DataPtr** pinned, void** data) {
  return attempt([&] {
    // Without this guard, a pool thread would open a CUDA context on GPU 0, whichever GPU is in use.
    const c10::DeviceGuard guard(gpu(device));
    *pinned = new at::DataPtr(at::getHostAllocator(at::kCUDA)->allocate(bytes));
    *data = (*pinned)->get();
  });
}

void colfeed_unpin(at::DataPtr* pinned) {
  attempt([&] { delete pinned; });
}

const char* colfeed_new_stream(int device, c10::Stream** out) {
  return attempt([&] { *out = new c10::Stream(cuda().getStreamFromGlobalPool(gpu(device))); });
}

const char* colfeed_current_stream(int device, c10::Stream** out) {
  return attempt([&] { *out = new c10::Stream(cuda().getStream(gpu(device))); });
}

void colfeed_drop_stream(c10::Stream* stream) { delete stream; }

// Queues a copy of `host`, which lies in pinned memory, on `stream`.
const char* colfeed_upload(const at::Tensor* host, const c10::Stream* stream, at::Tensor** out) {
  return attempt([&] {
    const c10::StreamGuard guard(*stream);
    *out = new at::Tensor(host->to(host->options().device(stream->device()), /*non_blocking=*/true));
  });
}

const char* colfeed_record(const c10::Stream* stream, c10::Event** out) {
  return attempt([&] {
    const c10::DeviceGuard guard(stream->device());
    auto event = std::make_unique<c10::Event>(c10::kCUDA);
    event->record(*stream);
    *out = event.release();
  });
}

// Makes the calling thread's stream wait for an upload. It also tells the GPU's allocator that this stream
// uses the tensor, which was allocated on the side stream.
const char* colfeed_receive_upload(const at::Tensor* tensor, const c10::Event* done) {
  return attempt([&] {
    const c10::DeviceGuard guard(tensor->device());
    const c10::Stream current = cuda().getStream(tensor->device());
    done->block(current);
    tensor->record_stream(current);
  });
}

const char* colfeed_is_reached(const c10::Event* event, bool wait, bool* out) {
  return attempt([&] {
    const c10::DeviceGuard guard(gpu(event->device_index()));
    if (wait) {
      event->synchronize();
    }
    *out = event->query();
  });
}

void colfeed_drop_event(c10::Event* event) {
  attempt([&] {
    const c10::DeviceGuard guard(gpu(event->device_index()));
    delete event;
  });
}
}
