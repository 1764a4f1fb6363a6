"""Each job of the pipeline benchmark, as SQL for colfeed and in the best form that we know for each peer.

Every side starts in the folder of the files, and yields row-major numpy arrays in batches.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pipeline_files import AMOUNTS, CODES, COUNTS, KINDS, READINGS, SIGNALS
from pyarrow import csv
from sklearn.preprocessing import QuantileTransformer, TargetEncoder

BATCH_ROWS = 4096
Batches = Iterator[Sequence[np.ndarray]]
# The columns that make up each array of a batch.
Groups = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Job:
    sql: str
    peers: dict[str, Callable[[], Batches]]
    # How far the checksums may differ, as a share.
    tolerance: float = 1e-6


def cut(pieces: Iterable[Sequence[np.ndarray]]) -> Batches:
    for arrays in pieces:
        for start in range(0, len(arrays[0]), BATCH_ROWS):
            yield [array[start : start + BATCH_ROWS] for array in arrays]


def of_frames(frames: Iterable[pl.DataFrame], groups: Groups) -> Batches:
    return cut([frame.select(group).to_numpy(order="c") for group in groups] for frame in frames)


def of_arrow(batches: Iterable[pa.RecordBatch], groups: Groups) -> Batches:
    return cut(
        [batch.select(group).to_tensor(null_to_nan=True).to_numpy() for group in groups] for batch in batches
    )


def of_duckdb(sql: str, groups: Groups) -> Batches:
    rows = duckdb.sql(sql)
    assert rows is not None, "only a statement that is no query has no rows"
    return of_arrow(rows.to_arrow_reader(16 * BATCH_ROWS), groups)


def floats(names: Sequence[str]) -> dict[str, type[pl.DataType]]:
    return dict.fromkeys(names, pl.Float32)


def vocabulary_ids(rows: pl.LazyFrame, names: Sequence[str]) -> list[pl.Expr]:
    """Fits a vocabulary for each column, and gives the expressions that apply them."""
    distinct = rows.select(pl.col(names).drop_nulls().unique().sort().implode()).collect(engine="streaming")
    vocabularies = {name: pl.Enum(distinct[name][0]) for name in names}
    return [
        pl.col(name).cast(words, strict=False).to_physical().cast(pl.Int64).fill_null(len(words.categories))
        for name, words in vocabularies.items()
    ]


def clicks_in_polars(rows: pl.LazyFrame) -> Batches:
    done = rows.with_columns(
        pl.col(COUNTS).cast(pl.Float32).fill_null(0).clip(0).log1p(), *vocabulary_ids(rows, CODES)
    )
    return of_frames(done.collect_batches(), [COUNTS, CODES, ["label"]])


def clicks_csv_in_pyarrow() -> pa.Table:
    types = dict.fromkeys(CODES, pa.dictionary(pa.int32(), pa.string())) | dict.fromkeys(COUNTS, pa.float32())
    converting = csv.ConvertOptions(column_types=types, strings_can_be_null=True)
    return csv.read_csv("clicks.csv", csv.ReadOptions(block_size=32 << 20), None, converting)


def clicks_in_pyarrow(table: pa.Table) -> Batches:
    """It has read the whole table once, as dictionaries, and sorts only those."""
    table = table.unify_dictionaries()
    as_floats = pa.schema(dict.fromkeys(COUNTS, pa.float32()))
    ids = {}
    for name in CODES:
        words = table[name].chunk(0).dictionary
        ids[name] = np.append(pc.rank(words).to_numpy().astype(np.int64) - 1, len(words))

    def arrays(batch: pa.RecordBatch) -> list[np.ndarray]:
        counts = batch.select(COUNTS).cast(as_floats).to_tensor(null_to_nan=True).to_numpy()
        codes = pa.record_batch(
            {name: ids[name][batch[name].indices.fill_null(-1).to_numpy()] for name in CODES}
        )
        return [np.log1p(np.fmax(counts, 0)), codes.to_tensor().to_numpy(), batch["label"].to_numpy()]

    return cut(map(arrays, table.to_batches(4 * BATCH_ROWS)))


def loans_in_polars() -> Batches:
    """It reads the whole table once, which is quicker than a scan for each fit."""
    rows = pl.read_csv("loans.csv", schema_overrides=floats(AMOUNTS)).lazy().filter(pl.col("id") % 5 > 0)
    amounts = pl.col(AMOUNTS)
    filled = rows.with_columns(amounts.fill_null(amounts.mean()), *vocabulary_ids(rows, KINDS))
    done = filled.with_columns((amounts - amounts.mean()) / amounts.std(ddof=0))
    return of_frames([done.collect()], [AMOUNTS, KINDS, ["target"]])


def loans_in_scikit_learn() -> Batches:
    """It keeps its default of fitting quantiles on 10,000 rows, which is quicker than colfeed's sample."""
    types = dict.fromkeys(AMOUNTS, "float32") | dict.fromkeys(KINDS, "category")
    rows = pd.read_csv("loans.csv", engine="pyarrow", dtype=types)
    dense = QuantileTransformer(output_distribution="normal").fit_transform(rows[AMOUNTS])
    codes = np.column_stack([rows[name].cat.codes for name in KINDS])
    means = TargetEncoder(smooth=20.0).fit_transform(codes, rows["target"])
    return cut(
        [[*(np.ascontiguousarray(own, np.float32) for own in (dense, means)), rows["target"].to_numpy()]]
    )


