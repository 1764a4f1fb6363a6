"""With a fit, a row's features depend on neither the other rows nor the library that brought it."""

import datetime as dt
import json
import pickle
from decimal import Decimal
from zoneinfo import ZoneInfo

import colfeed
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write

NAN = float("nan")
EAST = dt.timezone(dt.timedelta(hours=8))
SIX = dt.datetime(2024, 3, 1, 6)


def source(data, name):
    """Text is a CSV file. Anything else is a table already."""
    return write(name, data) if isinstance(data, str) else data


def scored(sql, training, new):
    fit = colfeed.query(sql, {"t": source(training, "training.csv")}).fit
    saved = colfeed.Fit(fit.to_json())
    return colfeed.query(sql, {"t": source(new, "new.csv")}, fit=saved).to_arrow()["r"].to_pylist()


def column(values, type=None):
    return pa.table({"v": pa.array(values, type)})


@pytest.mark.parametrize(
    "new", ["v\n3\n", "V\n3\n", column([3], pa.int8()), pd.DataFrame({"v": [3]}), pl.DataFrame({"v": ["3"]})]
)
def test_a_column_that_had_decimals_keeps_them(new):
    assert scored("SELECT v / 2 AS r FROM t", "v\n1.5\n4\n", new) == [1.5]


@pytest.mark.parametrize("new", ["v,w\n3.0,1\n,1\n", column([3.0, NAN]), pd.DataFrame({"v": [3, None]})])
def test_a_column_that_had_integers_keeps_them(new):
    assert scored("SELECT v / 2 AS r FROM t", "v\n1\n4\n", new) == [1, None]


@pytest.mark.parametrize("sql", ["SELECT v / 2 AS r FROM t", "SELECT 'n' || v AS r FROM t"])
@pytest.mark.parametrize(("new", "line"), [("v\n3\n4.5\n", 3), (column([3, 4.5]), 2)])
def test_a_fraction_that_would_change_the_other_rows_is_an_error(sql, new, line):
    with pytest.raises(
        colfeed.DataError, match="'4.5' does not fit BIGINT, which v was in training"
    ) as raised:
        scored(sql, "v\n1\n4\n", new)
    assert (raised.value.line, raised.value.column) == (line, "v")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [("tensor(v / 2)", [[1.5], [2.25]]), ("minmax(v)", [0.5, 0.875]), ("v * 2", [6, 9]), ("v", [3, 4.5])],
)
def test_a_fraction_that_changes_no_other_row_is_read(sql, expected):
    assert scored(f"SELECT {sql} AS r FROM t", "v\n1\n5\n", "v\n3\n4.5\n") == expected


def test_codes_that_were_numbers_stay_numbers():
    sql, training = "SELECT vocab(v) AS r FROM t", "v\n02134\n99501\n"
    assert scored(sql, training, column(["02134", "99501"])) == [0, 1]
    with pytest.raises(colfeed.DataError, match="line 3, column v: 'K1A' does not fit BIGINT.*'VARCHAR'"):
        scored(sql, training, "v\n02134\nK1A\n")
    assert scored("SELECT v AS r FROM t", training, "v\nK1A\n") == ["K1A"]


def test_codes_that_were_text_stay_text():
    sql, training = "SELECT vocab(v) + 10 * length(v) AS r FROM t", column(["007", "7", "x"])
    assert scored(sql, training, "v\n007\n") == [30]
    assert scored(sql, training, column([7.0])) == [11]
    assert scored("SELECT v IS NULL AS r FROM t", "v,w\nx,1\n", 'v,w\n"",1\n7,1\n') == [True, False]


def test_narrow_floats_decimals_and_lists_keep_their_types():
    assert scored("SELECT vocab(v) AS r FROM t", column([0.1, 0.7], pa.float32()), "v\n0.7\n") == [1]
    money = column([Decimal("1.00")], pa.decimal128(9, 2))
    assert scored("SELECT CAST(v AS VARCHAR) AS r FROM t", money, "v\n2.5\n") == ["2.50"]
    assert scored("SELECT v[1] / 2 AS r FROM t", column([[0.5]]), column([[3]])) == [1.5]


def test_tables_are_matched_by_name():
    tables = {"a": column([1.5]), "b": column([1])}
    fit = colfeed.query("SELECT a.v / 2, b.v / 2 FROM a, b", tables).fit
    swapped = colfeed.query(
        "SELECT a.v / 2, b.v / 2 FROM b, a", {"a": column([3]), "b": column([3])}, fit=fit
    )
    assert list(swapped.to_arrow().to_pylist()[0].values()) == [1.5, 1]


LATE_DECIMAL = "v\n" + "1\n" * 600_000 + "0.5\n"


def test_the_fit_has_the_type_that_a_late_cell_leads_to():
    assert scored("SELECT v / 2 AS r FROM t", LATE_DECIMAL, "v\n3\n") == [1.5]


