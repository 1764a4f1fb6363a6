"""Converts the native loader's batches to torch tensors, with each column on its device."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ._cuda import Gpu, working_gpu
from ._errors import DeviceError, SettingError
from ._views import as_tensor
from ._workers import in_any_worker

if TYPE_CHECKING:
    from ._native import Elements, WholeTable

# A resident table is uploaded in pieces, so that the host never holds a second copy of it.
ROWS_PER_UPLOAD = 4096


class Tensors:
    """A callable that turns one native batch into a dict of tensors and lists."""

    def __init__(
        self, device: str, column_devices: Mapping[str, str], transfer: str, warn: Callable[[str], None]
    ) -> None:
        gpus = {name: _gpu(name, warn) for name in {device, *column_devices.values()}}
        self._gpu = gpus[device]
        self._column_gpus = {column: gpus[name] for column, name in column_devices.items()}
        self._mapped = transfer == "mapped"
        # With the resident transfer, the whole table by column. The first batch uploads it.
        self._resident: dict[str, Any] | None = None
        # What gives the native loader pinned memory, or None if no column goes to a GPU. Every GPU can read
        # memory that was pinned through any one of them.
        self.allocate = next((gpu.pinned for gpu in gpus.values() if gpu), None)

    def __call__(self, batch: "dict[str, Any] | tuple[Elements, WholeTable]") -> dict[str, Any]:
        if isinstance(batch, tuple):
            return self._gather(*batch)
        for name, column in batch.items():
            if not isinstance(column, list):
                batch[name] = self._send(name, column) if self.allocate else as_tensor(column)
        return batch

    def _send(self, name: str, column: "Elements") -> torch.Tensor:
        """Returns `column` as a tensor on the device of the column called `name`."""
        if gpu := self._column_gpus.get(name, self._gpu):
            return gpu.mapped(column) if self._mapped else gpu.copied(column)
        return as_tensor(column)

    def _gather(self, rows: "Elements", table: "WholeTable") -> dict[str, Any]:
        """Makes a batch by selecting the row numbers `rows` from the resident table."""
        if self._resident is None:
            self._resident = self._upload(table)
        return {
            name: [whole[row] for row in as_tensor(rows).tolist()]
            if isinstance(whole, list)
            else whole.index_select(0, self._send(name, rows))
            for name, whole in self._resident.items()
        }

    def _upload(self, table: "WholeTable") -> dict[str, Any]:
        whole: dict[str, Any] = {}
        for start in range(0, table.rows, ROWS_PER_UPLOAD):
            end = min(start + ROWS_PER_UPLOAD, table.rows)
            for name, part in self(table.copy(start, end)).items():
                if name not in whole:
                    whole[name] = (
                        [] if isinstance(part, list) else part.new_empty(table.rows, *part.shape[1:])
                    )
                whole[name][start:end] = part
        # Wait for the upload to finish, because later batches may be gathered on other streams.
        for gpu in filter(None, [self._gpu, *self._column_gpus.values()]):
            torch.cuda.synchronize(gpu.device)
        return whole


def _gpu(device: str, warn: Callable[[str], None]) -> Gpu | None:
    """The GPU that `device` names, or None for the CPU."""
    if device in ("cpu", "cpu:0"):
        return None
    if in_any_worker() and (device != "auto" or torch.cuda.is_available()):
        raise DeviceError(
            "a DataLoader's workers cannot use CUDA. Use num_workers=0, which parses in parallel too, "
            'or device="cpu"'
        )
    if device == "auto":
        try:
            gpu = Gpu(working_gpu(None))
        except DeviceError as cause:
            warn(f"using the CPU. {cause}")
            return None
        warn(f"using {gpu.device}")
        return gpu
    if named := re.fullmatch(r"cuda(?::(\d+))?", device):
        return Gpu(working_gpu(int(named[1]) if named[1] else None))
    raise SettingError(f"the device must be cpu, cuda, cuda:N or auto, not {device}")
