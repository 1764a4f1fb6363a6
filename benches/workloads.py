"""The benchmark's files. Each is made once, from a fixed seed."""

import gzip
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

ROWS = 30_000
ROWS_AT_ONCE = 5_000
WIDE_NAMES = [f"Col{number}" for number in range(1, 1624)]
FASHION_NAMES = ["label"] + [f"pixel{number}" for number in range(1, 785)]
NARROW_NAMES = ["label"] + [f"x{number}" for number in range(1, 17)]
MIXED_NAMES = (
    ["label"] + [f"I{number}" for number in range(1, 14)] + [f"C{number}" for number in range(1, 27)]
)
BUCKETS = 1_000_000
FASHION_FOLDER = Path("/usr/share/datasets/fashion-mnist")

Shape = tuple[int, int]
WIDE_VALUES: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    # Lengths from 1 to 6 in random order, which no branch predictor can follow.
    "wide-int": lambda random, shape: np.power(10, random.uniform(0, 6, shape)).astype(np.int64),
    "wide-decimal": lambda random, shape: random.normal(0, 100, shape).round(4),
    # Every digit of a float64.
    "wide-repr": lambda random, shape: random.normal(0, 1, shape),
}


@dataclass(frozen=True)
class Workload:
    path: Path
    names: list[str]
    features: slice
    label: str
    texts: slice = field(default_factory=lambda: slice(0))
    batch_size: int = 100

    @staticmethod
    def at(path: Path) -> "Workload":
        if path.stem == "narrow":
            return Workload(path, NARROW_NAMES, slice(1, 17), "label")
        if path.stem == "mixed":
            return Workload(path, MIXED_NAMES, slice(1, 14), "label", slice(14, 40), 4096)
        if path.stem == "fashion":
            return Workload(path, FASHION_NAMES, slice(1, 785), "label")
        return Workload(path, WIDE_NAMES, slice(3, 1620), "Col29")

    @property
    def feature_names(self) -> list[str]:
        return self.names[self.features]

    @property
    def used_names(self) -> list[str]:
        return self.feature_names if self.label in self.feature_names else [self.label, *self.feature_names]

    def sql(self, tail: str = "") -> str:
        first, *_, last = self.feature_names
        texts = self.names[self.texts]
        hashed = f"hash_bucket({texts[0]} .. {texts[-1]}, {BUCKETS}) AS ids, " if texts else ""
        return f"SELECT tensor({first} .. {last}) AS features, {hashed}{self.label} AS label FROM data {tail}"


def made(path: Path, content: Callable[[], Iterator[bytes]]) -> Workload:
    if not path.exists():
        partial = path.with_suffix(".partial")
        with partial.open("wb") as out:
            out.writelines(content())
        partial.rename(path)
    return Workload.at(path)


def as_csv(names: list[str], blocks: Iterator[np.ndarray], missing: float = 0) -> Iterator[bytes]:
    yield ",".join(names).encode() + b"\n"
    random = np.random.default_rng(1)
    for block in blocks:
        gaps = random.random(block.T.shape) < missing
        columns = [pa.array(values, mask=mask) for values, mask in zip(block.T.copy(), gaps, strict=True)]
        sink = pa.BufferOutputStream()
        csv.write_csv(pa.table(columns, names), sink, csv.WriteOptions(include_header=False))
        yield sink.getvalue().to_pybytes()


