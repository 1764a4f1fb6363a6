"""The values of a query's `$name` parameters."""

import datetime
import json
import math
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ._errors import SettingError

Params: TypeAlias = Mapping[str, Any]


def as_json(params: Params | None) -> str:
    if not isinstance(params, Mapping | None):
        raise SettingError('params must give each value a name, as in {"k": 3}')
    return json.dumps({name: _plain(name, value) for name, value in (params or {}).items()})


def _plain(name: str, value: Any) -> object:
    # numpy would turn its finer times into bare integers.
    if isinstance(value, np.generic | np.ndarray):
        value = (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    match value:
        case None | bool() | str():
            return value
        case int() if -(2**63) <= value < 2**64:
            return value
        case float() if math.isfinite(value):
            return value
        case list() | tuple() | range():
            return [_plain(name, item) for item in value]
        case os.PathLike():
            return os.fspath(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
    raise SettingError(
        f"the parameter {name} cannot be {value!r}. Give a finite float, an integer of 64 bits, a text, "
        "a boolean, None, a path, a date, or a list of those"
    )
