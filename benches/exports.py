"""The benchmark's sections on Parquet and the cluster."""

import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import workloads
from measure import PEAK_KILOBYTES, ROUNDS, Bench, median, output_of, table

SINK = """import polars, sys
features = [f"Col{number}" for number in range(4, 1621)]
scan = polars.scan_csv(sys.argv[1], schema={f"Col{number}": polars.Float32 for number in range(1, 1624)})
scan.select(*features, label=polars.col("Col29").cast(polars.Int64)).sink_parquet(sys.argv[2])"""


def seconds_of(command: Sequence[str | Path]) -> float:
    start = time.perf_counter()
    output_of(command)
    return time.perf_counter() - start


def export(bench: Bench, job: workloads.Workload, output: Path, *flags: str) -> list[str | Path]:
    return [
        bench.colfeed,
        "export",
        job.sql(),
        "--table",
        f"data={job.path}",
        "-o",
        output,
        "--overwrite",
        *flags,
    ]


def parquet(bench: Bench) -> None:
    job = workloads.wide(bench.folder, "wide-int")
    tensors, flat, theirs = (bench.folder / f"{name}.parquet" for name in ("tensors", "flat", "polars"))
    writers: dict[str, tuple[list[str | Path], Path]] = {
        "colfeed": (export(bench, job, tensors), tensors),
        "colfeed `--flat`": (export(bench, job, flat, "--flat"), flat),
        "Polars' `sink_parquet`": ([sys.executable, "-c", SINK, job.path, theirs], theirs),
    }
    rounds = [{name: seconds_of(command) for name, (command, _) in writers.items()} for _ in range(5)]
    seconds, size = median(rounds), {name: path.stat().st_size / 1e6 for name, (_, path) in writers.items()}
    *_, polars = writers
    rows = (
        [
            name,
            f"{seconds[name]:.2f}",
            f"**{seconds[polars] / seconds[name]:.1f}x**",
            f"{size[name]:.0f}",
            f"{size[name] / size[polars]:.2f}x",
        ]
        for name in writers
    )
    table("wide-int to Parquet, whole process", ["Writer", "Seconds", "Speed-up", "MB", "Size"], rows)

    checksum = bench.epochs(job.sql(), job.path, "--checksum")[0]["checksum"]
    reads = []
    for layout, path, sql in [
        ("tensors", tensors, "SELECT features, label FROM data"),
        ("flat", flat, "SELECT tensor(Col4 .. Col1620) AS features, label FROM data"),
    ]:
        found = {
            "colfeed": bench.epochs(sql, path, "--checksum")[0]
            | {"seconds": bench.typical(sql, path)["seconds"]}
        }
        for peer in ("pyarrow", "Polars"):
            script = Path(__file__).with_name("parquet_peers.py")
            found[peer] = json.loads(output_of([sys.executable, script, peer, path]))
        if not all(math.isclose(result["checksum"], checksum) for result in found.values()):
            sys.exit(f"{path.name}: the readers disagree: {found}")
        reads.append((layout, [result["seconds"] for result in found.values()]))
    fastest = min(min(times[1:]) for _, times in reads)
    rows = (
        [layout, *(f"{own:.3f}" for own in times), f"**{fastest / times[0]:.1f}x**"]
        for layout, times in reads
    )
    table(
        "The export to tensors",
        ["Layout", "colfeed, s", "pyarrow, s", "Polars, s", "Against their best"],
        rows,
    )

    def peak(job: workloads.Workload, *flags: str) -> str:
        command = [sys.executable, "-S", "-c", PEAK_KILOBYTES, *export(bench, job, tensors, *flags)]
        return f"{int(output_of(command)) * 1024 / 1e6:.0f}"

    jobs = (job, workloads.ten_times(job))
    rows = (
        [name, *(peak(own, *flags) for own in jobs)]
        for name, flags in [("tensors", []), ("flat", ["--flat"])]
    )
    table("Peak memory of an export", ["Layout", "wide-int, MB", "10 times as long, MB"], rows)
    for path in (tensors, flat, theirs):
        path.unlink()


def cluster(bench: Bench) -> None:
    job, output = workloads.ten_times(workloads.wide(bench.folder, "wide-int")), bench.folder / "shards"
    with ExitStack() as stack:

        def start(*args: str) -> str:
            service = subprocess.Popen([bench.colfeed, "cluster", *args], stderr=subprocess.PIPE, text=True)
            stack.enter_context(service)
            stack.callback(service.terminate)
            return service.stderr.readline() if service.stderr else ""

        if not (said := start("scheduler", "--port=0")).startswith("listening"):
            return print(f"cluster is left out: {said}", file=sys.stderr)
        url = said.split()[-1]
        for _ in range(2):
            start("executor", "--scheduler", url, "--slots=1")
        cases = {"one process": ["--shards=1"], "a scheduler and two executors": ["--cluster", url]}
        rounds = [
            {case: seconds_of(export(bench, job, output, *flags)) for case, flags in cases.items()}
            for _ in range(ROUNDS // 2)
        ]
    # The cluster wrote last, so these are its files.
    exported = bench.epochs("SELECT features, label FROM data", output, "--checksum")[0]
    scanned = bench.epochs(job.sql(), job.path, "--checksum")[0]
    if exported["rows"] != scanned["rows"] or not math.isclose(exported["checksum"], scanned["checksum"]):
        sys.exit(f"the cluster's export has {exported}, and the input {scanned}")
    shutil.rmtree(output)
    local, *_ = seconds = list(median(rounds).values())
    rows = ([case, f"{own:.1f}", f"{own / local:.2f}x"] for case, own in zip(cases, seconds, strict=True))
    table("wide-int ten times over to Parquet, all on this machine", ["Run by", "Seconds", "Time"], rows)
