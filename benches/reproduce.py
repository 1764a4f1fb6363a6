"""Trains through SQL and `colfeed train` alone, and compares with known results.

It prints the table of docs/training.md, and fails if a result falls short.
"""

import argparse
import json
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import workloads
from measure import Result, output_of, table

SQL = Path(__file__).resolve().parents[1] / "sql"
PIXELS = (
    "SELECT tensor(* EXCLUDE (label), shape => [28, 28]) / 255 AS features, label, '{0}' AS split FROM {0}"
)
PNG_FILES = """SELECT image(path, mode => 'gray') / 255 AS features, vocab(folder) AS label, split FROM (
    SELECT *, 'train' AS split FROM read_files(train) UNION ALL SELECT *, 'valid' FROM read_files(valid))"""
PARTS = {"train": "train", "valid": "t10k"}

# What was run, the figure, the bound as text, and whether the figure meets it.
Row = tuple[str, str, str, bool]


def train(colfeed: Path, query: str | Path, flags: str, *more: str | Path, **tables: Path) -> list[Result]:
    bindings = [f"--table={name}={path}" for name, path in tables.items()]
    lines = output_of([colfeed, "train", query, "--json", *flags.split(), *more, *bindings]).splitlines()
    return [json.loads(line) for line in lines]


def housing(args: argparse.Namespace) -> Iterator[Row]:
    data, fit = args.data / "housing.data", args.folder / "housing-fit.json"
    all_rows = "SELECT standardize(tensor(Col1 .. Col13), scale => 'range') FROM data"
    output_of([args.colfeed, "query", all_rows, f"--table=data={data}", "--save-fit", fit])
    flags = "--model linear --optimizer sgd --lr 0.002 --batch-size 2 --shuffle --cache memory --epochs 30"
    for statistics, more, bound in [("all rows", ["--fit", fit], 13.5), ("training rows", [], 15)]:
        loss = train(args.colfeed, SQL / "housing.sql", flags, *more, data=data)[-1]["valid_loss"]
        yield f"Housing, statistics of {statistics}", f"MSE {loss:.2f}", f"at most {bound}", loss <= bound


def adult(args: argparse.Namespace) -> Iterator[Row]:
    epochs = train(args.colfeed, SQL / "adult.sql", "--shuffle", data=args.data / "adult-test.csv")
    accuracy = epochs[-1]["valid_accuracy"]
    yield "Adult, MLP with embeddings", f"{accuracy:.2%}", "at least 85%", accuracy >= 0.85


def mnist(args: argparse.Namespace) -> Iterator[Row]:
    tables = {
        split: workloads.pixels(args.mnist, part, args.folder / f"mnist-{part}.csv").path
        for split, part in PARTS.items()
    }
    query = " UNION ALL ".join(PIXELS.format(split) for split in PARTS)
    flags = "--model cnn --optimizer adam --lr 0.001 --batch-size 128 --shuffle --cache memory --epochs 5"
    best = min(train(args.colfeed, query, flags, **tables), key=lambda epoch: epoch["valid_loss"])
    accuracy = best["valid_accuracy"]
    yield "MNIST, CNN", f"{accuracy:.2%} at epoch {best['epoch']}", "at least 98.68%", accuracy >= 0.9868


def fashion(args: argparse.Namespace) -> Iterator[Row]:
    """The two forms have their rows in different orders, so their results differ as those of two seeds do."""
    source, as_csv, as_png = workloads.FASHION_FOLDER, {}, {}
    if not source.is_dir():
        sys.exit("Fashion-MNIST needs Debian's dataset-fashion-mnist")
    for split, part in PARTS.items():
        as_csv[split] = workloads.pixels(source, part, args.folder / f"fashion-{part}.csv").path
        as_png[split] = workloads.png_files(source, part, args.folder / f"fashion-{part}")
    flags = "--model cnn --batch-size 128 --shuffle --cache memory --epochs 3"
    of_csv, of_png = (
        max(epoch["valid_accuracy"] for epoch in train(args.colfeed, query, flags, **tables))
        for query, tables in [(" UNION ALL ".join(map(PIXELS.format, PARTS)), as_csv), (PNG_FILES, as_png)]
    )
    yield (
        "Fashion-MNIST as PNG files",
        f"{of_png:.2%}",
        f"within a point of its CSV's {of_csv:.2%}",
        of_png >= of_csv - 0.01,
    )


def treebank(args: argparse.Namespace) -> Iterator[Row]:
    tables = {"train": args.data / "ptb.valid.txt", "valid": args.data / "ptb.test.txt"}
    seen, unseen = (
        [word for line in path.read_text().splitlines() for word in line.split()[4:]]
        for path in tables.values()
    )
    counts, classes = Counter(seen), len(set(tables["train"].read_text().split())) + 1
    unigram = -sum(math.log((counts[word] + 1) / (len(seen) + classes)) for word in unseen) / len(unseen)
    flags = "--model ngram --dropout 0.3 --shuffle --cache memory --epochs 2"
    loss = min(epoch["valid_loss"] for epoch in train(args.colfeed, SQL / "word_ngrams.sql", flags, **tables))
    yield (
        "Penn Treebank, 5-grams",
        f"loss {loss:.3f}",
        f"below the unigram model's {unigram:.3f}",
        loss < unigram,
    )


def waiting(args: argparse.Namespace) -> Iterator[Row]:
    data = workloads.wide(args.folder, "wide-int").path
    epoch = train(
        args.colfeed, SQL / "wide_image.sql", "--model cnn --batch-size 100 --cache off --epochs 1", data=data
    )[0]
    share = epoch["data_wait_seconds"] / epoch["seconds"]
    yield (
        "wide-int, CNN on 24 x 60, uncached",
        f"waits {share:.2%} of {epoch['seconds']:.0f} s",
        "under 2%",
        share < 0.02,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--colfeed", type=Path, required=True, help="a release build")
    parser.add_argument("--folder", type=Path, required=True, help="where generated files are kept")
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        help="has housing.data, adult-test.csv, ptb.valid.txt and ptb.test.txt",
    )
    parser.add_argument("--mnist", type=Path, required=True, help="has MNIST's four IDX files")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    rows = [row for run in (housing, adult, treebank, waiting, mnist, fashion) for row in run(args)]
    table("Known results", ["Run", "Result", "Required"], (row[:3] for row in rows))
    if short := [row[0] for row in rows if not row[3]]:
        sys.exit(f"short of the bound: {'; '.join(short)}")


if __name__ == "__main__":
    main()
