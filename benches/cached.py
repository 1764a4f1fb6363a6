"""The benchmark's sections on the cache."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import workloads
from measure import Bench, Result, median, output_of, table


def fresh_cache(bench: Bench) -> Path:
    folder = bench.folder / "cache"
    shutil.rmtree(folder, ignore_errors=True)
    os.environ["COLFEED_CACHE_DIR"] = str(folder)
    return folder


def torch_seconds(rows: int, features: int, batch_size: int, runs: int) -> Result:
    script = Path(__file__).with_name("torch_epochs.py")
    return json.loads(output_of([sys.executable, script, *map(str, (rows, features, batch_size, runs))]))


def epochs(bench: Bench) -> None:
    wide, narrow = workloads.wide(bench.folder, "wide-int"), workloads.narrow(bench.folder)
    warm_rows, cold_rows = [], []
    for job, batch_size, runs in [(wide, 100, 5), (narrow, 4096, 1)]:
        sql, flags = job.sql(), ["--batch-size", str(batch_size)]
        checksum = bench.epochs(sql, job.path, *flags, "--checksum")[0]["checksum"]
        uncached = bench.typical(sql, job.path, *flags)["seconds"]
        flags.append("--shuffle")

        def cold_epoch(sql: str = sql, path: Path = job.path, flags: list[str] = flags) -> Result:
            fresh_cache(bench)
            return bench.epochs(sql, path, *flags)[0]

        cold = median(cold_epoch() for _ in range(5))["seconds"]
        if abs(bench.epochs(sql, job.path, *flags, "--checksum")[0]["checksum"] / checksum - 1) > 1e-9:
            sys.exit(f"{job.path.name}: the cached epoch has another checksum")
        processes = [bench.epochs(sql, job.path, *flags, "--epochs", "6") for _ in range(3)]
        reopened = median(process[0] for process in processes)["seconds"]
        warm = median(epoch for process in processes for epoch in process[1:])
        sizes = [int(warm["rows"]), len(job.feature_names), batch_size, runs]
        torch = torch_seconds(*sizes)

        name, ours = f"{job.path.stem}, batches of {batch_size:,}", warm["seconds"]
        loader, bare = torch["DataLoader"], torch["index_select"]
        warm_rows.append(
            [
                name,
                f"{ours:.4f}",
                f"{loader:.3f}",
                f"**{loader / ours:.1f}x**",
                f"{bare:.4f}",
                f"**{ours / bare:.2f}x**",
            ]
        )
        cold_rows.append(
            [name, f"{uncached:.3f}", f"{cold:.3f}", f"**{cold / uncached:.2f}x**", f"{reopened:.3f}"]
        )
    fresh_cache(bench)
    header = ["Workload", "colfeed, s", "DataLoader, s", "Speed-up", "`index_select`, s", "Time against it"]
    table("A shuffled epoch from a warm cache", header, warm_rows)
    header = ["Workload", "Uncached scan, s", "Building the cache, s", "Ratio", "New process, cache built, s"]
    table("The first shuffled epoch", header, cold_rows)


@contextmanager
def memory_cap(limit: int) -> Iterator[Path]:
    """The `cgroup.procs` of a new control group. Its limit counts the page cache too."""
    root = Path("/sys/fs/cgroup")
    version_2 = (root / "cgroup.controllers").exists()
    # Version 1 can nest it in this process's own group, whose limits then still hold.
    own = next(
        (line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line),
        "/",
    )
    group = (root if version_2 else root / f"memory{own}") / f"colfeed-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.max" if version_2 else "memory.limit_in_bytes")).write_text(str(limit))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def larger_than_memory(bench: Bench) -> None:
    job = workloads.ten_times(workloads.wide(bench.folder, "wide-int"))
    folder, flags = fresh_cache(bench), ["--shuffle", "--checksum", "--epochs", "2"]
    free = bench.epochs(job.sql(), job.path, *flags)
    entry = next(folder.glob("*.arrows"))
    with entry.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    size = entry.stat().st_size
    try:
        with memory_cap(size // 4) as members:
            inside = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(members)]
            lines = output_of([*inside, *bench.command(job.sql(), job.path, flags)]).splitlines()
    except OSError as cause:
        print(f"larger_than_memory is left out: it needs to make a control group ({cause})", file=sys.stderr)
        return
    finally:
        fresh_cache(bench)
    capped = [json.loads(line) for line in lines]
    if [epoch["checksum"] for epoch in capped] != [epoch["checksum"] for epoch in free]:
        sys.exit("the checksum under a memory cap differs")
    cases = [("no cap", free[1]), (f"{size / 4e6:.0f} MB", capped[1])]
    rows = (
        [cap, f"{epoch['seconds']:.2f}", f"{epoch['rows'] / epoch['seconds']:,.0f}"] for cap, epoch in cases
    )
    table(
        f"A shuffled epoch over a cache of {size / 1e6:,.0f} MB, with its checksum",
        ["Memory", "Seconds", "Rows a second"],
        rows,
    )
