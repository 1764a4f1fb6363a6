"""The benchmark's section on windows, padded histories and ASOF JOIN."""

import shutil
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import colfeed
import duckdb
import numpy as np
import polars as pl
from measure import Bench, table
from workloads import made

Batches = Iterator[Sequence[Any]]
BATCH_ROWS = 4096
TURNS = 5
SENSORS = [f"s{number}" for number in range(16)]
STEPS = 64
RECENT_ITEMS = 50
WINDOWS = """SELECT history(tensor(s0 .. s15), {steps}) OVER w AS features, {label} OVER w AS label FROM data
    WINDOW w AS (PARTITION BY machine ORDER BY t) QUALIFY features IS NOT NULL AND label IS NOT NULL"""
NEXT_VALUE = WINDOWS.format(steps=STEPS, label="lead(s0)")


def saved(path: Path, columns: Callable[[np.random.Generator], dict[str, Any]]) -> Path:
    def content() -> Iterator[bytes]:
        yield pl.DataFrame(columns(np.random.default_rng(3))).write_csv().encode()

    return made(path, content).path


def sensor_log(folder: Path, machines: int) -> Path:
    """2,000 readings of each machine, in order of time."""

    def columns(random: np.random.Generator) -> dict[str, Any]:
        keys = {"t": np.repeat(np.arange(2000), machines), "machine": np.tile(np.arange(machines), 2000)}
        return keys | {name: random.normal(50, 10, 2000 * machines).round(3) for name in SENSORS}

    return saved(folder / f"log-{machines}.csv", columns)


def events(folder: Path) -> Path:
    """10 million ratings by 160,000 users, in no order."""
    rows = 10_000_000
    return saved(
        folder / "events.csv",
        lambda random: {
            "user_id": random.integers(0, 160_000, rows),
            "item": 1 + random.zipf(1.1, rows) % 60_000,
            "ts": 10**9 + 10 * random.permutation(rows),
        },
    )


def prices(folder: Path) -> Path:
    """A million changes to the prices of 60,000 items, in no order."""
    rows = 1_000_000
    return saved(
        folder / "prices.csv",
        lambda random: {
            "item": random.integers(1, 60_001, rows),
            "ts": 10**9 + 100 * random.permutation(rows),
            "price": random.integers(1, 4000, rows) / 4,
        },
    )


def ours(sql: str, tables: dict[str, Path], **settings: Any) -> Batches:
    """It starts with no cache."""
    cache = next(iter(tables.values())).with_name("sequences-cache")
    loader = colfeed.Loader(sql, tables, batch_size=BATCH_ROWS, format="numpy", cache_dir=cache, **settings)
    yield from (list(batch.values()) for batch in loader)
    shutil.rmtree(cache, ignore_errors=True)


def slices(*arrays: Any) -> Batches:
    for start in range(0, len(arrays[0]), BATCH_ROWS):
        yield [array[start : start + BATCH_ROWS] for array in arrays]


def windows_by_numpy(path: Path) -> Batches:
    log = pl.read_csv(path, schema_overrides=dict.fromkeys(SENSORS, pl.Float32)).sort("machine", "t")
    values, machine = log.select(SENSORS).to_numpy(order="c"), log["machine"].to_numpy()
    view = np.lib.stride_tricks.sliding_window_view(values, STEPS, axis=0).transpose(0, 2, 1)
    firsts = np.random.default_rng(0).permutation(np.flatnonzero(machine[:-STEPS] == machine[STEPS:]))
    for (own,) in slices(firsts):
        yield view[own], values[own + STEPS, 0]


def histories_by_polars(path: Path) -> Batches:
    """Shifts with a test of the user are several times as fast as shifts `over` the user."""
    ordered = pl.read_csv(path).sort("user_id", "ts")
    user, item = pl.col("user_id"), pl.col("item")
    earlier = [
        pl.when(user.shift(back) == user).then(item.shift(back)).otherwise(0).alias(str(back))
        for back in range(RECENT_ITEMS, 0, -1)
    ]
    for part in ordered.lazy().select(*earlier, item).collect_batches():
        yield from slices(part.drop("item").to_numpy(order="c"), part["item"].to_numpy())


def histories_by_numpy(path: Path) -> Batches:
    """Polars sorts, and numpy puts padding before each user's items and gathers from a sliding view."""
    ordered = pl.read_csv(path).sort("user_id", "ts")
    items, users = ordered["item"].to_numpy(), ordered["user_id"].rle_id().to_numpy().astype(np.int64)
    firsts = np.arange(len(items)) + RECENT_ITEMS * users
    padded = np.zeros(firsts[-1] + RECENT_ITEMS + 1, np.int64)
    padded[firsts + RECENT_ITEMS] = items
    view = np.lib.stride_tricks.sliding_window_view(padded, RECENT_ITEMS)
    for own, labels in slices(firsts, items):
        yield view[own], labels


def last_items_by_polars(path: Path) -> Batches:
    recent = pl.col("item").sort_by("ts").tail(RECENT_ITEMS)
    lists = pl.scan_csv(path).group_by("user_id").agg(recent)
    filled = pl.concat_list(pl.lit([0] * RECENT_ITEMS), "item").list.tail(RECENT_ITEMS)
    return slices(lists.select(filled.list.to_array(RECENT_ITEMS)).collect().to_series().to_numpy())


