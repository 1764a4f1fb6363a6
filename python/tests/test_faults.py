"""Faults that users of other loaders have reported."""

import gc
import itertools

import colfeed
import pyarrow as pa
import pytest
from support import batches, counter, counting, ids
from torch.utils.data import DataLoader

import torch


@pytest.mark.parametrize("where, rows", [("", 9), ("WHERE id < 7", 7)])
def test_ranks_get_the_same_number_of_batches_from_uneven_files(where, rows):
    counting(7, "parts/a.csv")
    counting(2, "parts/b.csv", start=7)
    sql = f"SELECT id FROM 'parts' {where}"
    ranks = [colfeed.Loader(sql, batch_size=2, rank=rank, world_size=2) for rank in range(2)]
    taken = [batches(loader) for loader in ranks]
    assert [len(own) for own in taken] == [len(loader) for loader in ranks] == [2, 2]
    left_out = ranks[0].stats.left_out_rows
    assert left_out == (1 if rows == 9 else 0)
    assert sorted(id for own in taken for batch in own for id in batch) == list(range(rows - left_out))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_repeat_no_row(context):
    ranks = [counter(12, batch_size=1, rank=rank, world_size=2) for rank in range(2)]
    wrapped = [DataLoader(own, None, num_workers=3, multiprocessing_context=context) for own in ranks]
    assert sorted(id for loader in wrapped for id in ids(loader)) == list(range(12))


def test_each_epoch_has_its_own_order_and_each_run_the_same_ones():
    first, second = ([ids(loader) for _ in range(3)] for loader in (counter(100, shuffle=True) for _ in "12"))
    assert first == second
    assert len(set(map(tuple, first))) == 3
    assert all(sorted(epoch) == list(range(100)) for epoch in first)


@pytest.mark.parametrize("order", [{}, {"shuffle": True}, {"shuffle_window": 30}])
def test_resuming_gives_exactly_the_rows_not_yet_taken(order):
    whole = batches(counter(100, batch_size=7, **order))
    stopped = counter(100, batch_size=7, **order)
    assert batches(itertools.islice(stopped, 3)) == whole[:3]
    state = stopped.state_dict()
    resumed = counter(100, batch_size=7, **order)
    resumed.load_state_dict(state)
    assert batches(resumed) == whole[3:]


@pytest.mark.parametrize("shuffle", [False, True])
def test_kept_batches_outlive_the_loader(shuffle):
    loader = counter(300_000, batch_size=1000, shuffle=shuffle)
    kept = [(batch["id"], batch["features"][:, 0]) for batch in loader]
    for batch in loader:
        batch["features"].zero_()
    del loader
    gc.collect()
    id, doubled = map(torch.cat, zip(*kept, strict=True))
    assert torch.equal(id.sort().values, torch.arange(300_000))
    assert torch.equal(doubled, 2.0 * id)


def test_forking_after_a_query_and_during_one_does_not_hang():
    loader = counter(200_000, batch_size=20_000)
    assert pa.table(colfeed.query("SELECT count(*) AS n FROM 't.csv'"))["n"].to_pylist() == [200_000]
    for _ in range(5):
        running = iter(colfeed.Loader("SELECT a.id FROM 't.csv' a, 't.csv' b"))
        next(running)
        assert ids(DataLoader(loader, None, num_workers=2, multiprocessing_context="fork")) == list(
            range(200_000)
        )
        assert len(next(running)["id"]) == 100
