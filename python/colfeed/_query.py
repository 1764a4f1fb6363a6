"""A query's result as an Arrow stream, or as Parquet."""

from typing import Any, Literal

from ._native import Fit
from ._params import Params
from ._source import FitSource, Path, Source, Tables


class Query:
    """A planned query, as `query` returns it. Each reader of its Arrow stream runs the query again."""

    def __init__(self, source: Source) -> None:
        self._query = source.plan()

    @property
    def fit(self) -> Fit:
        """What the query's fitted functions have learned."""
        return self._query.fit()

    def to_arrow(self) -> Any:
        """The whole result as a `pyarrow.Table`. If a late cell widens a type, the query runs again."""
        return self._query.collect()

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
    """Writes the result of `sql` as Parquet, and returns its number of rows.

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
