"""Times one job of the pipeline benchmark on every side, and prints the result as JSON.

Usage: pipeline_run.py FOLDER JOB
"""

import json
import math
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import colfeed
import numpy as np
from pipeline_jobs import BATCH_ROWS, JOBS, Batches, Job

ROUNDS = 5


def loader_for(job: Job) -> colfeed.Loader:
    return colfeed.Loader(job.sql, batch_size=BATCH_ROWS, format="numpy", cache="off")


def checksum(batches: Batches) -> tuple[int, float]:
    sums = [
        (len(arrays[0]), sum(np.nansum(np.abs(own), dtype=float) for own in arrays)) for arrays in batches
    ]
    return sum(rows for rows, _ in sums), sum(total for _, total in sums)


def seconds_of(side: Callable[[], Batches]) -> float:
    start = time.perf_counter()
    for _ in side():
        pass
    return time.perf_counter() - start


def worker_seconds() -> dict[str, float]:
    """The CPU time of each of colfeed's workers that is alive, by its thread's id."""
    threads = Path("/proc/self/task").iterdir()
    workers = [
        own for own in threads if (own / "comm").read_text().strip().removeprefix("colfeed-").isdigit()
    ]
    return {own.name: int((own / "schedstat").read_text().split()[0]) / 1e9 for own in workers}


def serial_share(job: Job) -> float:
    """The share of the job's CPU time that only one thread could spend.

    For planning and fitting, that is taken to be all that is not spent on a worker.
    """
    # The threads of earlier runs must have ended.
    time.sleep(0.2)
    start = time.process_time()
    loader = loader_for(job)
    before_epoch = time.process_time() - start
    time.sleep(0.2)
    on_workers = sum(worker_seconds().values())
    start = time.process_time()
    for _ in loader:
        pass
    return (before_epoch - on_workers + loader.stats.serial) / (before_epoch + time.process_time() - start)


def main(folder: str, name: str) -> None:
    os.chdir(folder)
    warnings.simplefilter("ignore", colfeed.ColfeedWarning)
    job = JOBS[name]
    sides = {"colfeed": lambda: (list(batch.values()) for batch in loader_for(job))} | job.peers
    rows, total = checksum(sides["colfeed"]())
    serial = statistics.median(serial_share(job) for _ in range(ROUNDS))
    for peer, side in job.peers.items():
        own_rows, own_total = checksum(side())
        if own_rows != rows or not math.isclose(own_total, total, rel_tol=job.tolerance):
            sys.exit(f"{peer} got {own_rows} rows with the sum {own_total}, and colfeed {rows} with {total}")
    # The machine's speed drifts, so the sides take turns.
    rounds = [{who: seconds_of(side) for who, side in sides.items()} for _ in range(ROUNDS)]
    seconds = {who: statistics.median(own[who] for own in rounds) for who in sides}
    print(json.dumps({"seconds": seconds, "serial": serial}))


if __name__ == "__main__":
    main(*sys.argv[1:])
