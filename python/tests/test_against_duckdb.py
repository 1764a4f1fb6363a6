"""Generated queries give what DuckDB gives. Our binder is a second front end, and DataFusion has faults."""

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
