"""The benchmark's sections on pruning Parquet, on the block shuffle, and on a distant bucket."""

import itertools
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import colfeed
import numpy as np
import parquet_files
import pipeline_files
from measure import ROUNDS, Bench, table
from parquet_files import CLASSES, SORTED_ROWS

SQL = "SELECT tensor(f0 .. f31) AS features, label FROM data"
BATCH_ROWS = 4096
BUFFER_ROWS = SORTED_ROWS // 10
RANKS = 4
ROUND_TRIP_SECONDS = 0.03


def files_of(bench: Bench) -> Path:
    return pipeline_files.made(
        bench.folder / "pipelines", [parquet_files.sorted_by_label, parquet_files.many_files]
    )


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def loader_of(path: Path, sql: str = SQL, **settings: Any) -> colfeed.Loader:
    cache = path.with_name("block-indexes")
    return colfeed.Loader(
        sql, {"data": path}, batch_size=BATCH_ROWS, format="numpy", cache_dir=cache, **settings
    )


def run_epoch(loader: colfeed.Loader) -> None:
    for _ in loader:
        pass


def bytes_read(work: Callable[[], object]) -> int:
    def so_far() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    work()
    return so_far() - before


def pruning(bench: Bench) -> None:
    def row(name: str, condition: str) -> list[str]:
        path = files_of(bench) / name
        read = bytes_read(lambda: run_epoch(loader_of(path, f"{SQL} WHERE {condition}")))
        return [name, f"`{condition}`", f"**{read / size_of(path):.1%}**"]

    cases = [
        ("small-groups.parquet", "id BETWEEN 1234567 AND 1284566"),
        ("small-groups.parquet", "day = 50"),
        ("by-day", "day = 50"),
    ]
    table("A filter that keeps 1%", ["Table", "Filter", "Bytes read"], itertools.starmap(row, cases))


def entropy(labels: np.ndarray) -> float:
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(-np.sum(shares * np.log(shares)))


def shuffled_row(path: Path) -> list[str]:
    def shuffled(**settings: Any) -> colfeed.Loader:
        return loader_of(path, shuffle_blocks=BUFFER_ROWS, **settings)

    def seconds_of(make: Callable[[], colfeed.Loader]) -> float:
        start = time.perf_counter()
        run_epoch(make())
        return time.perf_counter() - start

    # This first epoch also makes the index of a CSV file.
    mixing = statistics.mean(entropy(batch["label"]) for batch in shuffled())
    random = np.random.default_rng(0)
    of_chance = statistics.mean(entropy(random.integers(0, CLASSES, BATCH_ROWS)) for _ in range(100))
    # The machine's speed drifts, so the two take turns.
    speed = statistics.median(
        seconds_of(lambda: loader_of(path)) / seconds_of(shuffled) for _ in range(ROUNDS)
    )
    whole = bytes_read(lambda: run_epoch(loader_of(path)))
    ranks = [shuffled(rank=rank, world_size=RANKS) for rank in range(RANKS)]
    by_rank = max(bytes_read(lambda: run_epoch(loader)) for loader in ranks)  # noqa: B023
    stopped, resumed = shuffled(), shuffled()
    taken = sum(len(batch["label"]) for batch in itertools.islice(stopped, len(stopped) * 45 // 100))
    resumed.load_state_dict(stopped.state_dict())
    again = bytes_read(lambda: run_epoch(resumed)) / whole - (1 - taken / SORTED_ROWS)
    return [
        path.name,
        f"**{speed:.0%}**",
        f"{mixing / of_chance:.1%}",
        f"{by_rank / whole * RANKS:.2f}",
        f"{again * SORTED_ROWS / BUFFER_ROWS:.1f}",
    ]


def blocks(bench: Bench) -> None:
    warnings.simplefilter("ignore", colfeed.ColfeedWarning)
    folder = files_of(bench)
    names = ["sorted-rounded.parquet", "sorted-plain.parquet", "sorted-distinct.parquet", "sorted.csv"]
    table(
        "A block shuffle with a buffer of 10%",
        ["File", "Speed", "Entropy", "Quarters a rank", "Buffers again"],
        (shuffled_row(folder / name) for name in names),
    )

    longer = folder / "ten-times"
    longer.mkdir(exist_ok=True)
    source = folder / "sorted-rounded.parquet"
    for copy in (longer / f"{number}.parquet" for number in range(10)):
        if not copy.exists():
            copy.hardlink_to(source)

    def peaks() -> Iterator[list[str]]:
        for order, flags in [("file order", []), ("in blocks", [f"--shuffle-blocks={BUFFER_ROWS}"])]:
            flags = [*flags, f"--batch-size={BATCH_ROWS}"]
            yield [order, *(f"{bench.peak_megabytes(SQL, path, *flags):.0f}" for path in (source, longer))]

    table(
        "Peak memory of an epoch of Parquet", ["Order", "sorted-rounded, MB", "10 times as long, MB"], peaks()
    )


def bucket(bench: Bench) -> None:
    folder = files_of(bench) / "many-files"

    def row(order: str, settings: dict[str, Any]) -> list[str]:
        def seconds() -> float:
            start = time.perf_counter()
            tables = {"data": f"s3://bench/{folder.name}"}
            next(iter(colfeed.Loader(SQL, tables, batch_size=BATCH_ROWS, format="numpy", **settings)))
            return time.perf_counter() - start

        typical = statistics.median(seconds() for _ in range(ROUNDS))
        return [order, f"{typical:.2f}", f"**{typical / ROUND_TRIP_SECONDS:.0f}**"]

    script = Path(__file__).with_name("slow_bucket.py")
    command = [sys.executable, str(script), str(folder), str(ROUND_TRIP_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            os.environ.update(
                AWS_ENDPOINT_URL=f"http://127.0.0.1:{int(server.stdout.readline())}",
                AWS_ACCESS_KEY_ID="bench",
                AWS_SECRET_ACCESS_KEY="bench",
                AWS_REGION="us-east-1",
            )
            orders = {"file order": {}, "in blocks": {"shuffle_blocks": BUFFER_ROWS}}
            header = ["Order", "Seconds", "Round trips"]
            table("The first batch from 1,000 files", header, itertools.starmap(row, orders.items()))
        finally:
            server.terminate()
