"""Pinned memory to CUDA tensors."""

from collections import deque
from typing import TYPE_CHECKING

import torch

from ._errors import DeviceError
from ._views import DTYPES, as_tensor

if TYPE_CHECKING:
    from ._native import Elements

# More batches than this waiting for the GPU would only pin more memory.
MOST_IN_FLIGHT = 32


def working_gpu(index: int | None) -> torch.device:
    try:
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        # A GPU that this build of torch has no kernels for looks present until one is run.
        (torch.ones(1, device=device) + 1).item()
    except (AssertionError, RuntimeError) as cause:
        raise DeviceError(f"CUDA does not work with torch {torch.__version__}: {cause}") from cause
    return device


class Gpu:
    """Sends columns to one GPU. Their memory goes back to the loader once the GPU has read it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = torch.cuda.Stream(device)
        self._in_flight: deque[tuple[torch.cuda.Event, Elements]] = deque()

    def __del__(self) -> None:
        for read, _ in getattr(self, "_in_flight", ()):
            read.synchronize()

    def pinned(self, size: int) -> torch.Tensor:
        # This runs on the loader's threads, whose current GPU would be the first.
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copied(self, elements: "Elements") -> torch.Tensor:
        self._release()
        consumer = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._side):
            tensor = as_tensor(elements).to(self.device, non_blocking=True)
        consumer.wait_event(self.hold(elements, self._side))
        tensor.record_stream(consumer)
        return tensor

    def mapped(self, elements: "Elements") -> torch.Tensor:
        self._release()
        return torch.as_tensor(_Mapping(self, elements), device=self.device)

    def hold(self, elements: "Elements", stream: torch.cuda.Stream) -> torch.cuda.Event:
        """Keeps the memory until `stream` has done the work that is queued on it now."""
        read = stream.record_event()
        self._in_flight.append((read, elements))
        return read

    def _release(self) -> None:
        while self._in_flight and (len(self._in_flight) > MOST_IN_FLIGHT or self._in_flight[0][0].query()):
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()


class _Mapping:
    """torch drops it after the tensor's last view, when kernels that read it may still be queued."""

    def __init__(self, gpu: Gpu, elements: "Elements") -> None:
        self._gpu, self._elements, self._stream = gpu, elements, torch.cuda.current_stream(gpu.device)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (elements.address, False),
            "typestr": DTYPES[elements.dtype][1],
            "shape": tuple(elements.shape),
        }

    def __del__(self) -> None:
        self._gpu.hold(self._elements, self._stream)
