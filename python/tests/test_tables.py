"""Tables in, results out, and the command."""

from pathlib import Path

import colfeed
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import command, counting, write

COLUMNS = {"a": [1.5, 2.5, 3.5], "b": [1, 2, 3], "name": ["x", "y", "x"]}
TABLES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas with an index": lambda: pd.DataFrame(COLUMNS, index=[9, 4, 7]),
    "pandas with categories": lambda: pd.DataFrame(COLUMNS).astype({"name": "category"}),
    "pandas with a named index": lambda: pd.DataFrame(COLUMNS).set_index(["a", "b"]),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars with categories": lambda: pl.DataFrame(COLUMNS).cast({"name": pl.Categorical}),
    "pyarrow": lambda: pa.table(COLUMNS),
    "a slice": lambda: pa.concat_tables([pa.table(COLUMNS)] * 2).combine_chunks().slice(3),
    "a reader": lambda: pa.table(COLUMNS).to_reader(2),
    "a query": lambda: colfeed.query("SELECT * FROM t", {"t": pa.table(COLUMNS)}),
    "a path": lambda: Path(write("it's.csv", "a,b,name\n1.5,1,x\n2.5,2,y\n3.5,3,x\n")),
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_the_same_batch_in_each_epoch(kind):
    sql = "SELECT tensor(* EXCLUDE (name)) AS features, vocab(name) AS label, name FROM t"
    loader = colfeed.Loader(sql, {"t": TABLES[kind]()})
    for _ in range(2):
        (batch,) = loader
        assert batch["features"].tolist() == [[1.5, 1], [2.5, 2], [3.5, 3]]
        assert (batch["label"].tolist(), batch["name"]) == ([0, 1, 0], ["x", "y", "x"])


def test_changing_a_batch_leaves_the_users_table_alone():
    values = np.arange(6, dtype=np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 2), "id": [1, 2, 3]})
    for batch in colfeed.Loader("SELECT x, id FROM t", {"t": table}):
        batch["x"].zero_()
        batch["id"].zero_()
    assert (values.tolist(), table["id"].to_pylist()) == ([0, 1, 2, 3, 4, 5], [1, 2, 3])


def test_a_result_goes_into_other_libraries():
    result = colfeed.query("SELECT id, tensor(a, b) AS x FROM t WHERE id > 0", {"t": counting(3)})
    expected = [{"id": 1, "x": [2, 1]}, {"id": 2, "x": [4, 2]}]
    assert pa.table(result).to_pylist() == result.to_arrow().to_pylist() == expected
    assert pl.DataFrame(result).to_dicts() == expected
    assert pd.DataFrame.from_arrow(result)["id"].tolist() == [1, 2]
    assert duckdb.sql("SELECT id, x[1] FROM result").fetchall() == [(1, 2), (2, 4)]
    assert pa.table(colfeed.query("SELECT id FROM 't.csv' WHERE false")).column_names == ["id"]


def test_a_late_decimal_is_never_read_as_an_integer():
    write("t.csv", "x\n" + "2\n" * 3_000_000 + "0.25\n")
    assert pa.table(colfeed.query("SELECT min(x) AS x FROM 't.csv'"))["x"].to_pylist() == [0.25]
    assert colfeed.query("SELECT x FROM 't.csv'").to_arrow()["x"][-1].as_py() == 0.25
    result = colfeed.query("SELECT x FROM 't.csv'")
    with pytest.raises(pa.ArrowInvalid, match="types"):
        pa.table(result)
    with pytest.raises(colfeed.DataError, match="widened"):
        pa.table(result)


def test_the_command_is_installed_and_says_what_needs_libtorch():
    counting(3)
    assert command("query", "SELECT sum(a) AS a FROM 't.csv'", "--format", "csv").stdout == "a\n6\n"
    assert command("--version").stdout == f"colfeed {colfeed.__version__}\n"
    assert "Usage: colfeed query" in command("query", status=2).stderr
    for args in (["train", "SELECT 1", "--epochs", "2"], ["predict", "--help"], ["devices"]):
        assert "make release" in command(*args, status=1).stderr


def test_a_named_index_is_a_column_whatever_its_values():
    frame = pd.DataFrame({"a": [5, 6]}).rename_axis("id")
    assert colfeed.query("SELECT * FROM t", {"t": frame}).to_arrow().to_pydict() == {
        "id": [0, 1],
        "a": [5, 6],
    }
