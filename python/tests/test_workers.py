"""Inside PyTorch's DataLoader."""

import itertools

import colfeed
import pandas as pd
import pytest
from support import batches, counter, counting, ids
from torch.utils.data import DataLoader, IterableDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 3, "multiprocessing_context": "fork"},
        {"num_workers": 2, "multiprocessing_context": "spawn"},
        {"num_workers": 2, "multiprocessing_context": "forkserver"},
        {"num_workers": 3, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_workers_give_the_loaders_own_batches_in_every_epoch(options):
    reference = counter(103, batch_size=10, shuffle=True)
    expected = [batches(reference) for _ in range(4)]
    loader = counter(103, batch_size=10, shuffle=True)
    wrapped = DataLoader(loader, batch_size=None, **options)
    assert len(wrapped) == 11
    assert batches(itertools.islice(wrapped, 1)) == expected[0][:1]
    assert batches(wrapped) == expected[1]
    assert batches(loader) == expected[2]
    loader.set_epoch(1)
    assert batches(wrapped) == expected[1]


@pytest.mark.parametrize("order", [{}, {"shuffle_window": 25}])
def test_streaming_workers_share_the_rows(order):
    expected = batches(counter(103, batch_size=10, **order))
    assert batches(DataLoader(counter(103, batch_size=10, **order), None, num_workers=3)) == expected


def test_workers_resume_from_a_state_and_cannot_give_one():
    stopped = counter(100, batch_size=10, shuffle=True)
    first = ids(itertools.islice(stopped, 3))
    state = stopped.state_dict()
    loader = counter(100, batch_size=10, shuffle=True)
    loader.load_state_dict(state)
    assert sorted(first + ids(DataLoader(loader, None, num_workers=2))) == list(range(100))
    with pytest.raises(colfeed.SettingError, match="num_workers=0"):
        loader.state_dict()
    loader.set_epoch(1)
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (1, 0)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_get_tables_in_memory_and_the_parents_fit(context):
    frame = pd.DataFrame({"id": range(20), "x": [0.0, 4.0] * 10})
    loader = colfeed.Loader("SELECT id, standardize(tensor(x)) AS x FROM t", {"t": frame}, batch_size=2)
    wrapped = DataLoader(loader, None, num_workers=2, multiprocessing_context=context)
    assert [batch["x"].tolist() for batch in wrapped] == [[[-1], [1]]] * 10


def test_workers_share_the_parents_cache(tmp_path):
    loader = colfeed.Loader("SELECT id, minmax(tensor(a .. b)) FROM t", {"t": counting(50)}, shuffle=True)
    assert sorted(ids(loader)) == sorted(ids(DataLoader(loader, None, num_workers=2)))
    assert len(list((tmp_path / ".cache").glob("*.arrows"))) == 1


class MadeInTheWorker(IterableDataset):
    def __init__(self, **settings):
        self.settings = settings

    def __iter__(self):
        loader = colfeed.Loader("SELECT id FROM 't.csv'", batch_size=5, **self.settings)
        loader.set_epoch(3)
        return iter(loader)


def test_a_loader_that_is_made_in_the_workers_is_shared_out_too():
    reference = counter(23, batch_size=5, shuffle=True)
    reference.set_epoch(3)
    assert batches(DataLoader(MadeInTheWorker(shuffle=True), None, num_workers=2)) == batches(reference)
    with pytest.raises(colfeed.DeviceError, match="workers cannot use CUDA"):
        ids(DataLoader(MadeInTheWorker(device="cuda"), None, num_workers=1))


def test_a_dataset_with_indices_can_read_a_whole_loader_in_each_worker():
    side_table = counter(23, batch_size=5)
    counts = DataLoader([0, 1], None, num_workers=2, collate_fn=lambda _: len(ids(side_table)))
    assert list(counts) == [23, 23]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_the_files_that_the_parent_found(context, monkeypatch):
    counting(4, "parts/a.csv")
    loader = colfeed.Loader("SELECT id FROM 'parts/*.csv'", batch_size=1)
    counting(4, "parts/b.csv")
    monkeypatch.chdir("parts")
    assert ids(DataLoader(loader, None, num_workers=1, multiprocessing_context=context)) == [0, 1, 2, 3]
