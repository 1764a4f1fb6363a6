"""Turns columns in pinned memory into CUDA tensors.

The native loader reuses a column's memory as soon as its `Elements` is dropped, but a GPU reads that memory
later, when its stream gets there. So each `Elements` is kept until an event shows that the read is done.
"""

from collections import deque
from typing import TYPE_CHECKING

import torch

from ._errors import DeviceError
from ._views import DTYPES, as_tensor

if TYPE_CHECKING:
    from ._native import Elements

# Beyond this many columns that the GPU has yet to read, we wait for it. More would only pin more memory.
MAX_IN_FLIGHT = 32


def working_gpu(index: int | None) -> torch.device:
    """The GPU at `index`, or the current one, after a kernel has run on it."""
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
        # Copies are queued on a stream of their own, so that they overlap with the consumer's kernels.
        self._side = torch.cuda.Stream(device)
        # The columns that the GPU may still read, oldest first, each with the event that ends its read.
        self._in_flight: deque[tuple[torch.cuda.Event, Elements]] = deque()

    def __del__(self) -> None:
        for read_done, _ in getattr(self, "_in_flight", ()):
            read_done.synchronize()

    def pinned(self, size: int) -> torch.Tensor:
        """Allocates `size` bytes of pinned memory for the native loader."""
        # This runs on the loader's threads, where the current GPU would otherwise be GPU 0.
        with torch.cuda.device(self.device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copied(self, elements: "Elements") -> torch.Tensor:
        """Starts a copy to the GPU, and makes the current stream wait for it."""
        self._release()
        consumer = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._side):
            tensor = as_tensor(elements).to(self.device, non_blocking=True)
        consumer.wait_event(self.hold(elements, self._side))
        tensor.record_stream(consumer)
        return tensor

    def mapped(self, elements: "Elements") -> torch.Tensor:
        """Returns a CUDA tensor through which the GPU reads the pinned memory itself."""
        self._release()
        return torch.as_tensor(_Mapping(self, elements), device=self.device)

    def hold(self, elements: "Elements", stream: torch.cuda.Stream) -> torch.cuda.Event:
        """Keeps the memory until `stream` has done the work that is queued on it now."""
        read_done = stream.record_event()
        self._in_flight.append((read_done, elements))
        return read_done

    def _release(self) -> None:
        """Drops the columns that the GPU has read, and waits for the oldest while there are too many."""
        while self._in_flight and (len(self._in_flight) > MAX_IN_FLIGHT or self._in_flight[0][0].query()):
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()


class _Mapping:
    """Presents pinned memory to torch as a CUDA array.

    torch drops this object with the tensor's last view, when kernels that read the memory may still be
    queued. So `__del__` hands the memory to `Gpu.hold`.
    """

    def __init__(self, gpu: Gpu, elements: "Elements") -> None:
        self._gpu = gpu
        self._elements = elements
        self._stream = torch.cuda.current_stream(gpu.device)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (elements.address, False),
            "typestr": DTYPES[elements.dtype][1],
            "shape": tuple(elements.shape),
        }

    def __del__(self) -> None:
        self._gpu.hold(self._elements, self._stream)