def test_a_copy_of_a_loader_widens_as_the_original_does():
    loader = colfeed.Loader("SELECT v / 2 AS r FROM t", {"t": write("t.csv", LATE_DECIMAL)}, cache="memory")
    assert next(iter(pickle.loads(pickle.dumps(loader))))["r"][0] == 0.5


HOUR = "SELECT date_part('hour', v) AS r FROM t"
WITH_OFFSET = "v\n2024-03-01T06:00:00+08:00\n"
ZONED = pd.DataFrame({"v": [SIX.replace(tzinfo=EAST)]})
IN_PARIS = column([SIX.replace(tzinfo=EAST).astimezone(ZoneInfo("Europe/Paris"))])
NAIVE = [pd.DataFrame({"v": [SIX]}), "v\n2024-03-01 06:00\n"]


@pytest.mark.parametrize(("training", "hour"), [(WITH_OFFSET, 22), (ZONED, 6)])
@pytest.mark.parametrize("new", [WITH_OFFSET, ZONED, IN_PARIS, "v\n2024-02-29T22:00:00Z\n"])
def test_one_moment_has_the_hour_that_it_had_in_training(training, hour, new):
    assert scored(HOUR, training, new) == [hour]


@pytest.mark.parametrize("naive", NAIVE)
def test_a_time_with_no_zone_is_read_in_that_of_training_or_refused(naive):
    assert scored(HOUR, ZONED, naive) == scored(HOUR, NAIVE[0], naive) == [6]
    for training, new in [(WITH_OFFSET, naive), (naive, WITH_OFFSET), (naive, ZONED)]:
        with pytest.raises(colfeed.DataError, match="either of two hours"):
            scored(HOUR, training, new)


GAPS = [
    "v,w\n1.5,1\n,1\n",
    pd.DataFrame({"v": [1.5, NAN]}),
    column([1.5, NAN]),
    pl.DataFrame({"v": [1.5, NAN]}),
]


@pytest.mark.parametrize("training", [*GAPS, "v,w\n1,1\n,1\n"])
@pytest.mark.parametrize("new", GAPS)
def test_a_gap_has_the_flag_that_it_had_in_training(training, new):
    sql = "SELECT v IS NULL AS r FROM t"
    trained = colfeed.query(sql, {"t": source(training, "training.csv")}).to_arrow()["r"].to_pylist()
    assert scored(sql, training, new) == trained


def test_the_saved_fit_lists_every_column_that_is_read():
    table = {"t": write("t.csv", "a,b,s,unused\n1,2.5,x,0\n")}
    saved = json.loads(colfeed.query("SELECT tensor(a .. b), vocab(s) FROM t", table).fit.to_json())
    columns = {"a": {"type": "integer"}, "b": {"type": "float64"}, "s": {"type": "text"}}
    assert (saved["version"], saved["inputs"]) == (3, [{"table": "t", "columns": columns}])


@pytest.mark.parametrize("blank_rows", [200_000, 9_000_000])
def test_ids_after_a_long_run_of_empty_cells_stay_apart(blank_rows):
    table = {"t": write("t.csv", "k,id\n" + "1,\n" * blank_rows + "2,9007199254740993\n2,9007199254740992\n")}
    query = colfeed.query("SELECT id FROM t WHERE k = 2", table)
    assert pa.table(query)["id"].to_pylist() == [9007199254740993, 9007199254740992]


def test_ids_stay_apart_where_parquet_files_have_integers_and_floats():
    def read(*files):
        for at, values in enumerate(files):
            pq.write_table(column(values), f"{at}.parquet")
        return colfeed.query("SELECT v FROM '*.parquet'").to_arrow()["v"]

    ids = [9007199254740993, 9007199254740992]
    assert read([7.0, NAN], ids).to_pylist() == [7, None, *ids]
    assert read([0.5], [3]).equals(pa.chunked_array([[0.5, 3]]))
    with pytest.raises(colfeed.DataError, match="0.parquet, line 2, column v: '0.5' does not fit BIGINT"):
        read([1.0, 0.5], ids)
    with pytest.raises(colfeed.DataError, match="1.parquet, line 1, column v: .* does not fit BIGINT"):
        read([1.0], pa.array([2**63 + 1], pa.uint64()))


@pytest.mark.parametrize(
    ("rows", "statistic"),
    [
        ("SELECT x - avg(x) OVER (PARTITION BY k) AS r FROM t", r"avg\(x\) OVER \(PARTITION BY k\)"),
        ("SELECT x / (SELECT max(x) FROM t) AS r FROM t", r"max\(x\)"),
        ("SELECT x - m AS r FROM t JOIN (SELECT k, avg(x) AS m FROM t GROUP BY k) USING (k)", r"avg\(x\)"),
    ],
)
def test_a_statistic_that_no_fit_holds_gets_a_warning(rows, statistic):
    with pytest.warns(
        colfeed.ColfeedWarning, match=f"^{statistic} is not part of the fit, so it is computed again"
    ):
        scored(rows, "k,x\n1,2\n", "k,x\n1,5\n")


