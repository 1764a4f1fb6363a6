"""The benchmark's sections on quoted text, JSON Lines and LIBSVM."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import colfeed
import numpy as np
import polars as pl
from measure import ROUNDS, Bench, median, table
from sklearn.datasets import load_svmlight_file
from workloads import made

BATCH_ROWS = 4096
FEATURES = [f"f{number}" for number in range(30)]
SPARSE_WIDTH = 300


def reviews(folder: Path, form: str, spell: Callable[[str], str], delimiter: str = ",") -> Path:
    """2 million rows of a label, 8 numbers, a category and a sentence. A tenth have a quoted word."""

    def content() -> Iterator[bytes]:
        yield delimiter.join(["label", *FEATURES[:8], "kind", "text\n"]).encode()
        random = np.random.default_rng(7)
        words = ["".join(random.choice(list("etaoinshr"), size)) for size in random.integers(2, 9, 5000)]
        lines = []
        for _ in range(100_000):
            sentence = [words[at] for at in random.integers(0, len(words), random.integers(3, 15))]
            if random.random() < 0.1:
                sentence[1] = f'"{sentence[1]}"'
            numbers = [random.integers(0, 2), *random.normal(0, 100, 8).round(2)]
            cells = [*map(str, numbers), words[random.integers(0, 50)], spell(" ".join(sentence))]
            lines.append(delimiter.join(cells) + "\n")
        yield from ["".join(lines).encode()] * 20

    return made(folder / f"reviews-{form}.csv", content).path


def quoting(bench: Bench) -> None:
    def quoted(quote: str, inner: str) -> Callable[[str], str]:
        return lambda text: quote + text.replace('"', inner) + quote

    folder = bench.folder
    forms = {
        "clean, with no quotes at all": (reviews(folder, "clean", lambda text: text.replace('"', "_")), ""),
        "doubled quotes": (reviews(folder, "doubled", quoted('"', '""')), ""),
        "a backslash before a quote": (reviews(folder, "escaped", quoted('"', '\\"')), ""),
        "`quote => ''''`": (reviews(folder, "single", quoted("'", "''")), ", quote => ''''"),
        "`quote => ''`": (reviews(folder, "unquoted", str), ", quote => ''"),
        "`delim => '::'`": (reviews(folder, "colons", lambda text: text.replace('"', "_"), "::"), ""),
    }

    def run(path: Path, options: str) -> dict[str, float]:
        columns = "tensor(f0 .. f7) AS features, hash_bucket(kind, 100) AS kind, text, label"
        sql = f"SELECT {columns} FROM read_csv(data{options})"
        return bench.epochs(sql, path, f"--batch-size={BATCH_ROWS}")[0]

    # Taking turns spreads the machine's noise over all of them.
    rounds = [[run(*form) for form in forms.values()] for _ in range(ROUNDS)]
    seconds = [median(results)["seconds"] for results in zip(*rounds, strict=True)]
    rows = (
        [form, f"{own:.3f}", f"{own / seconds[0]:.2f}x"] for form, own in zip(forms, seconds, strict=True)
    )
    table("Quoting of reviews", ["Form", "Seconds", "Against clean"], rows)


def json_lines(path: Path, rows: int, record: Callable[[np.random.Generator], dict[str, object]]) -> Path:
    random = np.random.default_rng(7)
    return made(path, lambda: (json.dumps(record(random)).encode() + b"\n" for _ in range(rows))).path


def flat_record(random: np.random.Generator) -> dict[str, object]:
    values = [*random.normal(0, 100, 20).round(4).tolist(), *random.integers(0, 1000, 10).tolist()]
    return {
        "label": int(random.integers(0, 2)),
        "note": "not read",
        **dict(zip(FEATURES, values, strict=True)),
    }


def embedding_record(random: np.random.Generator) -> dict[str, object]:
    return {"label": int(random.integers(0, 2)), "embedding": random.normal(0, 1, 128).round(6).tolist()}


def sparse_rows(path: Path) -> Path:
    def content() -> Iterator[bytes]:
        random = np.random.default_rng(7)
        for _ in range(300_000):
            indices = np.flatnonzero(random.random(SPARSE_WIDTH) < 0.1) + 1
            entries = map("{}:{}".format, indices, random.normal(0, 1, len(indices)).round(5))
            yield f"{random.integers(0, 2)} {' '.join(entries)}\n".encode()

    return made(path, content).path


Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def ours(sql: str, path: Path) -> Batches:
    loader = colfeed.Loader(sql, {"data": path}, batch_size=BATCH_ROWS, format="numpy", cache="off")
    return ((batch["features"], batch["label"]) for batch in loader)


def polars_batches(path: Path, features: pl.Expr) -> Batches:
    frame = pl.scan_ndjson(path).select(features, "label").collect(engine="streaming")
    for part in frame.iter_slices(BATCH_ROWS):
        columns = part.drop("label")
        values = columns.to_series().to_numpy() if columns.width == 1 else columns.to_numpy(order="c")
        yield values, part["label"].to_numpy()


def scikit_learn_batches(path: Path) -> Batches:
    features, labels = load_svmlight_file(path, dtype=np.float32)
    for start in range(0, len(labels), BATCH_ROWS):
        yield features[start : start + BATCH_ROWS].toarray(), labels[start : start + BATCH_ROWS]


def compared(path: Path, sql: str, peer: str, theirs: Callable[[], Batches]) -> list[str]:
    def checksum(batches: Batches) -> float:
        return sum(float(features.sum(dtype=np.float64) + labels.sum()) for features, labels in batches)

    def seconds_of(make: Callable[[], Batches]) -> float:
        start = time.perf_counter()
        for _ in make():
            pass
        return time.perf_counter() - start

    if not np.isclose(checksum(ours(sql, path)), checksum(theirs()), rtol=1e-6):
        sys.exit(f"{path.name}: colfeed and {peer} disagree")
    rounds = [(seconds_of(lambda: ours(sql, path)), seconds_of(theirs)) for _ in range(ROUNDS)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    size = f"{path.stat().st_size / 1e6:.0f}"
    return [path.name, size, f"{own:.2f}", f"{other:.2f} ({peer})", f"**{other / own:.1f}x**"]


def text_formats(bench: Bench) -> None:
    flat = json_lines(bench.folder / "flat.jsonl", 400_000, flat_record)
    embeddings = json_lines(bench.folder / "embeddings.jsonl", 150_000, embedding_record)
    sparse = sparse_rows(bench.folder / "sparse.libsvm")
    as_array = pl.col("embedding").cast(pl.Array(pl.Float32, 128))
    rows = [
        compared(
            flat,
            "SELECT tensor(f0 .. f29) AS features, label FROM data",
            "Polars",
            lambda: polars_batches(flat, pl.col(FEATURES).cast(pl.Float32)),
        ),
        compared(
            embeddings,
            "SELECT tensor(embedding) AS features, label FROM data",
            "Polars",
            lambda: polars_batches(embeddings, as_array),
        ),
        compared(
            sparse, "SELECT * FROM read_libsvm(data)", "scikit-learn", lambda: scikit_learn_batches(sparse)
        ),
    ]
    table("JSON Lines and LIBSVM to batches", ["File", "MB", "colfeed, s", "Peer, s", "Ratio"], rows)