RATING_GROUPS = [READINGS, ["userId", "itemId"], ["rating"]]


def ratings_in_polars() -> pl.LazyFrame:
    return pl.scan_csv("ratings.csv", schema_overrides=floats(["rating"]))


def join_in_polars() -> Batches:
    items = pl.scan_csv("items.csv", schema_overrides=floats(READINGS))
    joined = ratings_in_polars().join(items, on="itemId", maintain_order="left")
    return of_frames(joined.drop("ts").collect_batches(), RATING_GROUPS)


def join_in_duckdb() -> Batches:
    numbers = ", ".join(f"CAST({name} AS FLOAT) AS {name}" for name in [*READINGS, "rating"])
    return of_duckdb(
        f"SELECT userId, itemId, {numbers} FROM 'ratings.csv' JOIN 'items.csv' USING (itemId)", RATING_GROUPS
    )


def numbers_in_polars(path: str, unused: Sequence[str], used: Sequence[str]) -> Batches:
    return of_frames(
        pl.scan_csv(path, schema=floats([*unused, *used])).select(used).collect_batches(), [used]
    )


def savetxt_in_pyarrow() -> Batches:
    converting = csv.ConvertOptions(column_types=dict.fromkeys(SIGNALS, pa.float32()))
    return of_arrow(csv.read_csv("savetxt.csv", convert_options=converting).to_batches(), [SIGNALS])


ORDER_FEATURES = [
    "price * quantity * (1 - coalesce(discount, 0))",
    "coalesce(weight, 1) * quantity",
    "CASE WHEN category = 'food' THEN 1 WHEN category IN ('toys', 'books') THEN 2 ELSE 0 END",
    "CASE WHEN upper(country) = 'US' THEN 1 ELSE 0 END",
    "extract(hour FROM placed)",
    "extract(month FROM placed)",
]
ORDER_LABEL = "CASE WHEN status = 'returned' THEN 1 ELSE 0 END"
ORDER_ROWS = "FROM 'orders.csv' LEFT JOIN 'products.csv' USING (sku) WHERE status <> 'cancelled'"


def orders_in_polars() -> Batches:
    column = pl.col
    rows = pl.scan_csv("orders.csv", schema_overrides={"placed": pl.Datetime, "discount": pl.Float64})
    rows = rows.filter(column("status") != "cancelled")
    features = [
        column("price") * column("quantity") * (1 - column("discount").fill_null(0)),
        column("weight").fill_null(1) * column("quantity"),
        pl.when(column("category") == "food")
        .then(1)
        .when(column("category").is_in(["toys", "books"]))
        .then(2)
        .otherwise(0),
        column("country").str.to_uppercase() == "US",
        column("placed").dt.hour(),
        column("placed").dt.month(),
    ]
    joined = rows.join(pl.scan_csv("products.csv"), on="sku", how="left", maintain_order="left")
    return features_in_polars(joined, features, column("status") == "returned")


REQUEST_FEATURES = [
    "ln(1 + size)",
    "length(path)",
    "CASE WHEN starts_with(path, '/api/') THEN 1 ELSE 0 END",
    "CASE WHEN lower(agent) LIKE '%mobile%' THEN 1 ELSE 0 END",
    "CASE tier WHEN 'team' THEN 2 WHEN 'pro' THEN 1 ELSE 0 END",
    "coalesce(age, 0)",
    "extract(dow FROM day)",
]
REQUEST_LABEL = "CASE WHEN code >= 400 THEN 1 ELSE 0 END"
REQUEST_ROWS = "FROM 'requests.csv' LEFT JOIN 'hosts.csv' USING (host) WHERE agent NOT LIKE '%bot%'"


def requests_in_polars() -> Batches:
    column = pl.col
    rows = pl.scan_csv("requests.csv", schema_overrides={"day": pl.Date})
    rows = rows.filter(~column("agent").str.contains("bot", literal=True))
    features = [
        column("size").log1p(),
        column("path").str.len_chars(),
        column("path").str.starts_with("/api/"),
        column("agent").str.to_lowercase().str.contains("mobile", literal=True),
        pl.when(column("tier") == "team").then(2).when(column("tier") == "pro").then(1).otherwise(0),
        column("age").fill_null(0),
        column("day").dt.weekday() % 7,
    ]
    joined = rows.join(pl.scan_csv("hosts.csv"), on="host", how="left", maintain_order="left")
    return features_in_polars(joined, features, column("code") >= 400)


