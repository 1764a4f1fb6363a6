"""`ASOF JOIN` against pandas' `merge_asof` and DuckDB."""

import colfeed
import duckdb
import numpy as np
import pandas as pd
import pytest
from support import table_of, write

DIRECTIONS = {
    ">=": ("backward", True),
    ">": ("backward", False),
    "<=": ("forward", True),
    "<": ("forward", False),
}


def tables(left_rows, right_rows, times=400):
    """Neither is in order, and `l` and `r` number their rows. The right has ties, and lacks the key 0."""
    rng = np.random.default_rng(0)
    left = pd.DataFrame(
        {
            "l": range(left_rows),
            "k": rng.integers(0, 9, left_rows),
            "t": rng.integers(-5, times + 5, left_rows),
        }
    )
    right = pd.DataFrame(
        {
            "r": range(right_rows),
            "k": rng.integers(1, 11, right_rows),
            "t": rng.integers(0, times, right_rows),
        }
    )
    return left, right


def from_pandas(left, right, operator, by):
    direction, takes_equal = DIRECTIONS[operator]
    sides = [side.sort_values("t", kind="stable") for side in (left, right)]
    joined = pd.merge_asof(
        *sides, on="t", by=by, direction=direction, allow_exact_matches=takes_equal
    ).sort_values("l")
    return [None if pd.isna(r) else int(r) for r in joined.r]


@pytest.mark.parametrize("operator", DIRECTIONS)
@pytest.mark.parametrize("by", ["k", None])
@pytest.mark.parametrize("memory_limit", [None, 2 << 20, 1 << 30], ids=["no-limit", "spilling", "fitting"])
def test_equals_merge_asof_in_the_order_of_the_left_side(operator, by, memory_limit, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 500)
    left, right = tables(60_000, 40_000, times=9000)
    for name, table in [("a", left), ("b", right)]:
        for at, rows in enumerate(np.array_split(table.index, 2)):
            write(f"{name}/{at}.csv", table.loc[rows].to_csv(index=False))
    on = "ON a.k = b.k" if by else ""
    sql = (
        f"SELECT l, r, tensor(r, fill => -1) AS packed FROM 'a' "
        f"ASOF JOIN 'b' MATCH_CONDITION (a.t {operator} b.t) {on}"
    )
    got, expected = table_of(sql, memory_limit=memory_limit), from_pandas(left, right, operator, by)
    assert got["l"].to_pylist() == list(left.l)
    assert got["r"].to_pylist() == expected
    assert got["packed"].to_pylist() == [[-1 if r is None else r] for r in expected]


@pytest.mark.parametrize("memory_limit", [None, 1 << 20])
@pytest.mark.parametrize(
    "time",
    ["t", "t / 8.0", "CAST(t AS DECIMAL(20, 2))", "lpad(CAST(t + 10 AS VARCHAR), 8, '0')", "to_timestamp(t)"],
)
def test_equals_duckdb_with_nulls_and_keys_of_any_type(time, memory_limit):
    left, right = tables(3000, 20_000, times=20_000)
    right = right.drop_duplicates(["k", "t"])
    left, right = (side.astype("Int64") for side in (left, right))
    left.loc[::7, "k"] = left.loc[::11, "t"] = right.loc[::5, "k"] = right.loc[::13, "t"] = None
    sides = ", ".join(
        f"{name} AS (SELECT {number}, 'key' || CAST(k % 3 AS VARCHAR) AS one, k > 4 AS other, k, "
        f"{time} AS t FROM {table})"
        for name, number, table in [("a", "l", "lefts"), ("b", "r", "rights")]
    )
    keys, both = "a.one = b.one AND b.other = a.other AND a.k = b.k", {"lefts": left, "rights": right}
    oracle = duckdb.connect()
    for name, table in both.items():
        oracle.register(name, table)
    expected = oracle.sql(
        f"WITH {sides} SELECT r FROM a ASOF LEFT JOIN b ON {keys} AND a.t > b.t ORDER BY l"
    ).fetchall()
    got = table_of(
        f"WITH {sides} SELECT r FROM a ASOF JOIN b MATCH_CONDITION (b.t < a.t) ON {keys}",
        both,
        memory_limit=memory_limit,
    )
    assert got["r"].to_pylist() == [r for (r,) in expected]


