"""A query's text, tables and fit: all that another process needs to plan it again."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from . import _native
from ._errors import DataError, SettingError, warn
from ._params import Params, as_json
from ._progress import NotebookProgress

Path: TypeAlias = str | os.PathLike[str]
# Tests set this, so that a small input crosses every boundary between chunks, batches and row groups.
MAX_BATCH_ROWS: int | None = None


class ArrowStream(Protocol):
    """A table that exports an Arrow stream, as those of pandas, Polars and pyarrow do."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class Fitted(Protocol):
    """A loader or a query whose fit can be used again."""

    @property
    def fit(self) -> _native.Fit: ...


Tables: TypeAlias = Mapping[str, Path | ArrowStream]
FitSource: TypeAlias = Path | _native.Fit | Fitted


@dataclass
class Source:
    """The arguments from which the native module builds its `QuerySpec`, and what a pickled loader stores.

    A pickle holds these fields by name, so their names and types are a stored format.
    """

    sql: str
    tables: dict[str, str | _native.Table]
    fit: _native.Fit | None
    # `threads`, `memory_limit`, and `params` as JSON.
    settings: dict[str, Any]
    # The warnings that have been given. A copy in another process does not repeat them.
    warned: set[str] = field(default_factory=set)

    @staticmethod
    def of(
        sql: str, tables: Tables | None, params: Params | None, fit: FitSource | None, **settings: Any
    ) -> "Source":
        """Checks a user's arguments, and converts them to forms that can be pickled."""
        if not isinstance(sql, str):
            raise SettingError(f"the query must be SQL text, not {type(sql).__name__}")
        return Source(sql, bound_tables(tables), _fit(fit), settings | {"params": as_json(params)})

    def plan(
        self,
        files: str | None = None,
        uses_cache: bool = True,
        cache_dir: str | None = None,
        on_warning: Callable[[str], None] | None = None,
    ) -> _native.Query:
        """Plans the query.

        `files` is what `Query.files` returned in a parent process. With it, this process reads the same files
        as its parent, and does not list the paths again. If `uses_cache`, a fit that is in the disk cache
        is taken from there.
        """
        settings = self.settings | {"files": files, "max_batch_rows": MAX_BATCH_ROWS}
        settings |= {"uses_cache": uses_cache, "cache_dir": cache_dir}
        progress = NotebookProgress.if_in_notebook()
        query = _native.Query(
            self.sql, self.tables, self.fit, settings, on_warning or self.warn_once, progress
        )
        # Keep the fit, so that copies of this source in other processes need not fit again.
        self.fit = self.fit or query.fit_for_copies()
        return query

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warn(message)


def bound_tables(tables: Tables | None) -> dict[str, str | _native.Table]:
    if not isinstance(tables, Mapping | None):
        raise SettingError('tables must give each table a name, as in {"data": "dataset.csv"}')
    return {name: native_table(name, table) for name, table in (tables or {}).items()}


def native_table(name: str, table: object) -> str | _native.Table:
    if isinstance(table, str | os.PathLike):
        return os.fspath(table)
    if isinstance(table, _native.Table):
        return table
    if hasattr(table, "__arrow_c_stream__"):
        try:
            return _native.Table(_with_named_index(table))
        except (TypeError, ValueError) as cause:
            raise DataError(f"table {name} cannot be read as Arrow columns: {cause}") from cause
    raise SettingError(
        f"table {name} is a {type(table).__name__}. Give a path, a pattern such as 'part-*.csv', "
        "or a pandas, Polars or pyarrow table"
    )


def _with_named_index(table: Any) -> object:
    """Turns the named index levels of a pandas frame into columns, and drops the rest of its index.

    Left to itself, pandas exports a named index only if its values are not a range.
    """
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(table, pandas.DataFrame)):
        return table
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    return (table.reset_index(named) if named else table).reset_index(drop=True)


def _fit(fit: object) -> _native.Fit | None:
    if isinstance(fit, str | os.PathLike):
        return _native.Fit.load(fit)
    found = getattr(fit, "fit", fit)
    if isinstance(found, _native.Fit | None):
        return found
    raise SettingError(f"fit must be a path, a Fit or another loader, not {type(fit).__name__}")
