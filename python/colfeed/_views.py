"""Views native columns as CPU tensors. This runs for each column of each batch, so it is kept short."""

from typing import Any

import torch

from ._native import Elements
from ._ragged import Ragged

# For each dtype's name, the torch dtype and the `typestr` of `__cuda_array_interface__`.
DTYPES = {
    "float16": (torch.float16, "<f2"),
    "float32": (torch.float32, "<f4"),
    "float64": (torch.float64, "<f8"),
    "int32": (torch.int32, "<i4"),
    "int64": (torch.int64, "<i8"),
    "uint8": (torch.uint8, "|u1"),
    "bool": (torch.bool, "|b1"),
}


def as_tensor(elements: Elements) -> torch.Tensor:
    dtype, shape = DTYPES[elements.dtype][0], elements.shape
    # A ragged column can have no values, and torch takes no empty buffer.
    flat = torch.frombuffer(elements, dtype=dtype) if shape[0] else torch.empty(0, dtype=dtype, device="cpu")
    return flat if len(shape) == 1 else flat.view(*shape)


def as_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """Finishes a native batch. A column that a device has made is a tensor already."""
    for name, column in batch.items():
        kind = type(column)
        if kind is Elements:
            batch[name] = as_tensor(column)
        elif kind is tuple:
            batch[name] = Ragged(*(as_tensor(part) if type(part) is Elements else part for part in column))
    return batch
