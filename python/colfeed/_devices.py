"""Works out which GPU a device's name stands for.

That takes two steps. A name is checked when the loader is made, without starting CUDA. Its GPU is chosen when
the first pass begins, because frameworks such as Lightning give each rank its GPU in between.
"""

import re
from collections.abc import Callable

import torch

from ._errors import DeviceError, SettingError
from ._workers import in_any_worker


class Device:
    """What "cpu", "cuda", "cuda:N" or "auto" stands for."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._is_auto, self._warn = name == "auto", warn
        self._wants_gpu = name not in ("cpu", "cpu:0")
        if not self._wants_gpu:
            return
        if not (named := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
            raise SettingError(f"the device must be cpu, cuda, cuda:N or auto, not {name}")
        count = torch.cuda.device_count()
        if in_any_worker() and (count or not self._is_auto):
            raise DeviceError(
                "a DataLoader's workers cannot use CUDA. Use num_workers=0, which parses in parallel too, "
                'or device="cpu"'
            )
        self._index = int(named[1]) if named[1] else _chosen_gpu()
        if not count:
            self._fail("it finds no GPU, or no driver that is new enough")
        elif (self._index or 0) >= count:
            self._fail(f"there is no {name}. The GPUs are numbered from 0 to {count - 1}")

    def gpu(self) -> int | None:
        """The GPU's number, after a kernel has run on it, or None for the CPU."""
        if not self._wants_gpu:
            return None
        try:
            index = torch.cuda.current_device() if self._index is None else self._index
            # A GPU that this build of torch has no kernels for looks present until one is run.
            (torch.ones(1, device=torch.device("cuda", index)) + 1).item()
        except (AssertionError, RuntimeError) as cause:
            self._fail(str(cause))
            return None
        if self._is_auto:
            self._warn(f"using cuda:{index}")
        return index

    def _fail(self, cause: str) -> None:
        message = f"CUDA does not work with torch {torch.__version__}: {cause}"
        if not self._is_auto:
            raise DeviceError(message)
        self._wants_gpu = False
        self._warn(f"using the CPU. {message}")


def _chosen_gpu() -> int | None:
    """The current GPU, if the program has chosen one. GPU 0 is also current if it has not chosen yet."""
    return (torch.cuda.current_device() or None) if torch.cuda.is_initialized() else None
