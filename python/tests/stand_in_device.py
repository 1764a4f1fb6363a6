"""A stand-in for two CUDA devices, made by patching torch. It is no GPU, and shows nothing about speed.

It does the worst that CUDA's rules allow, so that a missing wait gives a wrong value on every run:

- Work on a stream is put off until something forces it: a read of a result, a wait for an event, or forced
  work on another stream that waits for this one. Polling an event forces nothing.
- A copy from pinned memory reads that memory only when it is run, and does not keep it alive.
- New device memory, and pinned memory that has been freed, is filled with POISON.
"""

import ctypes
import math
import threading
import time
import weakref
from collections import deque
from contextlib import contextmanager

import numpy as np

import torch

POISON = 0xFF
COUNT = 2
REAL = {"empty": torch.empty, "ones": torch.ones, "as_tensor": torch.as_tensor, "to": torch.Tensor.to}


def view_of(address, dtype, shape):
    """A CPU tensor over memory that it does not keep alive."""
    size = math.prod(shape) * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)


def poisoned(shape, dtype):
    return torch.full((math.prod(shape) * dtype.itemsize,), POISON, dtype=torch.uint8).view(dtype).view(shape)


def is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


class Stream:
    def __init__(self, device):
        self.device, self.work, self.queued, self.done = device, deque(), 0, 0
        self.lock = threading.RLock()

    def queue(self, work):
        with self.lock:
            self.work.append(work)
            self.queued += 1

    def synchronize(self, until=None):
        with self.lock:
            while self.done < (self.queued if until is None else until):
                self.work.popleft()()
                self.done += 1

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.queue(event.synchronize)


class Event:
    def __init__(self, stream):
        self.stream, self.position, self.device = stream, stream.queued, stream.device

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        self.stream.synchronize(self.position)


class DeviceTensor:
    """`values` is a CPU tensor, which holds what the stand-in has run so far."""

    def __init__(self, cuda, values, device, owner=None):
        self.cuda, self.values, self.device, self.owner = cuda, values, device, owner
        self.shape, self.dtype = values.shape, values.dtype
        cuda.contexts.add(device.index)

    def kernel(self, shape, work):
        """`work` must refer to no DeviceTensor, because a queued kernel keeps nothing alive."""
        out = poisoned(shape, self.dtype)
        self.cuda.current_stream(self.device).queue(lambda: out.copy_(work()))
        return DeviceTensor(self.cuda, out, self.device)

    def __add__(self, number):
        values = self.values
        return self.kernel(self.shape, lambda: values + number)

    def index_select(self, dim, rows):
        values, numbers = self.values, rows.values
        return self.kernel((len(numbers), *self.shape[1:]), lambda: values.index_select(dim, numbers))

    def view(self, *shape):
        return DeviceTensor(self.cuda, self.values.view(*shape), self.device, self)

    def split(self, lengths):
        return [DeviceTensor(self.cuda, part, self.device, self) for part in self.values.split(lengths)]

    def copy_(self, host):
        self.cuda.current_stream(self.device).synchronize()
        self.values.copy_(host)

    def record_stream(self, stream):
        assert stream.device == self.device

    def cpu(self):
        self.cuda.current_stream(self.device).synchronize()
        return self.values.clone()

    def item(self):
        return self.cpu().item()


