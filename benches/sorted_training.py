"""The benchmark's section on how well a model learns from a sorted table, with each kind of shuffle."""

import sys
from pathlib import Path
from typing import Any

import colfeed
import polars as pl
import workloads
from measure import Bench, table

import torch

SQL = "SELECT tensor(* EXCLUDE (label)) / 255 AS features, label FROM data"
EPOCHS = 5
SEEDS = range(3)
# A tenth of the training rows.
BUFFER_ROWS = 6000


def accuracy(train: Path, test: Path, seed: int, shuffle: dict[str, Any]) -> float:
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    loader = colfeed.Loader(SQL, {"data": train}, batch_size=128, seed=seed, **shuffle)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(batch["features"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()
    (unseen,) = colfeed.Loader(SQL, {"data": test}, batch_size=10_000)
    return float((net(unseen["features"]).argmax(1) == unseen["label"]).float().mean())


def sorted_training(bench: Bench) -> None:
    if not (fashion := workloads.fashion(bench.folder)):
        print("sorted_training is left out: it needs Debian's dataset-fashion-mnist", file=sys.stderr)
        return
    train = bench.folder / "fashion-sorted.parquet"
    rows = pl.read_csv(fashion.path).sort("label", maintain_order=True)
    rows.write_parquet(train, row_group_size=len(rows))
    test = workloads.pixels(workloads.FASHION_FOLDER, "t10k", bench.folder / "fashion-test.csv").path
    shuffles: dict[str, dict[str, Any]] = {
        "global": {"shuffle": True, "cache": "memory"},
        "blocks": {"shuffle_blocks": BUFFER_ROWS},
        "window": {"shuffle_window": BUFFER_ROWS},
    }
    table(
        "Test accuracy on Fashion-MNIST, sorted by label",
        ["Shuffle", *(f"Seed {seed}" for seed in SEEDS)],
        (
            [name, *(f"{accuracy(train, test, seed, shuffle):.2%}" for seed in SEEDS)]
            for name, shuffle in shuffles.items()
        ),
    )
