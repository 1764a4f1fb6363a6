"""The cases of check.py that need a process each: `cases.py NAME FILE DEVICE`.

With no arguments, it lists them. A case passes by exiting with 0. python/tests/test_devices.py has most of
them for a stand-in device.
"""

import gc
import struct
import subprocess
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import colfeed

import torch

SQL = "SELECT Col1 AS id, tensor(Col4 .. Col1620) AS features FROM data"
ROW_BYTES = 1617 * 4
EVERY_KIND = """
    SELECT Col1 AS id, Col1 % 2 = 0 AS flag, 'r' || Col1 AS name, one_hot(Col1 % 7, 7) AS class,
        tensor(Col1 % 200, dtype => 'float16') AS half, tensor(Col1 % 200, dtype => 'uint8') AS byte,
        history(tensor(Col1), 3, pad => -1) OVER w AS past, future(tensor(Col1), 2, pad => -2) OVER w AS next,
        ragged(range(Col1, Col1 + Col1 % 3)) AS items, ragged(range(Col1, Col1)) AS no_items,
        pad(range(Col1, Col1 + Col1 % 3), 2) AS padded, negatives(vocab(Col1 % 50), 4) AS others,
        image($picture, size => 4, crop => 'random') AS picture
    FROM data WINDOW w AS (ORDER BY Col1)"""
TRANSFERS = ("copy", "mapped", "resident")
CASES: dict[str, Callable[[Path, str], None]] = {}


def case(function: Callable[[Path, str], None]) -> None:
    CASES[function.__name__] = function


def needs(condition: bool) -> None:
    if not condition:
        sys.exit(77)


def loader(path: Path, sql: str = SQL, **settings: Any) -> colfeed.Loader:
    return colfeed.Loader(sql, {"data": path}, **settings)


def keep_busy(device: str) -> None:
    """Queues a slow kernel, so that what is queued next runs late."""
    slow = torch.ones([8 if device == "cpu" else 4096] * 2, device=device)
    slow.matmul(slow)


def pinned_bytes(which: str) -> int:
    """torch keeps freed blocks in a cache and counts them too, so that is emptied first."""
    native: Any = torch._C
    native._host_emptyCache()
    return int(torch.cuda.host_memory_stats().get(f"allocated_bytes.{which}", 0))


def contexts() -> list[int]:
    native: Any = torch._C
    return [gpu for gpu in range(torch.cuda.device_count()) if native._cuda_hasPrimaryContext(gpu)]


def write_png(path: Path) -> Path:
    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(bytes([0, *range(row, row + 240, 30)]) for row in range(8))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    return path


@case
def every_kind_of_column(path: Path, device: str) -> None:
    def plain(column: Any) -> Any:
        if isinstance(column, colfeed.Ragged):
            return [plain(part) for part in column]
        assert isinstance(column, list) or column.device == torch.device(place)
        return column if isinstance(column, list) else column.tolist()

    settings: dict[str, Any] = {"params": {"picture": write_png(path.with_name("a.png"))}, "shuffle": True}
    epochs = []
    for place, transfer in [("cpu", "copy"), *((device, transfer) for transfer in TRANSFERS)]:
        batches = loader(path, EVERY_KIND, device=place, transfer=transfer, **settings)
        epochs.append([[plain(column) for column in batch.values()] for batch in batches])
    assert all(epoch == epochs[0] for epoch in epochs)


@case
def cpu_column_copied_without_blocking(path: Path, device: str) -> None:
    batches, copies = loader(path, shuffle=True, device=device, column_devices={"id": "cpu"}), []
    for batch in batches:
        keep_busy(device)
        copies.append(batch["id"].to(device, non_blocking=True))
    assert torch.cat(copies).sort().values.tolist() == list(range(batches.rows))


@case
def map_on_the_stream_of_the_loop(path: Path, device: str) -> None:
    needs(device != "cpu")
    with torch.cuda.stream(torch.cuda.Stream(device)):
        batches, results = loader(path, device=device, map=lambda batch: batch["id"] + 1), []
        for result in batches:
            keep_busy(device)
            results.append(result - 1)
        assert torch.cat(results).tolist() == list(range(batches.rows))


@case
def dropped_loader_frees_pinned_memory(path: Path, device: str) -> None:
    needs(device != "cpu")
    for transfer in TRANSFERS:
        batches = iter(loader(path, device=device, transfer=transfer))
        next(batches)
        assert pinned_bytes("current") > 0
        del batches
        gc.collect()
        time.sleep(1)
        assert pinned_bytes("current") < 1 << 20


@case
def exit_in_mid_epoch(path: Path, device: str) -> None:
    made = f"colfeed.Loader({SQL!r}, {{'data': sys.argv[1]}}, device=sys.argv[2])"
    job = f"import colfeed, sys; batches = iter({made}); next(batches)"
    for _ in range(2 if device == "cpu" else 20):
        subprocess.run([sys.executable, "-c", job, path, device], check=True, cwd=Path(__file__).parent)


@case
def second_gpu_alone(path: Path, device: str) -> None:
    needs(device != "cpu" and torch.cuda.device_count() > 1)
    for transfer in TRANSFERS:
        for total in loader(path, device="cuda:1", transfer=transfer, map=lambda batch: batch["id"].sum()):
            total.item()
    assert contexts() == [1]


@case
def gpu_chosen_at_the_first_pass(path: Path, device: str) -> None:
    needs(device != "cpu")
    batches, last = loader(path, device="cuda"), torch.cuda.device_count() - 1
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(last)
    assert {batch["id"].device.index for batch in batches} == {last} and contexts() == [last]


@case
def shuffle_window_not_pinned(path: Path, device: str) -> None:
    needs(device != "cpu")
    for batch in loader(path, device=device, shuffle_window=15_000):
        batch["features"].sum()
    assert 0 < pinned_bytes("peak") < 15_000 * ROW_BYTES / 2


@case
def copies_queued_ahead(path: Path, device: str) -> None:
    needs(device != "cpu")
    batches = iter(loader(path, device=device, cache="memory"))
    for _ in range(5):
        next(batches)
        time.sleep(0.2)
    # The loop holds no batch, so what the GPU holds is the next two.
    assert torch.cuda.memory_allocated(device) >= 2 * 100 * ROW_BYTES


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*CASES)
    else:
        CASES[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
