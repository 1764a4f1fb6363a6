"""The benchmark's sections on whole pipelines."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import parquet_files
import pipeline_files
from chart import draw
from measure import Bench, output_of, table
from pipeline_jobs import CSV_JOBS, FITTED_JOBS, PARQUET_JOBS


def compare(title: str, folder: Path, jobs: Iterable[str]) -> dict[str, float]:
    """Prints a table of the jobs, and returns the speed-up of each."""
    speed_ups = {}

    def rows() -> Iterator[list[str]]:
        for name in jobs:
            result = json.loads(
                output_of([sys.executable, Path(__file__).with_name("pipeline_run.py"), folder, name])
            )
            ours = result["seconds"].pop("colfeed")
            theirs, fastest = min((seconds, peer) for peer, seconds in result["seconds"].items())
            speed_ups[name] = theirs / ours
            yield [
                name,
                f"{ours:.3f}",
                f"{theirs:.2f} ({fastest})",
                f"**{theirs / ours:.1f}x**",
                f"{result['serial']:.1%}",
            ]

    table(title, ["Job", "colfeed, s", "Fastest peer, s", "Ratio", "Serial"], rows())
    return speed_ups


def pipelines(bench: Bench) -> None:
    folder = pipeline_files.made(bench.folder / "pipelines", pipeline_files.CSV_WRITERS)
    draw(bench, "Whole pipelines", compare("Whole pipelines", folder, CSV_JOBS))


def fitted_features(bench: Bench) -> None:
    folder = pipeline_files.made(bench.folder / "pipelines", pipeline_files.CSV_WRITERS)
    compare("Quantiles and target encoding", folder, FITTED_JOBS)


def parquet_pipelines(bench: Bench) -> None:
    writers = [*pipeline_files.CSV_WRITERS, parquet_files.clicks_parquet, parquet_files.signals]
    compare("Pipelines from Parquet", pipeline_files.made(bench.folder / "pipelines", writers), PARQUET_JOBS)
