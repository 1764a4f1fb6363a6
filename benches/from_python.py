"""The benchmark's section on the Python package."""

import json
import sys
from pathlib import Path

import workloads
from cached import fresh_cache, torch_seconds
from measure import ROUNDS, Bench, Result, median, output_of, table


def python(bench: Bench) -> None:
    job = workloads.wide(bench.folder, "wide-int")

    def epochs(*args: str) -> list[Result]:
        script = Path(__file__).with_name("python_epochs.py")
        lines = output_of([sys.executable, script, job.sql(), job.path, *args]).splitlines()
        return [json.loads(line) for line in lines]

    fresh_cache(bench)
    # Taking turns spreads the machine's noise over both sides.
    uncached = [(epochs("1")[0], bench.epochs(job.sql(), job.path)[0]) for _ in range(2 * ROUNDS)]
    sizes = (workloads.ROWS, len(job.feature_names), 100, 5)
    cached = [(median(epochs("6", "shuffle")[1:]), torch_seconds(*sizes)) for _ in range(ROUNDS)]
    fresh_cache(bench)
    if {ours["rows"] for ours, _ in uncached + cached} != {workloads.ROWS}:
        sys.exit("the Python package gave another number of rows")
    ours, rust = (median(side)["seconds"] for side in zip(*uncached, strict=True))
    warm, loader = (median(side) for side in zip(*cached, strict=True))
    warm_seconds, theirs = warm["seconds"], loader["DataLoader"]
    table(
        "wide-int from Python",
        ["Epoch", "Python, s", "Beside", "Its time, s", "Result"],
        [
            ["uncached", f"{ours:.3f}", "Rust", f"{rust:.3f}", f"**{ours / rust:.2f}x** the time"],
            [
                "cached and shuffled",
                f"{warm_seconds:.4f}",
                "DataLoader",
                f"{theirs:.3f}",
                f"**{theirs / warm_seconds:.1f}x** as fast",
            ],
        ],
    )
