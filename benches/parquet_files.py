"""The Parquet files of the benchmark, which pyarrow writes with its defaults unless a name says otherwise."""

from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pipeline_files import SIGNALS, Random, with_gaps

FEATURES = [f"f{number}" for number in range(32)]
SORTED_ROWS = 5_000_000
GROUP_ROWS = 250_000
CLASSES = 10


def clicks_parquet(_: Random, folder: Path) -> None:
    table = pl.read_csv(folder / "clicks.csv").to_arrow()
    pq.write_table(table, folder / "clicks.parquet", row_group_size=131_072, store_schema=False)


def signals(random: Random, folder: Path) -> None:
    rows = 400_000
    columns = {"target": pl.Series(random.normal(size=rows).astype(np.float32))}
    for number, name in enumerate(SIGNALS):
        columns[name] = with_gaps(random, random.normal(size=rows).astype(np.float32), number % 2 * 0.03)
    table = pl.DataFrame(columns).to_arrow()
    pq.write_table(table, folder / "signals.parquet", row_group_size=100_000)
    pq.write_table(table, folder / "signals-zstd.parquet", row_group_size=100_000, compression="zstd")
    pq.write_table(table, folder / "signals-one-group.parquet", row_group_size=rows)


def sorted_table(random: Random, decimals: int | None) -> pa.Table:
    """It is sorted by `id`, and so by `label` and `day`. Features with no `decimals` hardly ever repeat."""
    ids = np.arange(SORTED_ROWS)
    columns = {"id": ids, "label": ids * CLASSES // SORTED_ROWS, "day": ids * 100 // SORTED_ROWS}
    for name in FEATURES:
        values = random.normal(size=SORTED_ROWS)
        columns[name] = (values if decimals is None else values.round(decimals)).astype(np.float32)
    return pa.table(columns)


def sorted_by_label(random: Random, folder: Path) -> None:
    rounded, distinct = sorted_table(random, 2), sorted_table(random, None)
    pq.write_table(rounded, folder / "sorted-rounded.parquet", row_group_size=GROUP_ROWS)
    pq.write_table(distinct, folder / "sorted-distinct.parquet", row_group_size=GROUP_ROWS)
    pq.write_table(distinct, folder / "sorted-plain.parquet", row_group_size=GROUP_ROWS, use_dictionary=False)
    pl.DataFrame(rounded).write_csv(folder / "sorted.csv")
    pq.write_table(rounded, folder / "small-groups.parquet", row_group_size=25_000)
    pq.write_to_dataset(rounded, folder / "by-day", partition_cols=["day"], min_rows_per_group=50_000)


def many_files(_: Random, folder: Path) -> None:
    rounded, rows = pq.read_table(folder / "sorted-rounded.parquet"), SORTED_ROWS // 1000
    (folder / "many-files").mkdir(exist_ok=True)
    for number in range(1000):
        pq.write_table(rounded.slice(number * rows, rows), folder / "many-files" / f"{number:03}.parquet")
