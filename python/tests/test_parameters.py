"""The values of `$name`."""

import datetime
import pickle
from pathlib import Path

import colfeed
import numpy as np
import pytest
from support import command, counting, ids, table_of, write

pytestmark = pytest.mark.usefixtures("own_folder")


@pytest.mark.parametrize(
    "value",
    [
        "it's",
        "'; DROP TABLE t; --",
        "a\\",
        "''",
        "$v",
        "",
        "é\n",
        -3,
        2**64 - 1,
        0.1,
        -1e-300,
        True,
        None,
        [1, -2],
    ],
)
def test_a_parameter_is_its_value(value):
    assert table_of("SELECT $v AS v, '$v' AS quoted", params={"v": value}).to_pylist() == [
        {"v": value, "quoted": "$v"}
    ]


@pytest.mark.parametrize("value", ["it's", "''", "a\\'b"])
def test_text_stays_text_inside_fitted_calls_and_views(value):
    sql = (
        "CREATE VIEW v AS SELECT $v AS c; SELECT c, vocab(c || $v) AS id, "
        "vocab(c, values => ['x', $v]) AS given FROM v"
    )
    assert table_of(sql, params={"v": value}).to_pylist() == [{"c": value, "id": 0, "given": 1}]


def test_numpys_times_stay_times():
    assert table_of(
        "SELECT $t = TIMESTAMP '2020-01-01' AS v", params={"t": np.datetime64("2020-01-01", "ns")}
    )["v"].to_pylist() == [True]


def test_a_parameter_stands_wherever_a_literal_does():
    write("it's.csv", "x;day\n1;2024-01-01\n2;2024-03-01\n3;2024-04-01\n")
    params = {
        "path": Path("it's.csv"),
        "by": ";",
        "type": "int64",
        "low": np.int32(-2),
        "day": datetime.date(2024, 2, 1),
        "n": 1,
    }
    for source in ("$path", "read_csv($path, delim => $by)"):
        sql = (
            f"SELECT tensor(x-$low, -$low, NULL, fill => $low, dtype => $type) AS t FROM {source} "
            "WHERE day > $day LIMIT $n"
        )
        assert table_of(sql, params=params)["t"].to_pylist() == [[4, 2, -2]]


def test_the_cache_the_state_and_a_pickle_know_the_parameters(tmp_path):
    counting(100)

    def loader(low):
        return colfeed.Loader(
            "SELECT * FROM 't.csv' WHERE id >= $low",
            params={"low": low},
            batch_size=7,
            cache="disk",
            cache_dir=tmp_path / "cache",
        )

    assert [ids(loader(low)) for low in (10, 20, 10)] == [list(range(low, 100)) for low in (10, 20, 10)]
    assert ids(pickle.loads(pickle.dumps(loader(30)))) == list(range(30, 100))
    with pytest.raises(colfeed.Error, match="state"):
        loader(20).load_state_dict(loader(10).state_dict())


def test_the_command_reads_numbers_and_keeps_text():
    output = command(
        "query",
        "SELECT $a + 1 AS a, $b || 'x' AS b, $c || 'x' AS c",
        "--param",
        "a=2",
        "--param",
        "b=007",
        "--text-param",
        "c=1.0",
    ).stdout
    assert all(cell in output for cell in ("3", "007x", "1.0x"))


@pytest.mark.parametrize(
    ("params", "cause"),
    [({"kk": 1}, r"no parameter \$k"), ({"k": float("nan")}, "parameter k cannot"), ([1], "a name")],
)
def test_a_bad_parameter_names_its_cause(params, cause):
    with pytest.raises(colfeed.Error, match=cause):
        table_of("SELECT $k", params=params)