def features_in_polars(rows: pl.LazyFrame, features: Sequence[pl.Expr], label: pl.Expr) -> Batches:
    named = {f"x{number}": feature.cast(pl.Float32) for number, feature in enumerate(features)}
    return of_frames(
        rows.select(**named, label=label.cast(pl.Int64)).collect_batches(), [list(named), ["label"]]
    )


def in_plain_sql(features: Sequence[str], label: str, rows: str, in_polars: Callable[[], Batches]) -> Job:
    named = {f"x{number}": feature for number, feature in enumerate(features)}
    columns = ", ".join(f"CAST({feature} AS FLOAT) AS {name}" for name, feature in named.items())
    for_duckdb = f"SELECT {columns}, {label} AS label {rows}"
    return Job(
        f"SELECT tensor({', '.join(features)}) AS features, {label} AS label {rows}",
        {"Polars": in_polars, "DuckDB": lambda: of_duckdb(for_duckdb, [list(named), ["label"]])},
    )


def signals_job(path: str) -> Job:
    groups = [SIGNALS, ["target"]]
    return Job(
        f"SELECT tensor(f0 .. f299) AS features, target AS label FROM '{path}'",
        {
            "Polars": lambda: of_frames(pl.scan_parquet(path).collect_batches(), groups),
            "pyarrow": lambda: of_arrow(pq.ParquetFile(path).iter_batches(BATCH_ROWS), groups),
        },
    )


CLICKS = "SELECT ln(1 + greatest(tensor(I1 .. I13, fill => 0), 0)) AS dense, vocab(C1 .. C26) AS ids, label"
RATING_IDS = "tensor(userId, itemId, dtype => 'int64') AS ids, rating AS label"
CSV_JOBS = {
    "clicks": Job(
        f"{CLICKS} FROM 'clicks.csv'",
        {
            "Polars": lambda: clicks_in_polars(pl.scan_csv("clicks.csv", schema_overrides=floats(COUNTS))),
            "pyarrow": lambda: clicks_in_pyarrow(clicks_csv_in_pyarrow()),
        },
    ),
    "loans": Job(
        "SELECT standardize(impute(tensor(n0 .. n99))) AS dense, vocab(k0 .. k11) AS ids, target AS label "
        "FROM 'loans.csv' WHERE id % 5 > 0",
        {"Polars": loans_in_polars},
    ),
    "ratings-join": Job(
        f"SELECT tensor(s0 .. s15) AS item, {RATING_IDS} FROM 'ratings.csv' JOIN 'items.csv' USING (itemId)",
        {"Polars": join_in_polars, "DuckDB": join_in_duckdb},
    ),
    "orders": in_plain_sql(ORDER_FEATURES, ORDER_LABEL, ORDER_ROWS, orders_in_polars),
    "requests": in_plain_sql(REQUEST_FEATURES, REQUEST_LABEL, REQUEST_ROWS, requests_in_polars),
    "small-files": Job(
        "SELECT tensor(s0 .. s15) AS features FROM 'parts/*.csv'",
        {"Polars": lambda: numbers_in_polars("parts/*.csv", ["t", "machine"], READINGS)},
    ),
    "gzip-files": Job(
        "SELECT tensor(s0 .. s15) AS features FROM 'gzip/*.csv.gz'",
        {"Polars": lambda: numbers_in_polars("gzip/*.csv.gz", ["t", "machine"], READINGS)},
    ),
    "ratings": Job(
        f"SELECT {RATING_IDS} FROM 'ratings.csv'",
        {"Polars": lambda: of_frames(ratings_in_polars().drop("ts").collect_batches(), RATING_GROUPS[1:])},
    ),
    "savetxt": Job(
        "SELECT tensor(*) AS features FROM 'savetxt.csv'",
        {"Polars": lambda: numbers_in_polars("savetxt.csv", [], SIGNALS), "pyarrow": savetxt_in_pyarrow},
    ),
}
PARQUET_JOBS = {
    "clicks-parquet": Job(
        f"{CLICKS} FROM 'clicks.parquet'",
        {
            "Polars": lambda: clicks_in_polars(pl.scan_parquet("clicks.parquet")),
            "pyarrow": lambda: clicks_in_pyarrow(pq.read_table("clicks.parquet", read_dictionary=CODES)),
        },
    ),
    "signals-parquet": signals_job("signals.parquet"),
    "signals-zstd": signals_job("signals-zstd.parquet"),
    "signals-one-group": signals_job("signals-one-group.parquet"),
}
FITTED_JOBS = {
    "loans-quantiles": Job(
        "SELECT quantile_transform(tensor(n0 .. n99)) AS dense, target_encode(k0 .. k11, target) AS means, "
        "target AS label FROM 'loans.csv'",
        {"pandas with scikit-learn": loans_in_scikit_learn},
        # The two sides draw different samples and folds.
        tolerance=0.01,
    )
}
JOBS = CSV_JOBS | PARQUET_JOBS | FITTED_JOBS
