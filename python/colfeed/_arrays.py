"""A query's whole result as numpy arrays."""

import json
from typing import Any

import numpy as np

from ._facts import Column
from ._loader import Loader
from ._ragged import Ragged
from ._source import Source

BATCH_ROWS = 16_384


def whole_arrays(source: Source, split: str | None) -> dict[str, Any]:
    """It joins a loader's batches, so that a baseline model sees exactly the values that a network does."""
    settings = source.settings | {"params": json.loads(source.settings["params"])}
    tables: Any = source.tables
    loader = Loader(
        source.sql,
        tables,
        fit=source.fit,
        split=split,
        batch_size=BATCH_ROWS,
        rank=0,
        world_size=1,
        # The cache is filled before any batch is given, so a late cell can still widen a type.
        cache="memory",
        format="numpy",
        **settings,
    )
    batches = list(loader)
    return {name: _joined(column, [own[name] for own in batches]) for name, column in loader.schema.items()}


def _joined(column: Column, parts: list[Any]) -> Any:
    if column.dtype is None:
        return np.fromiter((value for part in parts for value in part), object)
    no_rows = np.empty((0, *column.shape), column.dtype)
    if not column.ragged:
        return np.concatenate([no_rows, *parts])
    lengths = np.concatenate([np.zeros(1, np.int64), *(np.diff(part.offsets) for part in parts)])
    return Ragged(np.concatenate([no_rows, *(part.values for part in parts)]), lengths.cumsum())
