"""A query's result as an Arrow stream, a data frame or arrays, or as a file."""

from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from ._arrays import whole_arrays
from ._display import ROWS, Preview
from ._errors import SettingError
from ._facts import Finding
from ._native import Fit
from ._params import Params
from ._source import FitSource, Path, Source, Tables
from ._summary import Summary
from ._transform import Transform


class Query:
    """A planned query, as `query` returns it. Each reader of its Arrow stream runs the query again."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._query = source.plan()

    @property
    def fit(self) -> Fit:
        """What the query's fitted functions have learned."""
        return self._query.fit()

    def to_arrow(self) -> Any:
        """The whole result as a `pyarrow.Table`. If a late cell widens a type, the query runs again."""
        return self._query.collect()

    def to_pandas(self) -> Any:
        """The whole result as a `pandas.DataFrame`. Each cell of a tensor column is a flat numpy array."""
        table, arrow = self.to_arrow(), import_module("pyarrow")
        frame = table.to_pandas()
        for at, column in enumerate(table.columns):
            # pyarrow makes floats of integers that have nulls, which would round large ids.
            if column.null_count and arrow.types.is_integer(column.type):
                frame.isetitem(at, column.to_pandas(types_mapper=import_module("pandas").ArrowDtype))
        return frame

    def to_polars(self) -> Any:
        """The whole result as a `polars.DataFrame`."""
        return import_module("polars").DataFrame(self.to_arrow())

    def to_numpy(self, split: str | None = None) -> dict[str, Any]:
        """An array for each column, with the types and shapes that a `Loader` gives, and all the rows.

        Args:
            split: Keep only the rows whose column `split` has this value.
        """
        return whole_arrays(self._source, split)

    def summarize(self) -> Summary:
        """Reads the result once, and describes each column and each element of a tensor."""
        return Summary(self._query.summarize())

    def transform(self, *, table: str | None = None, filters: bool = True) -> Transform:
        """The query as a function of new rows. See `Loader.transform`."""
        return Transform(self._query.transform(table, filters))

    def head(self, rows: int = 5) -> "Query":
        """Reads the first rows into memory, and returns a query of those."""
        if rows < 0:
            raise SettingError(f"head takes 0 or more rows, not {rows}")
        return query("SELECT * FROM head", {"head": self._first_rows(rows)})

    def _first_rows(self, rows: int) -> Any:
        arrow = import_module("pyarrow")
        batches, count = [], 0
        with arrow.RecordBatchReader.from_stream(self) as reader:
            while count < rows and (batch := next(reader, None)) is not None:
                batches.append(batch.slice(0, rows - count))
                count += len(batch)
            return arrow.Table.from_batches(batches, reader.schema)

    @cached_property
    def _preview(self) -> Preview | None:
        """It is kept, because a notebook asks for both the text and the HTML. It needs pyarrow."""
        return Preview.of(self._first_rows(ROWS + 1)) if find_spec("pyarrow") else None

    def __repr__(self) -> str:
        return self._preview.text() if self._preview else f"Query({self._source.sql!r})"

    def _repr_html_(self) -> str | None:
        return self._preview.html() if self._preview else None

    def __arrow_c_schema__(self) -> object:
        return self._query.schema()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        # `requested_schema` is ignored. The protocol allows that, and a cast could change a value.
        return self._query.stream()


def query(
    sql: str,
    tables: Tables | None = None,
    *,
    params: Params | None = None,
    fit: FitSource | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> Query:
    """Plans `sql`, for `pyarrow.table`, `polars.DataFrame`, DuckDB and the like to read.

    The arguments are those of `Loader`.
    """
    return Query(Source.of(sql, tables, params, fit, threads=threads, memory_limit=memory_limit))


def check(
    sql: str,
    tables: Tables | None = None,
    *,
    params: Params | None = None,
    fit: FitSource | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> list[Finding]:
    """Reads the result of `sql` once, and looks for leaks of the label and for features that are of no use.

    The arguments are those of `Loader`.
    """
    source = Source.of(sql, tables, params, fit, threads=threads, memory_limit=memory_limit)
    warnings: list[str] = []
    findings = [Finding(*own) for own in source.plan(on_warning=warnings.append).check()]
    # Planning warns of some leaks by itself, and those need not be said twice.
    for warning in warnings:
        if not any(finding.problem in warning for finding in findings):
            source.warn_once(warning)
    return findings


def export(
    sql: str,
    path: Path,
    tables: Tables | None = None,
    *,
    overwrite: bool = False,
    flat: bool = False,
    compression: Literal["zstd", "snappy", "lz4", "gzip", "none"] = "zstd",
    shards: int | None = None,
    by_split: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    cluster: str | None = None,
    params: Params | None = None,
    fit: FitSource | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
) -> int:
    """Writes the result of `sql` as Parquet, or as CSV if `path` ends in .csv. Returns its number of rows.

    The output appears only when it is whole. It is one file, or a folder with `shards`, `by_split`
    or `cluster`.

    Args:
        path: A local path, or an s3://, gs:// or az:// URL.
        overwrite: Replace an earlier export.
        flat: Write each element of a tensor as an ordinary column.
        shards: Write this many files, whose row counts differ by at most one.
        by_split: Write a folder for each value of the column `split`.
        shuffle: Use the order of the first epoch of a shuffled `Loader` with this `seed`.
        cluster: A scheduler's URL. It needs a build with the `cluster` feature.
    """
    planned = Source.of(sql, tables, params, fit, threads=threads, memory_limit=memory_limit).plan()
    layout = {"flat": flat, "compression": compression, "shards": shards, "by_split": by_split}
    order = {"shuffle": shuffle, "seed": seed}
    return planned.export(path, {"overwrite": overwrite, "cluster": cluster, **layout, **order})
