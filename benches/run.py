"""The benchmark. It prints the tables of docs/performance.md, and fails if checksums disagree."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import workloads
from beside_dataloader import images, tokenizing
from cached import epochs, larger_than_memory
from chart import draw
from exports import cluster, parquet
from from_python import python
from lakehouse import blocks, bucket, pruning
from measure import ROUNDS, Bench, Result, median, peer, table
from peers import PEERS, peers_for
from pipelines import fitted_features, parquet_pipelines, pipelines
from sequences import sequences
from serving import serving
from sorted_training import sorted_training
from text_formats import quoting, text_formats
from workloads import Workload

# Keeps about half of wide-int's rows.
WHERE = "WHERE Col2 > 1000"
# A first pass can take twice as long as later ones. Only a peer further behind is not timed again.
CONTENDER = 3


def best_of_peers(job: Workload, ours: Result) -> dict[str, Result]:
    results = {name: peer(name, job, 0)[0] for name in peers_for(job)}
    for name, result in results.items():
        # pandas and tf.data do not round every decimal correctly, so the last digits may differ.
        if result["rows"] != ours["rows"] or not math.isclose(
            result["checksum"], ours["checksum"], rel_tol=1e-6
        ):
            sys.exit(f"{job.path.name}: {name} got {result}, and colfeed {ours}")
    keys = ("seconds", "first_batch_seconds")
    best = {key: min(result[key] for result in results.values()) for key in keys}
    contenders = [name for name in results if any(results[name][key] < CONTENDER * best[key] for key in keys)]
    return results | {name: median(peer(name, job, 3)) for name in contenders}


def plain_read_seconds(path: Path) -> float:
    buffer, start = bytearray(512 << 10), time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start


def scan(bench: Bench) -> None:
    jobs = [workloads.wide(bench.folder, name) for name in workloads.WIDE_VALUES]
    if fashion := workloads.fashion(bench.folder):
        jobs.append(fashion)
    else:
        print("fashion is left out: it needs Debian's dataset-fashion-mnist", file=sys.stderr)
    totals, firsts, all_peers, charted = [], [], [], {}
    for job in [*jobs, workloads.mixed(bench.folder)]:
        name, megabytes = job.path.stem, job.path.stat().st_size / 1e6
        flags = ["--batch-size", str(job.batch_size)]
        peers = best_of_peers(job, bench.epochs(job.sql(), job.path, *flags, "--checksum")[0])
        fastest = min(peers, key=lambda reader: peers[reader]["seconds"])
        # The machine's speed drifts over minutes, so what is compared takes turns.
        rounds = [
            (
                peer(fastest, job, 2)[1],
                bench.epochs(job.sql(), job.path, *flags)[0],
                bench.epochs(job.sql(), job.path, *flags, "--threads", "1")[0],
                {"seconds": plain_read_seconds(job.path)},
            )
            for _ in range(5)
        ]
        rival, ours, alone, plain = map(median, zip(*rounds, strict=True))
        seconds, theirs, read = ours["seconds"], rival["seconds"], plain["seconds"]
        charted[name] = theirs / seconds
        ratios = [
            f"**{theirs / seconds:.1f}x**",
            f"{read / seconds:.0%}",
            f"{alone['seconds'] / seconds:.2f}x",
        ]
        totals.append([name, f"{megabytes:.0f}", f"{seconds:.3f}", f"{theirs:.2f} ({fastest})", *ratios])
        all_peers.append([name, *(f"{peers[own]['seconds']:.2f}" if own in peers else "" for own in PEERS)])

        theirs, quickest = min((result["first_batch_seconds"], name) for name, result in peers.items())
        filtered = (
            [(f"{name}, `{WHERE}`", bench.typical(job.sql(WHERE), job.path))] if name == "wide-int" else []
        )
        for title, result in [(name, ours), *filtered]:
            first = result["first_batch_seconds"]
            firsts.append(
                [title, f"{first * 1e3:.0f}", f"{theirs * 1e3:.0f} ({quickest})", f"{theirs / first:.1f}x"]
            )
    header = [
        "Workload",
        "MB",
        "colfeed, s",
        "Fastest peer, s",
        "Ratio",
        "Share of plain read",
        "Gain from threads",
    ]
    draw(bench, "Bare scans", charted)
    table("CSV to batches", header, totals)
    table("Every peer, in seconds", ["Workload", *PEERS], all_peers)
    table("First batch", ["Workload", "colfeed, ms", "Quickest peer, ms", "Ratio"], firsts)


def memory(bench: Bench) -> None:
    job = workloads.wide(bench.folder, "wide-int")
    idle = bench.peak_megabytes("SELECT 1 AS features", job.path)
    paths = [job.path, workloads.ten_times(job).path]
    cases = [
        ("file order", "", []),
        (f"`{WHERE}`", WHERE, []),
        ("window of 10,000", "", ["--shuffle-window", "10000"]),
    ]
    rows = (
        [title, *(f"{bench.peak_megabytes(job.sql(tail), path, *flags) - idle:.0f}" for path in paths)]
        for title, tail, flags in cases
    )
    table(
        f"Peak memory above the idle process ({idle:.0f} MB)",
        ["Case", "wide-int, MB", "10 times as long, MB"],
        rows,
    )


def dialects(bench: Bench) -> None:
    jobs = workloads.dialects(bench.folder)
    # An integer label must not be missing, and the form with gaps has them in every column.
    sql = "SELECT tensor(Col4 .. Col1620) AS features, coalesce(Col29, 0) AS label FROM data"
    sums = {
        form: bench.epochs(sql, job.path, "--checksum")[0]["checksum"]
        for form, job in jobs.items()
        if "missing" not in form
    }
    if len(set(sums.values())) != 1:
        sys.exit(f"the dialects disagree: {sums}")
    # Taking turns spreads the machine's noise over all of them.
    rounds = [{form: bench.epochs(sql, job.path)[0] for form, job in jobs.items()} for _ in range(ROUNDS)]
    cost = {
        form: median(one[form] for one in rounds)["seconds"] / job.path.stat().st_size
        for form, job in jobs.items()
    }
    rows = ([form, f"{cost[form] * 1e9:.2f}", f"{cost[form] / cost['clean']:.2f}x"] for form in jobs)
    table("Dialects of wide-int", ["Form", "ns a byte", "Against clean"], rows)


def fitting(bench: Bench) -> None:
    job, fit = workloads.wide(bench.folder, "wide-int"), str(bench.folder / "fit.json")
    sql = "SELECT standardize(tensor(Col4 .. Col1620)) AS features, Col29 AS label FROM data"
    bench.epochs(sql, job.path, "--save-fit", fit)
    cases = {"plain scan": [job.sql()], "fit and one epoch": [sql], "with a saved fit": [sql, "--fit", fit]}
    rounds = [
        {case: bench.epochs(sql, job.path, *flags)[0] for case, (sql, *flags) in cases.items()}
        for _ in range(ROUNDS)
    ]
    seconds = {case: median(one[case] for one in rounds)["seconds"] for case in cases}
    rows = ([case, f"{time:.3f}", f"{time / seconds['plain scan']:.2f}x"] for case, time in seconds.items())
    table("`standardize` on wide-int", ["Case", "Seconds", "Against the plain scan"], rows)


def planning(bench: Bench) -> None:
    def rows() -> Iterator[list[str]]:
        for columns in (1_000, 10_000, 100_000):
            path = workloads.three_rows(bench.folder, columns)
            queries = [
                f"SELECT {features} AS features FROM data"
                for features in ("tensor(*)", "standardize(tensor(*))")
            ]
            yield [
                f"{columns:,}",
                *(f"{bench.typical(sql, path)['first_batch_seconds'] * 1e3:.0f}" for sql in queries),
            ]

    table(
        "Time to the first batch of three rows",
        ["Columns", "`tensor(*)`, ms", "`standardize(tensor(*))`, ms"],
        rows(),
    )


SECTIONS: dict[str, Callable[[Bench], None]] = {
    section.__name__: section
    for section in (
        pipelines,
        scan,
        memory,
        dialects,
        quoting,
        text_formats,
        sequences,
        fitting,
        fitted_features,
        serving,
        images,
        tokenizing,
        planning,
        epochs,
        larger_than_memory,
        python,
        parquet,
        parquet_pipelines,
        pruning,
        blocks,
        sorted_training,
        bucket,
        cluster,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--colfeed", type=Path, required=True, help="a release build")
    parser.add_argument("--folder", type=Path, required=True, help="where the workloads are kept")
    parser.add_argument("--data", type=Path, required=True, help="the public data sets")
    parser.add_argument("--chart", type=Path, required=True, help="where the README's chart is drawn")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; the default is all")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.sections or SECTIONS:
        SECTIONS[name](Bench(args.colfeed, args.folder, args.chart, args.data))


if __name__ == "__main__":
    main()
