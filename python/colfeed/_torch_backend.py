"""Carries out with torch the steps that bring a batch to its devices.

The native loader decides what is copied, when, and how long memory is kept: see `src/loader/device`. Its
`Backend` trait states what each method here must do.
"""

import atexit
import os

import torch

from . import _native
from ._native import Elements
from ._views import DTYPES, as_tensor

atexit.register(_native.end_callbacks)
os.register_at_fork(after_in_child=_native.forget_callbacks)


class Torch:
    """It must not keep any batch. Python cannot collect a cycle that runs through the native loader.

    Whatever selects a stream, or waits on one, is done inside `torch.cuda.device`. Otherwise torch would
    switch back to the thread's own GPU afterwards in a way that opens a CUDA context there.
    """

    def __init__(self) -> None:
        # For each GPU, the stream on which copies overlap with the consumer's kernels.
        self._side_streams: dict[int, torch.cuda.Stream] = {}

    def pin(self, gpu: int, size: int) -> torch.Tensor:
        with torch.cuda.device(gpu):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def map(self, gpu: int, host: Elements) -> torch.Tensor:
        with torch.cuda.device(gpu):
            return torch.as_tensor(_Mapping(host), device=torch.device("cuda", gpu))

    def start_copies(self, gpu: int, hosts: list[Elements]) -> tuple[list[torch.Tensor], torch.cuda.Event]:
        device = torch.device("cuda", gpu)
        with torch.cuda.device(gpu):
            if gpu not in self._side_streams:
                self._side_streams[gpu] = torch.cuda.Stream(device)
            stream = self._side_streams[gpu]
            with torch.cuda.stream(stream):
                tensors = [as_tensor(host).to(device, non_blocking=True) for host in hosts]
            return tensors, stream.record_event()

    def receive(self, gpu: int, tensors: list[torch.Tensor], copied: torch.cuda.Event) -> None:
        with torch.cuda.device(gpu):
            stream = torch.cuda.current_stream(gpu)
            stream.wait_event(copied)
            for tensor in tensors:
                tensor.record_stream(stream)

    def current_stream(self, gpu: int) -> torch.cuda.Stream:
        return torch.cuda.current_stream(gpu)

    def record(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        with torch.cuda.device(stream.device):
            return stream.record_event()

    def has_reached(self, event: torch.cuda.Event, wait: bool) -> bool:
        with torch.cuda.device(event.device):
            if wait:
                event.synchronize()
            return wait or event.query()

    def concatenate(self, gpu: int | None, parts: list[Elements]) -> torch.Tensor:
        device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        lengths, (_, *row_shape) = [part.shape[0] for part in parts], parts[0].shape
        whole = torch.empty(sum(lengths), *row_shape, dtype=DTYPES[parts[0].dtype][0], device=device)
        for rows, part in zip(whole.split(lengths), parts, strict=True):
            # This copy blocks until it is done, so later batches can be gathered on any stream.
            rows.copy_(as_tensor(part))
        return whole

    def select(self, source: torch.Tensor, rows: torch.Tensor | Elements) -> torch.Tensor:
        numbers = as_tensor(rows) if isinstance(rows, Elements) else rows
        return source.index_select(0, numbers.view(-1)).view(*numbers.shape, *source.shape[1:])


class _Mapping:
    """Presents pinned memory to torch as a CUDA array. torch keeps it until the last view is gone."""

    def __init__(self, host: Elements) -> None:
        self._host = host
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (host.address, False),
            "typestr": DTYPES[host.dtype][1],
            "shape": tuple(host.shape),
        }