@pytest.mark.filterwarnings("error")
def test_what_is_meant_to_follow_the_new_rows_gets_none():
    assert scored("SELECT sum(x) OVER (ORDER BY k) AS r FROM t", "k,x\n1,2\n", "k,x\n1,5\n") == [5]
    assert scored("SELECT sum(x) AS r FROM t GROUP BY k", "k,x\n1,2\n", "k,x\n1,5\n") == [5]
    original = colfeed.Loader("SELECT avg(x) OVER () AS r FROM 'new.csv'")
    assert len(list(pickle.loads(pickle.dumps(original)))) == 1


def test_a_missing_label_is_named():
    with pytest.raises(colfeed.SqlError, match="there is no column y"):
        scored("SELECT tensor(a) AS r, standardize(y) AS label FROM t", "a,y\n1,2\n", "a\n1\n")


@pytest.mark.parametrize(
    ("sql", "training", "new"),
    [
        ("SELECT v[1] / 2 AS r FROM t", [[3]], [[], [2.0, 4.0], [4.5]]),
        ("SELECT v[1][1] / 2 AS r FROM t", [[[3]]], [None, [[2.0], [4.0]], [[1.0], [4.5]]]),
        ("SELECT v['n'] / 2 AS r FROM t", [{"n": 3}], [{"n": 2.0}, None, {"n": 4.5}]),
        ("SELECT date_part('day', v) AS r FROM t", [SIX.date()], ["2024-03-01", None, "2024-03-01 06:00:00"]),
    ],
)
def test_no_part_of_a_value_is_cut_off(sql, training, new):
    assert len(scored(sql, column(training), column(new).slice(0, 2))) == 2
    with pytest.raises(colfeed.DataError, match="does not fit") as raised:
        scored(sql, column(training), column(new))
    assert raised.value.line == 3


NUMBERS = {
    "integer": column([7]),
    "unsigned": column([7], pa.uint64()),
    "float": column([7.0]),
    "decimal": column([Decimal("7.0")]),
    "money": column([Decimal("7.00")]),
    "categorical": pd.DataFrame({"v": [7, None]}).astype("category").iloc[:1],
}


@pytest.mark.parametrize("training", NUMBERS)
@pytest.mark.parametrize("value", ["hash_bucket(v, 1000)", "vocab(v)", "v / 2", "(SELECT max(v) FROM t) / 2"])
@pytest.mark.filterwarnings("ignore:.*computed again")
def test_a_number_of_any_type_gives_what_it_gave_in_training(training, value):
    sql = f"SELECT {value} AS r FROM t"
    expected = colfeed.query(sql, {"t": NUMBERS[training]}).to_arrow()["r"].to_pylist()
    found = {name: scored(sql, NUMBERS[training], new) for name, new in NUMBERS.items()}
    assert found == dict.fromkeys(NUMBERS, expected)


def test_a_long_id_is_not_rounded_for_the_sake_of_another_row():
    sql, training = "SELECT vocab(v) AS r FROM t", "v\n1234567890123456789\n"
    with pytest.raises(colfeed.DataError, match="may have been rounded.*'BIGINT'"):
        scored(sql, training, training + "3.0\n")
    advised = "SELECT vocab(v) AS r FROM read_csv('t', types => {'v': 'BIGINT'})"
    assert scored(advised, training, training + "3.0\n") == [0, 1]
    assert scored("SELECT v + 1 AS r FROM t", "v\n1\n", "v\n1e20\n") == [1e20]


def test_times_that_come_as_text_follow_the_same_rule_for_zones():
    assert scored(HOUR, WITH_OFFSET, column(["2024-03-01T06:00:00+08:00", "2024-02-29T22:00:00Z"])) == [
        22,
        22,
    ]
    assert scored(HOUR, NAIVE[0], column(["2024-03-01 06:00:00", "2024-03-01", None])) == [6, 0, None]
    for training, new in [(WITH_OFFSET, "2024-03-01 06:00:00"), (NAIVE[0], "2024-03-01T06:00:00-02:00")]:
        with pytest.raises(colfeed.DataError, match="either of two hours"):
            scored(HOUR, training, column([new]))


def test_text_that_comes_typed_gets_a_warning():
    with pytest.warns(colfeed.ColfeedWarning, match="v was text in training, and is BOOLEAN here"):
        scored("SELECT vocab(v) AS r FROM t", column(["True", "unknown"]), column([True]))


@pytest.mark.filterwarnings("ignore:the label leaks")
def test_an_unseen_label_is_refused_beside_a_feature_with_the_same_vocabulary():
    with pytest.raises(colfeed.DataError, match="the label 'z' is not in its vocabulary"):
        scored("SELECT vocab(v) AS r, vocab(v) AS label FROM t", column(["x"]), column(["z"]))
