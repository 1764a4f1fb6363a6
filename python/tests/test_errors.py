"""Exceptions, warnings and Ctrl-C."""

import os
import pickle
import warnings

import colfeed
import pyarrow as pa
import pytest
from support import counter, counting, python, write

# It would run for days.
ENDLESS = "SELECT a.id FROM 't.csv' a, 't.csv' b, 't.csv' c WHERE a.id + b.id + c.id < 0"


def test_bad_input_says_where_it_is():
    write("t.csv", "a,y\n1,0\n2,\n")
    with pytest.raises(colfeed.DataError, match="t.csv, line 3, column y") as raised:
        next(iter(colfeed.Loader("SELECT y AS label FROM 't.csv'")))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.file, error.line, error.column) == ("t.csv", 3, "y")


def test_each_kind_of_error_has_its_type():
    counting(3)
    with pytest.raises(colfeed.SqlError, match="nope"):
        colfeed.query("SELECT nope FROM 't.csv'")
    with pytest.raises(OSError, match="absent.csv") as raised:
        colfeed.Loader("SELECT * FROM 'absent.csv'")
    assert isinstance(raised.value, colfeed.IoError)
    with pytest.raises(colfeed.SettingError, match="table t is a list"):
        colfeed.query("SELECT * FROM t", {"t": ["t.csv"]})


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": -1}, "batch_size cannot be -1"),
        ({"seed": "7"}, "seed cannot be '7'"),
        ({"shuffle": True, "shuffle_window": 5}, "not both"),
        ({"cache": "ram"}, "auto, disk, memory or off"),
        ({"format": "jax"}, "torch, numpy or arrow"),
        ({"format": "numpy", "device": "cuda"}, "main memory"),
        ({"device": "gpu"}, "cpu, cuda, cuda:N or auto"),
        ({"column_devices": {"nope": "cpu"}}, "nope"),
        ({"world_size": 2}, "needs a rank"),
        ({"rank": 1}, "below the world size"),
        ({"fit": 3}, "fit must be"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(colfeed.SettingError, match=message):
        counter(3, **settings)


def test_warnings_come_once_and_point_at_the_caller():
    write("t.csv", "id,a\n0,1\n1,\n")
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        loader = colfeed.Loader("SELECT id, tensor(a) AS features FROM 't.csv'")
        for _ in range(2):
            for _ in loader:
                pass
    assert [(warning.category, warning.filename) for warning in given] == [(colfeed.ColfeedWarning, __file__)]
    assert "1 missing cell became NaN" in str(given[0].message)
    with pytest.warns(colfeed.ColfeedWarning, match="became NaN"):
        pa.table(colfeed.query("SELECT tensor(a) FROM 't.csv'"))


def test_ranks_are_warned_of_a_query_that_differs_in_each_process():
    with pytest.warns(colfeed.ColfeedWarning, match="lost and repeated"):
        colfeed.Loader("SELECT id FROM t ORDER BY random()", {"t": counting(5)}, rank=0, world_size=2)


@pytest.mark.parametrize(
    "wait",
    [
        "next(iter(colfeed.Loader(sql, format='numpy')))",
        "next(iter(colfeed.Loader(sql, format='numpy', shuffle=True)))",
        "len(colfeed.Loader(sql, format='numpy'))",
        "colfeed.query(f'SELECT standardize(tensor(id)) FROM ({sql})')",
        "pyarrow.table(colfeed.query(sql))",
        "colfeed.export(sql, 'out.parquet')",
    ],
    ids=["streaming", "caching", "counting", "fitting", "query", "export"],
)
def test_ctrl_c_ends_a_wait(wait):
    """The signal comes from a Python thread, which can run only if the GIL is free."""
    counting(20_000)
    program = f"""
import os, signal, threading, colfeed, pyarrow
sql = {ENDLESS!r}
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {wait}
except KeyboardInterrupt:
    print("stopped")
"""
    assert python("-c", program) == "stopped\n"
    assert not os.path.exists("out.parquet")


def test_a_pass_that_another_one_ends_says_so():
    loader = counter(10, batch_size=2)
    with pytest.raises(colfeed.SettingError, match="make two loaders"):
        list(zip(loader, loader, strict=True))


@pytest.mark.filterwarnings("error")
def test_a_warning_that_raises_loses_no_batch():
    write("t.csv", "id,a\n0,\n1,1\n2,1\n3,1\n")
    loader, taken = colfeed.Loader("SELECT id, tensor(a) AS a FROM 't.csv'", batch_size=2), []
    with pytest.raises(colfeed.ColfeedWarning):
        for batch in loader:
            taken += batch["id"].tolist()
    state = loader.state_dict()
    assert 4 * state["epoch"] + state["position"] == len(taken)


def test_a_column_that_python_has_no_type_for_is_named():
    with pytest.raises(colfeed.DataError, match="column span"):
        next(iter(colfeed.Loader("SELECT INTERVAL '1 day' AS span")))
