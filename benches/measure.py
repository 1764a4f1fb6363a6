"""Runs colfeed and its peers as processes, and prints tables."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from workloads import Workload

Result = dict[str, float]
ROUNDS = 7
# A child's peak starts at its parent's, so the parent has to be a small process.
PEAK_KILOBYTES = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def median(results: Iterable[Result]) -> Result:
    results = list(results)
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def output_of(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def peer(name: str, job: Workload, runs: int) -> list[Result]:
    script = Path(__file__).with_name("peers.py")
    return json.loads(output_of([sys.executable, script, name, job.path, str(runs)]).splitlines()[-1])


@dataclass
class Bench:
    colfeed: Path
    folder: Path
    chart: Path
    # The public data sets.
    data: Path

    def command(self, sql: str, path: Path, flags: Sequence[str]) -> list[str | Path]:
        return [self.colfeed, "bench", sql, "--table", f"data={path}", "--json", *flags]

    def epochs(self, sql: str, path: Path, *flags: str) -> list[Result]:
        """A fresh process, so the first epoch includes opening the file and planning."""
        return [json.loads(line) for line in output_of(self.command(sql, path, flags)).splitlines()]

    def typical(self, sql: str, path: Path, *flags: str) -> Result:
        return median(self.epochs(sql, path, *flags)[0] for _ in range(ROUNDS))

    def peak_megabytes(self, sql: str, path: Path, *flags: str) -> float:
        command = [sys.executable, "-S", "-c", PEAK_KILOBYTES, *self.command(sql, path, flags)]
        return statistics.median(int(output_of(command)) * 1024 / 1e6 for _ in range(3))


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
