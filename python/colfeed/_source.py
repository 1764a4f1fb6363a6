"""A query's text, tables and fit: all that another process needs to plan it again."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from . import _native
from ._errors import SettingError, warn

Path: TypeAlias = str | os.PathLike[str]


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class Fitted(Protocol):
    @property
    def fit(self) -> _native.Fit: ...


Tables: TypeAlias = Mapping[str, Path | ArrowStream]
FitSource: TypeAlias = Path | _native.Fit | Fitted


@dataclass
class Source:
    sql: str
    tables: dict[str, str | _native.Table]
    fit: _native.Fit | None
    settings: dict[str, Any]
    warned: set[str] = field(default_factory=set)

    @staticmethod
    def of(sql: str, tables: Tables | None, fit: FitSource | None, **settings: Any) -> "Source":
        if not isinstance(sql, str):
            raise SettingError(f"the query must be SQL text, not {type(sql).__name__}")
        if not isinstance(tables, Mapping | None):
            raise SettingError('tables must give each table a name, as in {"data": "dataset.csv"}')
        bound = {name: _table(name, table) for name, table in (tables or {}).items()}
        return Source(sql, bound, _fit(fit), settings)

    def plan(self) -> _native.Query:
        query = _native.Query(self.sql, self.tables, self.fit, self.settings, self.warn_once)
        # Copies in other processes then fit nothing.
        self.fit = self.fit or query.fit()
        return query

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warn(message)


def _table(name: str, table: object) -> str | _native.Table:
    if isinstance(table, str | os.PathLike):
        return os.fspath(table)
    if hasattr(table, "__arrow_c_stream__"):
        return _native.Table(table)
    raise SettingError(
        f"table {name} is a {type(table).__name__}. Give a path, a pattern such as 'part-*.csv', "
        "or a pandas, Polars or pyarrow table"
    )


def _fit(fit: object) -> _native.Fit | None:
    if isinstance(fit, str | os.PathLike):
        return _native.Fit.load(fit)
    found = getattr(fit, "fit", fit)
    if isinstance(found, _native.Fit | None):
        return found
    raise SettingError(f"fit must be a path, a Fit or another loader, not {type(fit).__name__}")