def as_of_by_duckdb(left: Path, right: Path) -> Batches:
    sql = """SELECT a.user_id, coalesce(price, 0)::FLOAT
        FROM read_csv(?) a ASOF LEFT JOIN read_csv(?) b ON a.item = b.item AND a.ts >= b.ts"""
    with duckdb.connect() as connection:
        for part in connection.sql(sql, params=[str(left), str(right)]).to_arrow_reader(32 * BATCH_ROWS):
            yield from slices(*(column.to_numpy() for column in part.columns))


def seconds_of(batches: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for _ in batches():
        pass
    return time.perf_counter() - start


def compared(
    job: str, own: Callable[[], Batches], peers: dict[str, Callable[[], Batches]]
) -> list[list[str]]:
    def checksum(batches: Batches) -> float:
        return sum(float(array.sum(dtype=np.float64)) for arrays in batches for array in arrays)

    expected = checksum(own())
    for name, theirs in peers.items():
        if not np.isclose(checksum(theirs()), expected, rtol=1e-9):
            sys.exit(f"{job}: colfeed and {name} disagree")
    turns = [[seconds_of(side) for side in (own, *peers.values())] for _ in range(TURNS)]
    ours, *others = map(statistics.median, zip(*turns, strict=True))
    return [
        [job, f"{ours:.2f}", f"{other:.2f} ({name})", f"**{other / ours:.1f}x**"]
        for name, other in zip(peers, others, strict=True)
    ]


def later_epoch(folder: Path) -> list[str]:
    """Both sides are built first, and give torch tensors. The log is small, because the peer is slow."""
    from pytorch_forecasting import TimeSeriesDataSet

    path = sensor_log(folder, 25)
    with warnings.catch_warnings(action="ignore"):
        dataset = TimeSeriesDataSet(
            pl.read_csv(path).to_pandas(),
            time_idx="t",
            target="s0",
            group_ids=["machine"],
            max_encoder_length=STEPS,
            max_prediction_length=1,
            time_varying_unknown_reals=SENSORS,
            target_normalizer=None,
            scalers=dict.fromkeys(SENSORS[1:]),
        )
    theirs = dataset.to_dataloader(batch_size=256, num_workers=2, persistent_workers=True)
    cache = folder / "sequences-cache"
    own = colfeed.Loader(
        NEXT_VALUE, {"data": path}, batch_size=256, shuffle=True, drop_last=True, cache_dir=cache
    )
    if len(own) != len(theirs):
        sys.exit("colfeed and TimeSeriesDataSet have different numbers of windows")
    turns = [(seconds_of(lambda: own), seconds_of(lambda: theirs)) for _ in range(4)][1:]
    shutil.rmtree(cache)
    ours, other = map(statistics.median, zip(*turns, strict=True))
    return [
        "a later epoch of windows",
        f"{ours:.3f}",
        f"{other:.1f} (TimeSeriesDataSet)",
        f"**{other / ours:.0f}x**",
    ]


def cache_size(log: Path, steps: int, label: str) -> str:
    """As a multiple of the log's 16 sensors in float32."""
    cache = log.with_name("sequences-cache")
    sql = WINDOWS.format(steps=steps, label=label)
    next(iter(colfeed.Loader(sql, {"data": log}, shuffle=True, format="numpy", cache_dir=cache)))
    size = sum(path.stat().st_size for path in cache.iterdir())
    shutil.rmtree(cache)
    return f"{size / (4 * len(SENSORS) * len(pl.read_csv(log, columns=['t']))):.2f}"


def sequences(bench: Bench) -> None:
    log, rated, priced = sensor_log(bench.folder, 500), events(bench.folder), prices(bench.folder)
    histories = f"""SELECT history(item, {RECENT_ITEMS}, pad => 0, lag => 1)
        OVER (PARTITION BY user_id ORDER BY ts), item
        FROM data"""
    last_items = f"""SELECT pad(array_agg(item ORDER BY ts), {RECENT_ITEMS}, side => 'left', keep => 'last')
        FROM data GROUP BY user_id"""
    as_of = (
        "SELECT user_id, coalesce(price, 0) FROM a ASOF JOIN b MATCH_CONDITION (a.ts >= b.ts) "
        "ON a.item = b.item"
    )
    rows = [
        *compared(
            "windows, cold and shuffled",
            lambda: ours(NEXT_VALUE, {"data": log}, shuffle=True),
            {"Polars with numpy": lambda: windows_by_numpy(log)},
        ),
        later_epoch(bench.folder),
        *compared(
            "the 50 items before each rating",
            lambda: ours(histories, {"data": rated}),
            {
                "Polars": lambda: histories_by_polars(rated),
                "Polars with numpy": lambda: histories_by_numpy(rated),
            },
        ),
        *compared(
            "each user's last 50 items",
            lambda: ours(last_items, {"data": rated}),
            {"Polars": lambda: last_items_by_polars(rated)},
        ),
        *compared(
            "`ASOF JOIN`",
            lambda: ours(as_of, {"a": rated, "b": priced}),
            {"DuckDB": lambda: as_of_by_duckdb(rated, priced)},
        ),
    ]
    table("Sequences", ["Job", "colfeed, s", "Peer, s", "Ratio"], rows)
    labels = ["lead(s0)", "future(tensor(s0 .. s15), 8)"]
    sizes = [[f"`{label}`", *(cache_size(log, steps, label) for steps in (64, 512))] for label in labels]
    table("The cache of windows, as a multiple of the base rows", ["Label", "64 steps", "512 steps"], sizes)