def test_a_filter_on_the_right_side_comes_after_the_match():
    left, right = tables(500, 300)
    got = table_of(
        "SELECT l, r FROM a ASOF JOIN b MATCH_CONDITION (a.t >= b.t) USING (k) WHERE r % 2 = 0",
        {"a": left, "b": right},
    )
    expected = [
        (at, r) for at, r in enumerate(from_pandas(left, right, ">=", "k")) if r is not None and r % 2 == 0
    ]
    assert list(zip(*got.to_pydict().values(), strict=True)) == expected


def test_nan_and_an_empty_side_match_nothing():
    write("a.csv", "t\n1.0\n5.0\n")
    join = (
        "SELECT b.t FROM (SELECT t FROM 'a.csv' UNION ALL SELECT 'nan'::DOUBLE) a "
        "ASOF JOIN ({}) b MATCH_CONDITION (a.t {} b.t)"
    )
    assert table_of(join.format("SELECT 2 AS t", ">="))["t"].to_pylist() == [None, 2, None]
    assert table_of(join.format("SELECT 'nan'::DOUBLE AS t", "<"))["t"].to_pylist() == [None] * 3
    assert table_of(join.format("SELECT t FROM 'a.csv' WHERE t > 9", ">="))["t"].to_pylist() == [None] * 3


@pytest.mark.parametrize("settings", [{"shuffle": True}, {"shuffle_blocks": 600}])
def test_a_loader_fits_and_shuffles_it(settings):
    left, right = tables(3000, 300)
    write("a.csv", left.to_csv(index=False))
    sql = (
        "SELECT l, minmax(coalesce(r, -1)) AS r FROM 'a.csv' "
        "ASOF JOIN b MATCH_CONDITION (a.t >= b.t) ON a.k = b.k"
    )
    got = pd.concat(
        map(pd.DataFrame, colfeed.Loader(sql, {"b": right}, format="numpy", **settings))
    ).sort_values("l")
    expected = np.array([0 if r is None else r + 1 for r in from_pandas(left, right, ">=", "k")])
    np.testing.assert_allclose(got.r, expected / expected.max(), rtol=1e-6)


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("MATCH_CONDITION (a.t = b.t)", "must compare one side of the join with the other by >="),
        ("MATCH_CONDITION (a.t >= a.k)", "must compare one side"),
        (
            "MATCH_CONDITION (a.t >= b.t) ON a.k = b.k AND r > 3",
            "only equalities between its two sides, not r > 3",
        ),
        ("MATCH_CONDITION (a.t >= b.time)", "there is no column time"),
        ("ON a.k = b.k AND a.t >= b.t", "MATCH_CONDITION"),
    ],
)
def test_other_conditions_are_refused(clauses, message):
    left, right = tables(5, 5)
    with pytest.raises(colfeed.SqlError, match=message):
        colfeed.query(f"SELECT * FROM a ASOF JOIN b {clauses}", {"a": left, "b": right})


def test_a_random_filter_samples_only_the_result():
    left, _ = tables(2000, 0)
    got = table_of(
        "SELECT a.l, b.l AS r FROM t a ASOF JOIN t b MATCH_CONDITION (a.l >= b.l) WHERE random() < 0.5",
        {"t": left},
    )
    assert 800 < len(got) < 1200 and got["l"] == got["r"].cast(got["l"].type)


def test_two_joins_and_a_window_share_a_small_limit():
    left, right = tables(100_000, 100_000, times=50_000)
    sql = """SELECT l, history(coalesce(b.r, -1) + coalesce(c.r, -1), 1, pad => 0)
        OVER (ORDER BY l) AS w FROM a
        ASOF JOIN b MATCH_CONDITION (a.t >= b.t) ON a.k = b.k ASOF JOIN b c MATCH_CONDITION (a.t < c.t)"""
    for name, table in [("a", left), ("b", right)]:
        write(f"{name}.csv", table.to_csv(index=False))
    matches = [from_pandas(left, right, ">=", "k"), from_pandas(left, right, "<", None)]
    expected = [[sum(-1 if r is None else r for r in pair)] for pair in zip(*matches, strict=True)]
    assert table_of(sql, {"a": "a.csv", "b": "b.csv"}, memory_limit=8 << 20)["w"].to_pylist() == expected
