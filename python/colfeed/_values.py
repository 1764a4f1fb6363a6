"""The values that a transform's caller may give, beside Python's own numbers, texts, lists and dicts."""

import datetime
import decimal
import os
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import DataError


def plain_value(value: Any, field: str) -> object:
    """The native module calls this for a value of any other type. A time or a decimal becomes its text."""
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    match value:
        case np.datetime64():
            return None if np.isnat(value) else str(value)
        # numpy would turn its finer times and durations into bare integers.
        case np.ndarray() if value.dtype.kind in "mM":
            return list(value) if value.ndim else value[()]
        case np.timedelta64() | np.complexfloating():
            pass
        case np.floating():
            return float(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case decimal.Decimal():
            return None if value.is_nan() else format(value, "f")
        case os.PathLike():
            return os.fspath(value)
        case uuid.UUID():
            return str(value)
        case tuple() | range():
            return list(value)
        case Mapping():
            return dict(value)
        case _ if hasattr(value, "tolist"):
            return value.tolist()
    raise DataError(
        f"the field {field} cannot be a {type(value).__name__}. Give a number, a text, a boolean, a date, "
        "None or a list, or give the rows as a table"
    )
