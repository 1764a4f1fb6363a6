"""The library's memory as numpy arrays."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ._native import Elements


def interface(elements: "Elements") -> dict[str, Any]:
    """The form that both `__array_interface__` and `__cuda_array_interface__` have."""
    return {
        "version": 3,
        "data": (elements.address, False),
        "typestr": np.dtype(elements.dtype).str,
        "shape": tuple(elements.shape),
    }


class _Owner:
    """numpy keeps it, and so the memory, for as long as any view of the array lives."""

    def __init__(self, elements: "Elements") -> None:
        self.elements = elements
        self.__array_interface__ = interface(elements)


def as_numpy(elements: "Elements") -> np.ndarray:
    return np.asarray(_Owner(elements))
