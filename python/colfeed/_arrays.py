"""The library's memory as arrays and tensors. Neither library is imported unless it is asked for."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from ._native import Elements


def as_numpy(elements: Any) -> Any:
    import numpy

    return numpy.frombuffer(elements, elements.dtype).reshape(elements.shape)


def as_tensor(elements: "Elements") -> "torch.Tensor":
    import torch

    return torch.frombuffer(elements, dtype=getattr(torch, elements.dtype)).view(elements.shape)
