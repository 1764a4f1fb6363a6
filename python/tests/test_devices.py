"""The way of a batch to a GPU, on the stand-in of stand_in_device.py. benches/gpu checks it on a real one."""

import gc
import time
from pathlib import Path

import colfeed
import pytest
from PIL import Image
from stand_in_device import StandIn
from support import ROOT, counter, counting, python, wait_for, write

import torch

TRANSFERS = ["copy", "mapped", "resident"]
ROWS = 60_000
EVERY_KIND = """
    SELECT id, tensor(a, b) AS features, b = 0 AS flag, 'r' || id AS name, one_hot(b, 7) AS class,
        history(tensor(id), 3, pad => -1) OVER (ORDER BY id) AS past,
        ragged(range(id, id + id % 3)) AS items, ragged(range(id, id)) AS no_items,
        image((id % 5) || '.png', size => 4) AS picture, negatives(vocab(b), 2) AS others
    FROM t"""


@pytest.fixture
def cuda(monkeypatch):
    yield StandIn(monkeypatch.setattr)
    # What a test has left over must call the stand-in when it is dropped, and not the real torch.
    gc.collect()


def plain(column):
    if isinstance(column, colfeed.Ragged):
        return [plain(part) for part in column]
    return column if isinstance(column, list) else column.cpu().tolist()


def features_of(ids):
    return [[2 * id, id % 7] for id in ids]


@pytest.mark.parametrize("transfer", TRANSFERS)
@pytest.mark.parametrize("order", [{}, {"shuffle": True}, {"shuffle_window": 700}])
def test_every_kind_of_column_arrives_as_on_the_cpu(cuda, monkeypatch, transfer, order):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 333)
    for shade in range(5):
        Image.new("RGB", (6, 6), (shade, 50, 60)).save(f"{shade}.png")
    tables, places = {"t": counting(3000)}, {"flag": "cpu", "past": "cuda:1"}
    expected = list(colfeed.Loader(EVERY_KIND, tables, **order))
    loader = colfeed.Loader(
        EVERY_KIND, tables, device="cuda", column_devices=places, transfer=transfer, **order
    )
    found = list(loader)
    assert [str(found[0][name].device) for name in ("id", "flag", "past")] == ["cuda:0", "cpu", "cuda:1"]
    for batch, right in zip(found, expected, strict=True):
        assert {name: plain(own) for name, own in batch.items()} == {
            name: plain(own) for name, own in right.items()
        }


