"""Generated queries give what DuckDB gives. Our binder is a second front end, and DataFusion has faults."""

import itertools
import math
import os
from decimal import Decimal

import colfeed
import duckdb
import pyarrow.csv
import pytest
from generated_sql import query, tables

pytestmark = pytest.mark.filterwarnings("ignore::colfeed.ColfeedWarning")

# Raise it to search further.
QUERIES = int(os.environ.get("COLFEED_TEST_QUERIES", 600))
TABLES = tables()


def comparable(value):
    """A tensor has NaN where a list has NULL, and the two engines add floats in different orders."""
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, int | float | Decimal):
        return None if math.isnan(value) else round(float(value), 9) + 0.0
    return value


@pytest.fixture(scope="module")
def oracle():
    connection = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    for name, table in TABLES.items():
        connection.from_arrow(table).create(name)
    return connection


@pytest.mark.parametrize("seed", range(QUERIES))
def test_the_result_is_duckdbs(seed, oracle, monkeypatch):
    ours, theirs, is_ordered = query(seed)
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", [None, 7][seed // 5 % 2])
    bound = dict(TABLES)
    if seed // 10 % 2:
        for name, table in TABLES.items():
            pyarrow.csv.write_csv(table, f"{name}.csv")
            bound[name] = f"{name}.csv"
    result = colfeed.query(ours, bound).to_arrow()
    found = [
        comparable(list(row)) for row in zip(*(column.to_pylist() for column in result.columns), strict=True)
    ]
    expected = [comparable(list(row)) for row in oracle.execute(theirs).fetchall()]
    if not is_ordered:
        found, expected = sorted(found, key=repr), sorted(expected, key=repr)
    assert found == expected, ours


@pytest.mark.parametrize(
    "condition",
    [
        "p IS NOT DISTINCT FROM q AND r",
        "p IS DISTINCT FROM q OR r AND s",
        "s AND p IS DISTINCT FROM q OR r",
        "NOT p IS DISTINCT FROM q AND r",
        "s AND NOT p IS DISTINCT FROM q AND r OR q IS NOT DISTINCT FROM r AND p",
        "p IS DISTINCT FROM (q AND r)",
        "s AND (p IS DISTINCT FROM q OR r)",
    ],
)
def test_is_distinct_from_binds_more_tightly_than_and(condition):
    rows = itertools.product([True, False, None], repeat=4)
    t = pyarrow.table(dict(zip("pqrs", zip(*rows, strict=True), strict=True)))
    sql = f"SELECT {condition} AS kept FROM t"
    expected = [kept for (kept,) in duckdb.sql(sql).fetchall()]
    assert colfeed.query(sql, {"t": t}).to_arrow()["kept"].to_pylist() == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT a.id, b.id FROM t a JOIN t b ON a.x = b.d",
        "SELECT id, x > d, d = x, x BETWEEN d AND 2, x IN (d, 7) FROM t",
        "SELECT id FROM t WHERE x IN (SELECT d FROM t)",
        "SELECT id FROM t WHERE d NOT IN (SELECT x FROM t)",
        "SELECT id FROM t a WHERE EXISTS (SELECT 1 FROM t b WHERE b.d = a.x)",
    ],
)
def test_a_float_is_compared_with_a_decimal_as_a_float(sql):
    decimals = [Decimal(text) for text in ["0.30", "0.00", "1.50", "2.00", "0.10"]]
    t = pyarrow.table({"id": range(5), "x": [0.1 + 0.2, 1e-20, 1.5, 1e16, math.nan], "d": decimals})
    result = colfeed.query(sql, {"t": t}).to_arrow()
    found = zip(*(column.to_pylist() for column in result.columns), strict=True)
    assert sorted(found) == sorted(duckdb.sql(sql).fetchall())
