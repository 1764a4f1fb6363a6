"""`Transform`, which gives new rows the features of a training query."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._errors import DataError, SettingError, warn
from ._ragged import as_numpy
from ._source import ArrowStream, Path, Tables, bound_tables, native_table

Row: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = Row | Sequence[Row] | ArrowStream | Path


class Transform:
    """Gives new rows the same features as a loader, bit for bit. `Loader.transform` or `load` makes one.

    It is planned once. Any number of threads may call it at a time, and so may a forked child.
    """

    def __init__(self, native: _native.Transform) -> None:
        self._native = native
        self._needs_table = native.needs_table()

    @staticmethod
    def load(path: Path, tables: Tables | None = None) -> "Transform":
        """Reads a file that `save` or `--save-transform` wrote, and loads the tables that the query joins.

        Args:
            tables: Where those tables are now, if they have moved or have newer rows.
        """
        return Transform(_native.Transform(None, path, bound_tables(tables), warn))

    def save(self, path: Path) -> None:
        """Writes one JSON file. An earlier transform at `path` is replaced, but no other kind of file is."""
        self._native.save(path)

    @property
    def fields(self) -> list[str]:
        """The names that each row must have. Any other is ignored."""
        return self._native.fields()

    @property
    def fit(self) -> _native.Fit:
        """What the training query's functions have learned."""
        return self._native.fit()

    def __call__(self, rows: Rows) -> dict[str, Any]:
        """Returns an array for each column but the labels, the split and the weight, with a row for each.

        Args:
            rows: A dict, a list of dicts, a pandas, Polars or pyarrow table, or the path of a file.
        """
        if self._needs_table and _is_one_row(rows):
            raise SettingError(
                "the query has a window or an aggregate, so one row is not enough. Give the recent rows "
                "too, as a table or a list of dicts"
            )
        batch = as_numpy(self._native(_native_rows(rows, self._native.fields)))
        for name, column in batch.items():
            if isinstance(column, list):
                batch[name] = np.fromiter(column, object)
        return batch

    def inverse(self, column: str, values: Any, rows: Rows | None = None) -> Any:
        """Takes predictions back to the units of the query's `column`, or to the names of its classes.

        Args:
            values: A numpy array or a `torch.Tensor`, with a first axis for the rows. The result is an array
                of its shape, of float64 or of texts. For a one-hot column it has the class with the highest
                value.
            rows: For a column that is scaled by group, the rows with those keys, or one row for all.
        """
        width, is_one_hot, keys = self._native.inverse_facts(column)
        doubles = _doubles(column, values)
        if width > 1 and math.prod(doubles.shape[1:]) != width:
            raise DataError(
                f"{column} has {width} values a row, so inverse needs a shape such as (rows, {width}), and "
                f"not {doubles.shape}. A single row needs that first axis too"
            )
        if isinstance(rows, str | os.PathLike):
            raise SettingError("inverse takes its rows as dicts or as a table, and not as a path")
        key_rows = _native_rows(rows, lambda: keys) if keys and rows is not None else None
        undone = self._native.inverse(column, doubles.tobytes(), key_rows)
        flat = np.array(undone, object) if isinstance(undone, list) else np.frombuffer(undone)
        if not is_one_hot or len(flat) == doubles.size:
            return flat.reshape(doubles.shape)[()]
        return flat if len(flat) == len(doubles) else flat.reshape(len(doubles), -1)

    def __repr__(self) -> str:
        return repr(self._native)

    def __getstate__(self) -> str:
        """A pickle holds the text of the saved file, which has the format version."""
        return self._native.to_json()

    def __setstate__(self, json: str) -> None:
        Transform.__init__(self, _native.Transform(json, "", {}, warn))


def _is_one_row(rows: object) -> bool:
    pandas = sys.modules.get("pandas")
    return isinstance(rows, Mapping) or bool(pandas and isinstance(rows, pandas.Series))


def _native_rows(rows: Any, fields: Callable[[], list[str]]) -> Any:
    """A list of dicts, a native table or a path."""
    if type(rows) is dict:
        return [rows]
    if _is_one_row(rows):
        return [dict(rows)]
    if isinstance(rows, str | os.PathLike):
        return rows
    if hasattr(rows, "__arrow_c_stream__"):
        return native_table("of new rows", _without_other_columns(rows, fields()))
    if isinstance(rows, list | tuple) and all(map(_is_one_row, rows)):
        return [row if type(row) is dict else dict(row) for row in rows]
    raise SettingError(
        "the rows must be a dict, a list of dicts, a pandas, Polars or pyarrow table, or a path, "
        f"and not this {type(rows).__name__}"
    )


def _without_other_columns(table: Any, fields: list[str]) -> object:
    """pandas converts each column to Arrow, which takes time and could fail on one that nothing reads."""
    pandas = sys.modules.get("pandas")
    if not (fields and pandas and isinstance(table, pandas.DataFrame)):
        return table
    needed = {field.lower() for field in fields}
    return table.loc[:, [str(name).lower() in needed for name in table.columns]]


def _doubles(column: str, values: Any) -> Any:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise DataError(f"the values of {column} must be numbers, not {array.dtype}")
    return array.astype(np.float64, copy=False)
