"""The Python half of check.py. It does what probe.rs does, and also times PyTorch's DataLoader."""

import json
import statistics
import sys
import timeit
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import colfeed
from torch.utils.data import DataLoader, TensorDataset

import torch

SQL = "SELECT tensor(Col4 .. Col1620) AS features, tensor(Col1) AS label FROM data"
Batches = Iterable[dict[str, torch.Tensor]]


def finish_queued_work(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def median_seconds(device: str, batches: Callable[[], Batches], step: Callable[[Any], object]) -> float:
    def epoch() -> None:
        for batch in batches():
            step(batch)
        finish_queued_work(device)

    return statistics.median(timeit.repeat(epoch, number=1, repeat=6)[1:])


def check(on_cpu: colfeed.Loader, loader: colfeed.Loader, device: str) -> list[bool]:
    expected = [batch["features"] for batch in on_cpu]
    kept, copies = [batch["features"] for batch in loader], []
    slow = torch.ones([8 if device == "cpu" else 4096] * 2, device=device)
    loader.set_epoch(0)
    for batch in loader:
        slow.matmul(slow)
        copies.append(batch["features"] * 1.0)
    return [
        all(
            own.device == slow.device and own.cpu().equal(right)
            for own, right in zip(found, expected, strict=True)
        )
        for found in (kept, copies)
    ]


def soak(loader: colfeed.Loader, device: str, batches: int) -> None:
    for count in (batches // 4, batches):
        for _ in range(-(-count // len(loader))):
            for batch in loader:
                batch["features"].sum()
        finish_queued_work(device)
        print(json.dumps({"pause": True}), flush=True)
        input()


def time(batches: Callable[[], Batches], steps: int, device: str) -> dict[str, float]:
    layers = [torch.nn.Linear(1617, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)]
    net = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(net.parameters(), 1e-4)

    def step(batch: dict[str, torch.Tensor]) -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(batch["features"]), batch["label"]).backward()
        optimizer.step()

    ready = {"features": torch.ones(100, 1617, device=device), "label": torch.ones(100, 1, device=device)}
    return {
        "read": median_seconds(device, batches, lambda batch: batch["features"].sum()),
        "fed": median_seconds(device, batches, step),
        "alone": median_seconds(device, lambda: [ready] * steps, step),
    }


def time_data_loader(path: str, device: str) -> dict[str, float]:
    (whole,) = colfeed.Loader(SQL, {"data": path}, batch_size=10**6)
    loader = DataLoader(TensorDataset(*whole.values()), 100, shuffle=True, pin_memory=device != "cpu")

    def batches() -> Iterator[dict[str, torch.Tensor]]:
        for batch in loader:
            yield {
                name: tensor.to(device, non_blocking=True) for name, tensor in zip(whole, batch, strict=True)
            }

    return time(batches, len(loader), device)


def main() -> None:
    path, device, transfer, batches = sys.argv[1:]
    if transfer == "DataLoader":
        return print(json.dumps(time_data_loader(path, device)))
    on_device: dict[str, Any] = {"device": device, "transfer": transfer}
    right = []
    for shuffle in (False, True):
        loader = colfeed.Loader(SQL, {"data": path}, shuffle=shuffle, **on_device)
        right.append(check(colfeed.Loader(SQL, {"data": path}, shuffle=shuffle), loader, device))
        soak(loader, device, int(batches))
    kept, dropped = map(all, zip(*right, strict=True))
    print(json.dumps({"kept": kept, "dropped": dropped} | time(lambda: loader, len(loader), device)))


if __name__ == "__main__":
    main()
