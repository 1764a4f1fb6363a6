"""The benchmark's section on whole pipelines."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import parquet_files
import pipeline_files
from chart import draw
from measure import Bench, output_of, table
from pipeline_jobs import JOBS


def pipelines(bench: Bench) -> None:
    writers = [*pipeline_files.CSV_WRITERS, parquet_files.clicks_parquet, parquet_files.signals]
    folder = pipeline_files.made(bench.folder / "pipelines", writers)
    charted = {}

    def rows() -> Iterator[list[str]]:
        for name in JOBS:
            result = json.loads(
                output_of([sys.executable, Path(__file__).with_name("pipeline_run.py"), folder, name])
            )
            ours = result["seconds"].pop("colfeed")
            theirs, fastest = min((seconds, peer) for peer, seconds in result["seconds"].items())
            charted[name] = theirs / ours
            yield [
                name,
                f"{ours:.3f}",
                f"{theirs:.2f} ({fastest})",
                f"**{theirs / ours:.1f}x**",
                f"{result['serial']:.1%}",
            ]

    table("Whole pipelines", ["Job", "colfeed, s", "Fastest peer, s", "Ratio", "Serial"], rows())
    draw(bench, "Whole pipelines", charted)
