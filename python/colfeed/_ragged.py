"""`Ragged`, which a batch has for a column of `ragged()`, and its form for TorchRec."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._errors import SettingError


class Ragged(NamedTuple):
    """Lists of any length, as two tensors or arrays. Row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `EmbeddingBag(..., include_last_offset=True)` takes the two as they are. It is a tuple so that
    DataLoader, Lightning and accelerate can pin it and move it to a device.
    """

    values: Any
    """The items of all the rows, one row after another."""
    offsets: Any
    """int64, from 0, and one more than there are rows."""

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        """Both tensors on `device`."""
        return Ragged(*(tensor.to(device, non_blocking=non_blocking) for tensor in self))


def as_numpy(batch: dict[str, Any]) -> dict[str, Any]:
    """Wraps the numbers of a native batch in arrays, with no copy. A pair of them becomes a `Ragged`."""

    def as_array(elements: Any) -> Any:
        return np.frombuffer(elements, elements.dtype).reshape(elements.shape)

    for name, column in batch.items():
        if isinstance(column, tuple):
            batch[name] = Ragged(*map(as_array, column))
        elif not isinstance(column, list):
            batch[name] = as_array(column)
    return batch


def keyed_jagged(batch: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Joins columns of ids into TorchRec's `KeyedJaggedTensor`, on their device.

    Args:
        batch: A batch of a loader, of tensors or numpy arrays.
        keys: The columns. Each is ragged, or has one id or one flat tensor of ids for each row.
    """
    try:
        from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

        import torch
    except ModuleNotFoundError as cause:
        cause.add_note("keyed_jagged needs TorchRec, which colfeed does not install")
        raise
    if isinstance(keys, str) or not keys:
        raise SettingError(f"keys must be a list of column names, not {keys!r}")
    values, lengths = [], []
    for key in keys:
        column = batch[key]
        is_ragged = isinstance(column, Ragged)
        ids = None if isinstance(column, list) else torch.as_tensor(column.values if is_ragged else column)
        if ids is None or ids.is_floating_point() or ids.ndim > (1 if is_ragged else 2):
            raise SettingError(
                f"{key} must hold ids or lists of ids. Make them with vocab() or hash_bucket()"
            )
        values.append(ids.reshape(-1).long())
        if is_ragged:
            lengths.append(torch.as_tensor(column.offsets).diff())
        else:
            lengths.append(torch.full((len(ids),), ids[0].numel(), device=ids.device))
    return KeyedJaggedTensor(keys=list(keys), values=torch.cat(values), lengths=torch.cat(lengths).int())
