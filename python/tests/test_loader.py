import copy
import datetime
import json
import pickle
import threading

import colfeed
import numpy as np
import pyarrow as pa
import pytest
from support import ROOT, batches, counter, counting, ids, python, write

import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")

MIXED = """SELECT tensor(a, b, shape => [2, 1], dtype => 'float16') AS x, a, a / 2.0 AS half, a > 1 AS big,
                  name, CAST(day AS DATE) AS day FROM 't.csv'"""


def mixed(**settings):
    write("t.csv", "a,b,name,day\n1,2,ann,2024-02-29\n3,4,,2024-03-01\n")
    return colfeed.Loader(MIXED, **settings)


@pytest.mark.parametrize("transfer", ["copy", "mapped", "resident"])
def test_each_column_has_its_dtype_and_shape(transfer):
    (batch,) = mixed(transfer=transfer)
    assert [batch[name].dtype for name in ("x", "a", "half", "big")] == [
        torch.float16,
        torch.int64,
        torch.float32,
        torch.bool,
    ]
    assert batch["x"].tolist() == [[[1], [2]], [[3], [4]]]
    assert (batch["half"].tolist(), batch["big"].tolist()) == ([0.5, 1.5], [False, True])
    assert batch["name"] == ["ann", None]
    assert batch["day"] == [datetime.date(2024, 2, 29), datetime.date(2024, 3, 1)]


def test_numpy_and_arrow_have_the_same_values():
    (arrays,), (arrow,) = mixed(format="numpy"), mixed(format="arrow")
    assert arrays["x"].dtype == np.float16 and arrays["x"].shape == (2, 2, 1) and arrays["x"].flags.writeable
    assert isinstance(arrow, pa.RecordBatch)
    assert arrow["x"].flatten().to_pylist() == arrays["x"].ravel().tolist() == [1, 2, 3, 4]
    assert arrow["name"].to_pylist() == arrays["name"]


ADDRESS = {
    "torch": lambda column: column.data_ptr(),
    "numpy": lambda column: column.ctypes.data,
    "arrow": lambda column: column.flatten().to_numpy().ctypes.data,
}


@pytest.mark.parametrize("format", ADDRESS)
def test_batches_in_file_order_are_slices_of_the_buffer_that_the_parser_wrote(format):
    loader = counter(30, batch_size=10, format=format)
    kept = list(loader)
    first, second, third = (ADDRESS[format](batch["features"]) for batch in kept)
    assert second - first == third - second == 10 * 2 * 4
    assert loader.stats.gather == 0


def test_a_tensor_is_at_the_address_that_the_library_gave():
    built = counter(5)._build()
    batch = built.loader.epoch().next_batch()
    address = batch["features"].address
    assert built.convert(batch)["features"].data_ptr() == address


def test_a_resident_table_gives_the_same_batches():
    plain, resident = (counter(10_000, shuffle=True, transfer=transfer) for transfer in ("copy", "resident"))
    for one, other in zip(plain, resident, strict=True):
        assert torch.equal(one["features"], other["features"]) and torch.equal(one["id"], other["id"])


@needs_gpu
@pytest.mark.parametrize("transfer", ["copy", "mapped", "resident"])
def test_cuda_batches_equal_the_cpus(transfer):
    on_cpu = list(counter(10_000, shuffle=True))
    on_gpu = counter(10_000, shuffle=True, device="cuda", transfer=transfer, column_devices={"id": "cpu"})
    for expected, batch in zip(on_cpu, on_gpu, strict=True):
        assert batch["features"].is_cuda and torch.equal(batch["features"].cpu(), expected["features"])
        assert torch.equal(batch["id"], expected["id"])


@needs_no_gpu
def test_with_no_gpu_cuda_is_an_error_and_auto_says_what_it_chose():
    with pytest.raises(colfeed.DeviceError, match="CUDA does not work"):
        counter(5, device=torch.device("cuda"))
    with pytest.warns(colfeed.ColfeedWarning, match="using the CPU"):
        assert ids(counter(5, device="auto")) == [0, 1, 2, 3, 4]


