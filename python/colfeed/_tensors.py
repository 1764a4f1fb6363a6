"""Converts the native loader's batches to torch tensors, with each column on its device."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ._cuda import Gpu, working_gpu
from ._errors import DeviceError, SettingError
from ._native import Selection
from ._ragged import Ragged
from ._views import as_tensor
from ._workers import in_any_worker

if TYPE_CHECKING:
    from ._native import Elements


class Tensors:
    """A callable that turns one native batch into a dict of tensors and lists."""

    def __init__(
        self, device: str, column_devices: Mapping[str, str], transfer: str, warn: Callable[[str], None]
    ) -> None:
        gpus = {name: _gpu(name, warn) for name in {device, *column_devices.values()}}
        self._gpu = gpus[device]
        self._column_gpus = {column: gpus[name] for column, name in column_devices.items()}
        self._mapped = transfer == "mapped"
        # With the resident transfer, each source on each GPU that needs it. The first batch uploads them.
        self._resident: dict[tuple[int, Gpu | None], torch.Tensor] = {}
        # A column of that batch. It keeps its table alive, so that no later table can get the same id.
        self._uploaded_for: Selection | None = None
        # What gives the native loader pinned memory, or None if no column goes to a GPU. Every GPU can read
        # memory that was pinned through any one of them.
        self.allocate = next((gpu.pinned for gpu in gpus.values() if gpu), None)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        for name, column in batch.items():
            kind = type(column)
            if kind is tuple:
                batch[name] = Ragged(*(self._send(name, part) for part in column))
            elif kind is Selection:
                batch[name] = self._select(name, column)
            elif kind is not list:
                batch[name] = self._send(name, column) if self.allocate else as_tensor(column)
        return batch

    def _send(self, name: str, column: "Elements") -> torch.Tensor:
        """Returns `column` as a tensor on the device of the column called `name`."""
        if gpu := self._column_gpus.get(name, self._gpu):
            # The values of a ragged column can be empty, and then there is no memory to map.
            return gpu.mapped(column) if self._mapped and column.shape[0] else gpu.copied(column)
        return as_tensor(column)

    def _select(self, name: str, selection: Selection) -> torch.Tensor:
        if not self._uploaded_for or self._uploaded_for.table_id != selection.table_id:
            self._resident, self._uploaded_for = {}, selection
        place = (selection.source, self._column_gpus.get(name, self._gpu))
        if place not in self._resident:
            self._resident[place] = self._upload(name, selection)
        whole, rows = self._resident[place], self._send(name, selection.rows)
        return whole.index_select(0, rows.view(-1)).view(*rows.shape, *whole.shape[1:])

    def _upload(self, name: str, selection: Selection) -> torch.Tensor:
        """Uploads a source part by part, so that the host never holds a second copy of it."""
        part_rows = selection.part_rows()
        first = self._send(name, selection.part(0))
        whole = first.new_empty(sum(part_rows), *first.shape[1:])
        for at, rows in enumerate(whole.split(part_rows)):
            rows.copy_(self._send(name, selection.part(at)) if at else first)
        # Wait for the upload to finish, because later batches may be gathered on other streams.
        if gpu := self._column_gpus.get(name, self._gpu):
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