@pytest.mark.parametrize("transfer", TRANSFERS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_can_be_dropped_while_its_kernels_are_queued(cuda, transfer, shuffle):
    loader = counter(ROWS, shuffle=shuffle, device="cuda", transfer=transfer)
    results = [(batch["id"] + 0, batch["features"] + 0) for _ in range(2) for batch in loader]
    del loader
    gc.collect()
    assert sorted(id for ids, _ in results for id in plain(ids)) == sorted([*range(ROWS)] * 2)
    assert all(plain(features) == features_of(plain(ids)) for ids, features in results)


def test_a_mapped_batch_can_outlive_its_loader(cuda):
    features = next(iter(counter(100, device="cuda", transfer="mapped")))["features"]
    gc.collect()
    result = features + 0
    del features
    wait_for(lambda: not cuda.pinned)
    assert plain(result) == features_of(range(100))


def test_a_cpu_column_can_be_copied_without_blocking(cuda):
    loader = counter(ROWS, shuffle=True, device="cuda", column_devices={"id": "cpu"})
    copies = [batch["id"].to("cuda", non_blocking=True) for batch in loader]
    assert sorted(id for copy in copies for id in plain(copy)) == list(range(ROWS))


@pytest.mark.parametrize("transfer", TRANSFERS)
@pytest.mark.parametrize("batches", [5, None])
def test_a_dropped_loader_frees_its_pinned_memory(cuda, transfer, batches):
    loader = counter(5000, device="cuda", transfer=transfer)
    taken = sum(1 for _ in zip(range(batches or 50), loader, strict=False))
    assert taken == (batches or 50) and cuda.pinned
    del loader
    gc.collect()
    # A worker may still be finishing a batch.
    deadline = time.monotonic() + 20
    wait_for(lambda: not cuda.pinned or time.monotonic() > deadline)
    assert not cuda.pinned


EXITS_IN_MID_EPOCH = """
import atexit, os, time
atexit.register(lambda: cuda.threads_pinning and os._exit(3))
import colfeed, stand_in_device
cuda = stand_in_device.StandIn(setattr, seconds_to_pin=0.3)
sql = "SELECT tensor(a, b) AS x FROM 't.csv'"
batches = iter(colfeed.Loader(sql, batch_size=10_000, shuffle=True, device="cuda"))
# Each batch is kept, so that the workers must go on pinning.
kept = []
while not cuda.threads_pinning:
    kept.append(next(batches))
    time.sleep(0.05)
print(len(kept))
"""


def test_no_thread_is_inside_torch_when_python_exits(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    counting(500_000)
    assert int(python(write("job.py", EXITS_IN_MID_EPOCH))) > 0


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_a_second_gpu_opens_no_context_on_the_first(cuda, transfer):
    loader = counter(3000, device="cuda:1", transfer=transfer, map=lambda batch: batch["id"] + 0)
    assert [id for ids in loader for id in plain(ids)] == list(range(3000))
    assert cuda.contexts == {1}


@pytest.mark.filterwarnings("ignore:using cuda")
@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_the_gpu_is_chosen_when_the_first_pass_begins(cuda, device):
    loader = counter(300, device=device)
    assert len(loader) == 3 and not cuda.contexts
    torch.cuda.set_device(1)
    assert {str(batch["id"].device) for batch in loader} == {"cuda:1"} and cuda.contexts == {1}


def test_a_gpu_that_was_made_current_for_the_constructor_is_kept(cuda):
    with torch.cuda.device(1):
        loader = counter(300, device="cuda")
    assert {str(batch["id"].device) for batch in loader} == {"cuda:1"}
    with pytest.raises(colfeed.DeviceError, match="numbered from 0 to 1"):
        counter(300, device="cuda:2")


def test_map_runs_on_the_stream_of_the_loop(cuda):
    with torch.cuda.stream(torch.cuda.Stream("cuda:0")):
        loader = counter(3000, device="cuda", map=lambda batch: batch["id"] + 1)
        assert [id for ids in loader for id in plain(ids)] == list(range(1, 3001))


def test_a_shuffle_window_is_not_pinned(cuda):
    loader = counter(200_000, shuffle_window=100_000, device="cuda")
    assert sum(batch["id"].shape[0] for batch in loader) == 200_000
    assert cuda.most_pinned < 100_000 * 16 / 10


def test_copies_are_queued_ahead_and_a_wide_batch_waits_for_none(cuda):
    columns = ", ".join(f"id + {at} AS c{at}" for at in range(50))
    batches = iter(
        colfeed.Loader(f"SELECT {columns} FROM t", {"t": counting(ROWS)}, cache="memory", device="cuda")
    )
    for _ in range(5):
        next(batches)
        # The workers make the next batches meanwhile.
        time.sleep(0.2)
    assert 50 * 5 < cuda.copies_queued <= 50 * 7
    assert not any(stream.done for stream in cuda.streams[2:])


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_an_exception_survives_the_drop_of_a_batch_and_its_loader(cuda, transfer):
    def used_loader():
        loader = counter(300, device="cuda", transfer=transfer)
        list(loader)
        return loader

    with pytest.raises(KeyError):
        next(iter(counter(300, device="cuda", transfer=transfer)))["typo"]
    with pytest.raises(KeyError):
        print(used_loader(), {}["typo"])


def test_an_error_of_torch_keeps_its_type_and_loses_no_row(cuda, monkeypatch):
    def full(*args, **options):
        raise torch.OutOfMemoryError("the stand-in is full")

    loader = counter(5000, device="cuda")
    batches, taken = iter(loader), 1
    next(batches)
    monkeypatch.setattr(cuda, "to", full)
    with pytest.raises(torch.OutOfMemoryError):
        for _ in batches:
            taken += 1
    assert loader.state_dict()["position"] == 100 * taken


@pytest.mark.parametrize(
    "case", ["every_kind_of_column", "cpu_column_copied_without_blocking", "exit_in_mid_epoch"]
)
def test_the_cases_of_the_gpu_kit_can_be_rehearsed(case):
    script = ROOT / "benches/gpu/cases.py"
    assert case in python(script).split()
    header = ",".join(f"Col{column}" for column in range(1, 1624))
    table = write(
        "wide.csv", header + "\n" + "".join(",".join([str(row)] * 1623) + "\n" for row in range(250))
    )
    python(script, case, Path(table).resolve(), "cpu")