def wide_blocks(name: str) -> Iterator[np.ndarray]:
    random = np.random.default_rng(7)
    for _ in range(ROWS // ROWS_AT_ONCE):
        yield WIDE_VALUES[name](random, (ROWS_AT_ONCE, len(WIDE_NAMES)))


def wide(folder: Path, name: str) -> Workload:
    return made(folder / f"{name}.csv", lambda: as_csv(WIDE_NAMES, wide_blocks(name)))


def narrow(folder: Path) -> Workload:
    """10 million rows of a label and 16 features, all below 1,000."""
    random = np.random.default_rng(7)
    blocks = (random.integers(0, 1000, (500_000, len(NARROW_NAMES))) for _ in range(20))
    return made(folder / "narrow.csv", lambda: as_csv(NARROW_NAMES, blocks))


def mixed(folder: Path) -> Workload:
    """Shaped like a click log: 5 million rows of a label, 13 counts, and 26 hashes of 8 hex digits."""

    def content() -> Iterator[bytes]:
        yield ",".join(MIXED_NAMES).encode() + b"\n"
        random, rows = np.random.default_rng(7), 250_000
        hashes = pa.array([f"{value:08x}" for value in random.integers(0, 2**32, 100_000)])
        for _ in range(20):
            counts = [np.power(10, random.uniform(0, 1 + at % 4, rows)).astype(np.int64) for at in range(13)]
            texts = [hashes.take(random.integers(0, 10 ** (1 + at % 5), rows)) for at in range(26)]
            sink, options = (
                pa.BufferOutputStream(),
                csv.WriteOptions(include_header=False, quoting_style="none"),
            )
            csv.write_csv(
                pa.table([random.integers(0, 2, rows), *counts, *texts], MIXED_NAMES), sink, options
            )
            yield sink.getvalue().to_pybytes()

    return made(folder / "mixed.csv", content)


def labelled_pixels(source: Path, part: str) -> np.ndarray:
    """Rows of a label and pixels, from MNIST-like IDX files of `part` in `source`, which may be gzipped."""

    def idx(name: str, header_bytes: int) -> np.ndarray:
        file = source / f"{part}-{name}-ubyte"
        content = (
            file.read_bytes() if file.exists() else gzip.decompress(file.with_suffix(".gz").read_bytes())
        )
        return np.frombuffer(content[header_bytes:], np.uint8)

    labels = idx("labels-idx1", 8)[:, None]
    return np.hstack([labels, idx("images-idx3", 16).reshape(len(labels), -1)])


def pixels(source: Path, part: str, path: Path) -> Workload:
    def content() -> Iterator[bytes]:
        table = labelled_pixels(source, part)
        return as_csv(FASHION_NAMES, iter(np.split(table, len(table) // ROWS_AT_ONCE)))

    return made(path, content)


def png_files(source: Path, part: str, folder: Path) -> Path:
    """The images of `labelled_pixels`, in a folder for each class."""
    from PIL import Image

    for at, row in enumerate(labelled_pixels(source, part)):
        (folder / str(row[0])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(row[1:].reshape(28, 28)).save(folder / f"{row[0]}/{at:05}.png")
    return folder


def fashion(folder: Path) -> Workload | None:
    """Fashion-MNIST's training set (Xiao, Rasul and Vollgraf), from Debian's dataset-fashion-mnist."""
    return pixels(FASHION_FOLDER, "train", folder / "fashion.csv") if FASHION_FOLDER.is_dir() else None


def rewritten(source: Workload, suffix: str, change: Callable[[bytes], bytes]) -> Workload:
    """`source` with each line changed. `change` gets it without its line end."""

    def content() -> Iterator[bytes]:
        with source.path.open("rb") as lines:
            yield from (change(line.rstrip(b"\n")) + b"\n" for line in lines)

    return made(source.path.with_stem(f"{source.path.stem}-{suffix}"), content)


def dialects(folder: Path) -> dict[str, Workload]:
    """wide-int as people save it."""
    clean = wide(folder, "wide-int")
    return {
        "clean": clean,
        "CRLF": rewritten(clean, "crlf", lambda line: line + b"\r"),
        "semicolon": rewritten(clean, "semicolon", lambda line: line.replace(b",", b";")),
        "tab": rewritten(clean, "tab", lambda line: line.replace(b",", b"\t")),
        "all quoted": rewritten(clean, "quoted", lambda line: b'"' + line.replace(b",", b'","') + b'"'),
        "5% missing": made(
            folder / "wide-int-missing.csv", lambda: as_csv(WIDE_NAMES, wide_blocks("wide-int"), 0.05)
        ),
    }


def ten_times(source: Workload) -> Workload:
    def content() -> Iterator[bytes]:
        header, rows = source.path.read_bytes().split(b"\n", 1)
        return iter([header + b"\n"] + [rows] * 10)

    return made(source.path.with_stem(f"{source.path.stem}-10x"), content)


def three_rows(folder: Path, columns: int) -> Path:
    lines = [[f"c{at}" for at in range(columns)]] + [
        [str(at + row) for at in range(columns)] for row in range(3)
    ]
    return made(
        folder / f"columns-{columns}.csv", lambda: (",".join(line).encode() + b"\n" for line in lines)
    ).path