class StandIn:
    def __init__(self, patch, seconds_to_pin=0):
        """`patch` is `setattr`, or pytest's version of it."""
        self.seconds_to_pin = seconds_to_pin
        self.thread = threading.local()
        self.default_streams = [Stream(torch.device("cuda", index)) for index in range(COUNT)]
        self.streams = list(self.default_streams)
        # The devices on which real CUDA would have opened a context.
        self.contexts = set()
        # The size of each block of pinned memory that is in use, by address.
        self.pinned = {}
        self.most_pinned = 0
        # Freed blocks are never given back, so that a late read finds poison and does not crash.
        self.blocks = []
        self.threads_pinning = set()
        self.copies_queued = 0
        for name in ("empty", "ones", "as_tensor"):
            patch(torch, name, getattr(self, name))
        patch(torch.Tensor, "to", lambda tensor, *args, **options: self.to(tensor, *args, **options))
        for name in ("current_device", "set_device", "device", "current_stream", "set_stream", "stream"):
            patch(torch.cuda, name, getattr(self, name))
        patch(torch.cuda, "Stream", self.new_stream)
        patch(torch.cuda, "synchronize", self.synchronize)
        patch(torch.cuda, "device_count", lambda: COUNT)
        patch(torch.cuda, "is_available", lambda: True)
        patch(torch.cuda, "is_initialized", lambda: bool(self.contexts))

    def index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None else index

    def current_device(self):
        return getattr(self.thread, "device", 0)

    def set_device(self, device):
        self.thread.device = self.index(device)
        self.contexts.add(self.thread.device)

    @contextmanager
    def device(self, device):
        """Like torch's, it goes back to the earlier device without opening a context there."""
        before = self.current_device()
        self.set_device(device)
        yield
        self.thread.device = before

    def new_stream(self, device):
        self.streams.append(Stream(torch.device("cuda", self.index(device))))
        return self.streams[-1]

    def current_stream(self, device=None):
        index = self.index(device)
        return getattr(self.thread, f"stream{index}", self.default_streams[index])

    def set_stream(self, stream):
        self.set_device(stream.device)
        setattr(self.thread, f"stream{stream.device.index}", stream)

    @contextmanager
    def stream(self, stream):
        before = [self.current_stream(stream.device), self.current_stream()]
        self.set_stream(stream)
        yield
        for own in before:
            self.set_stream(own)

    def synchronize(self, device=None):
        for stream in self.streams:
            if stream.device.index == self.index(device):
                stream.synchronize()

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.pinned.copy().items())

    def pin(self, size):
        self.threads_pinning.add(threading.get_ident())
        self.contexts.add(self.current_device())
        time.sleep(self.seconds_to_pin)
        block = REAL["empty"](size, dtype=torch.uint8).numpy()
        self.blocks.append(block)
        tensor = torch.from_numpy(block)
        self.pinned[tensor.data_ptr()] = size
        self.most_pinned = max(self.most_pinned, sum(self.pinned.copy().values()))
        weakref.finalize(tensor, self.free, tensor.data_ptr(), block).atexit = False
        self.threads_pinning.remove(threading.get_ident())
        return tensor

    def free(self, address, block):
        block.fill(POISON)
        del self.pinned[address]

    def on(self, device, values, owner=None):
        return DeviceTensor(self, values, torch.device("cuda", self.index(device)), owner)

    def empty(self, *shape, pin_memory=False, device=None, **options):
        if pin_memory:
            return self.pin(*shape)
        if is_cuda(device):
            return self.on(device, poisoned(shape, options["dtype"]))
        return REAL["empty"](*shape, device=device, **options)

    def ones(self, *shape, device=None, **options):
        values = REAL["ones"](*shape, **options)
        return self.on(device, values) if is_cuda(device) else values

    def as_tensor(self, data, **options):
        if not (array := getattr(data, "__cuda_array_interface__", None)):
            return REAL["as_tensor"](data, **options)
        values = view_of(array["data"][0], getattr(torch, np.dtype(array["typestr"]).name), array["shape"])
        assert self.is_pinned(values), "a GPU can read only pinned memory"
        return self.on(options["device"], values, data)

    def to(self, host, *args, **options):
        if not (args and is_cuda(args[0])):
            return REAL["to"](host, *args, **options)
        out = poisoned(host.shape, host.dtype)
        # CUDA has read ordinary memory by the time that the call returns.
        is_read_later = options.get("non_blocking") and host.numel() and self.is_pinned(host)
        source = view_of(host.data_ptr(), host.dtype, host.shape) if is_read_later else host.clone()
        self.current_stream(args[0]).queue(lambda: out.copy_(source))
        self.copies_queued += 1
        return self.on(args[0], out)
