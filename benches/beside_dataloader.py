"""The benchmark's sections on images and on a tokenizer, beside DataLoader's workers.

Run as a program, it times one job on both sides, and prints the result as JSON.
Usage: beside_dataloader.py JOB PATH
"""

import csv
import json
import math
import os
import random
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from measure import Bench, output_of, table

BATCH_ROWS = 64
ROUNDS = 5
COPIES = 100
TEXTS = 50_000
TOKENIZER = "distilbert/distilbert-base-uncased"
CROPS = {"center": "", "random": ", crop => 'random', flip => true"}

# colfeed's loader, a function that makes a DataLoader with some workers, and a checksum of a batch of either.
Sides = tuple[Iterable[Any], Callable[[int], Iterable[Any]], Callable[[Any], float]]


def image_sql(crop: str) -> str:
    pixels = f"image(path, size => [224, 224]{CROPS[crop]})"
    return f"SELECT {pixels} AS features, vocab(folder) AS label FROM read_files(data)"


def linked_photos(bench: Bench, copies: int) -> Path:
    """A class for each of the public photographs, with this many links to it."""
    folder = bench.folder / f"photos-{copies}"
    for photo in (bench.data / "photos").iterdir():
        (own := folder / photo.stem).mkdir(parents=True, exist_ok=True)
        if not (own / f"{copies - 1}.jpg").exists():
            shutil.copyfile(photo, own / "0.jpg")
            for at in range(1, copies):
                (own / f"{at}.jpg").hardlink_to(own / "0.jpg")
    return folder


def compared(job: str, path: Path) -> list[str]:
    ours, theirs, workers = json.loads(output_of([sys.executable, __file__, job, path]).splitlines()[-1])
    return [job, f"{ours:.2f}", f"{theirs:.2f}", str(workers), f"**{theirs / ours:.2f}x**"]


HEADER = ["Job", "colfeed, s", "DataLoader, s", "Its best workers", "Ratio"]


def images(bench: Bench) -> None:
    if not (bench.data / "photos").is_dir():
        return print("images is left out: it needs the public photographs", file=sys.stderr)
    folders = [linked_photos(bench, copies) for copies in (COPIES, 10 * COPIES)]
    table("Photographs to 224 x 224", HEADER, (compared(crop, folders[0]) for crop in CROPS))
    flags = ["--shuffle", "--batch-size", str(BATCH_ROWS)]
    peaks = [f"{bench.peak_megabytes(image_sql('random'), folder, *flags):.0f}" for folder in folders]
    table("Peak memory with images", ["MB", "With 10 times as many, MB"], [peaks])


def tokenizing(bench: Bench) -> None:
    if not (source := bench.data / "ptb.valid.txt").exists():
        return print("tokenizing is left out: it needs the Penn Treebank", file=sys.stderr)
    sentences, choices = source.read_text(encoding="utf-8").splitlines(), random.Random(0).choices
    with (path := bench.folder / "texts.csv").open("w", encoding="utf-8", newline="") as file:
        rows = ([" ".join(choices(sentences, k=3)).strip(), at % 2] for at in range(TEXTS))
        csv.writer(file).writerows([["text", "label"], *rows])
    table("A tokenizer through `map`", HEADER, [compared("tokenizer", path)])


def image_sides(crop: str, folder: str) -> Sides:
    import colfeed
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    steps = {
        "center": [transforms.Resize(224), transforms.CenterCrop(224)],
        "random": [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()],
    }
    rows = datasets.ImageFolder(folder, transforms.Compose([*steps[crop], transforms.PILToTensor()]))
    return (
        colfeed.Loader(image_sql(crop), {"data": folder}, batch_size=BATCH_ROWS, shuffle=True),
        lambda workers: DataLoader(
            rows, BATCH_ROWS, True, num_workers=workers, persistent_workers=workers > 0
        ),
        lambda batch: float((batch["features"] if isinstance(batch, dict) else batch[0]).sum()),
    )


def tokenizer_sides(path: str) -> Sides:
    """DataLoader gets its rows from a list, so it parses nothing."""
    import colfeed
    import transformers
    from torch.utils.data import DataLoader, default_collate

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)

    def tokenized(batch: dict[str, Any]) -> dict[str, Any]:
        tokens = tokenizer(batch["text"], padding=True, truncation=True, max_length=128, return_tensors="pt")
        return {**tokens, "label": batch["label"]}

    with open(path, encoding="utf-8", newline="") as file:
        rows: Any = [{"text": row["text"], "label": int(row["label"])} for row in csv.DictReader(file)]
    return (
        colfeed.Loader("FROM data", {"data": path}, batch_size=BATCH_ROWS, shuffle=True, map=tokenized),
        lambda workers: DataLoader(
            rows,
            BATCH_ROWS,
            True,
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=lambda own: tokenized(default_collate(own)),
        ),
        lambda batch: float(batch["input_ids"].sum()),
    )


def seconds_of(loader: Iterable[Any]) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def main(job: str, path: str) -> None:
    ours, data_loader, checksum = image_sides(job, path) if job in CROPS else tokenizer_sides(path)
    cores = len(os.sched_getaffinity(0))
    # The workers are forked before this process has used the tokenizer's threads, and then kept.
    peers = {workers: data_loader(workers) for workers in (cores, cores + 1, 2 * cores, 0)}
    sums = [sum(map(checksum, loader)) for loader in [*peers.values(), ours]]
    if not all(math.isclose(own, sums[0], rel_tol=0.02 if job == "random" else 0.002) for own in sums):
        sys.exit(f"the checksums disagree: {sums}")
    best = min(peers, key=lambda workers: min(seconds_of(peers[workers]) for _ in range(2)))
    rounds = [(seconds_of(ours), seconds_of(peers[best])) for _ in range(ROUNDS)]
    print(json.dumps([*map(statistics.median, zip(*rounds, strict=True)), best]))


if __name__ == "__main__":
    main(*sys.argv[1:])