def test_length_stats_and_batch_size():
    loader = counter(25, batch_size=10)
    assert (len(loader), loader.rows, len(counter(25, batch_size=10, drop_last=True))) == (3, 25, 2)
    loader, sizes = counter(25, batch_size=2), []
    for batch in loader:
        sizes.append(len(batch["id"]))
        loader.set_batch_size(2 * loader.batch_size)
    assert sizes == [2, 4, 8, 11]
    assert (loader.stats.rows, loader.stats.batches) == (25, 4)
    assert "slowest stage" in str(loader.stats)


def test_a_break_and_set_epoch_choose_the_next_order():
    reference = counter(50, shuffle=True, batch_size=5)
    epochs = [ids(reference) for _ in range(3)]
    loader = counter(50, shuffle=True, batch_size=5)
    next(iter(loader))
    assert ids(loader) == epochs[1]
    not_yet_begun = iter(loader)
    loader.set_epoch(0)
    assert ids(not_yet_begun) == epochs[0]
    assert ids(counter(50, shuffle=True, seed=1)) != epochs[0]


def test_splits_sampling_and_the_cache_folder(tmp_path):
    sql = "SELECT id, id < 10 AS label, CASE WHEN id < 90 THEN 'train' ELSE 'valid' END AS split FROM 't.csv'"
    counting(100)
    assert ids(colfeed.Loader(sql, split="valid")) == list(range(90, 100))
    drawn = ids(colfeed.Loader(sql, split="train", sample="balanced", epoch_rows=2000, cache_dir="own"))
    assert len(drawn) == 2000 and 900 < sum(id < 10 for id in drawn) < 1100
    assert len(list((tmp_path / "own").glob("*.arrows"))) == 1


def test_the_schema_and_the_fit_are_known_before_the_first_batch():
    sql = "SELECT standardize(tensor(a, b)) AS features, vocab(name) AS label, name FROM t"
    train = colfeed.Loader(sql, {"t": write("train.csv", "a,b,name\n0,0,x\n2,4,y\n")})
    features, label, name = train.schema.values()
    assert (features.dtype, features.shape, features.sources) == ("float32", (2,), ["a", "b"])
    assert label.vocabularies == [colfeed.Vocabulary(range(1), 2, ["x", "y"])]
    assert name.dtype is None
    train.fit.save("fit.json")
    for fit in (train, train.fit, "fit.json", pickle.loads(pickle.dumps(train.fit))):
        (batch,) = colfeed.Loader(sql, {"t": write("new.csv", "a,b,name\n3,2,y\n")}, fit=fit)
        assert (batch["features"].tolist(), batch["label"].tolist()) == ([[2, 0]], [1])


def test_a_state_is_json_and_is_refused_for_other_data():
    loader = counter(20, batch_size=5)
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    assert (state["version"], state["position"]) == (3, 5)
    with pytest.raises(colfeed.SettingError, match="other data"):
        counter(21).load_state_dict(state)


@pytest.mark.parametrize("duplicate", [lambda loader: pickle.loads(pickle.dumps(loader)), copy.deepcopy])
def test_a_copy_goes_on_as_the_original_would(duplicate):
    table = pa.table({"id": range(40)})
    loader = colfeed.Loader("SELECT id FROM t", {"t": table}, shuffle=True, batch_size=3)
    next(iter(loader))
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict()
    assert [batches(twin), batches(twin)] == [batches(loader), batches(loader)]


def test_a_pickle_of_format_version_1_opens():
    loader = pickle.loads((ROOT / "tests/formats/loader-v1.pickle").read_bytes())
    assert [batch["x"].tolist() for batch in loader] == [[[1.0]]]


def test_loaders_work_side_by_side_in_threads():
    counting(50_000)
    results = []
    work = lambda: results.append(ids(colfeed.Loader("SELECT id FROM 't.csv'", shuffle=True)))  # noqa: E731
    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results[0] == results[1] == results[2] and len(results[0]) == 50_000


def test_numpy_batches_need_no_torch_and_an_unfinished_epoch_lets_python_exit():
    counting(500_000)
    program = """
import sys
sys.modules["torch"] = None
import colfeed
unfinished = iter(colfeed.Loader("SELECT id FROM 't.csv'", format="numpy"))
print(next(unfinished)["id"].sum())
try:
    colfeed.Loader("SELECT id FROM 't.csv'")
except ImportError as error:
    print(*error.__notes__)
"""
    assert (
        python("-c", program) == '4950\ncolfeed needs torch for tensors. Install it, or use format="numpy"\n'
    )
