"""A filter skips folders, files and row groups, and never a row that it keeps."""

import datetime as dt
import decimal
import random
from pathlib import Path

import colfeed
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from servers import forward, s3_variables, serving
from support import bytes_read, rows_of, table_of

ROWS, GROUP_ROWS = 400, 20
NAN = float("nan")


def awkward_table():
    id = np.arange(ROWS)
    x = (id - 200) / 4
    x[[3, 390]], x[[47, 250]], x[60:80], x[200], x[201] = NAN, -NAN, NAN, -0.0, 0.0
    return pa.table(
        {
            "id": id,
            "x": pa.array(x, mask=id // 20 == 7),
            "y": pa.array(x[::-1].astype(np.float32)),
            "signed": pa.array((id - 200) // 3, pa.int8()),
            "unsigned": pa.array(id * 10**7, pa.uint32()),
            "gaps": pa.array(id, mask=(id // 20 % 3 == 0) | (id == 30)),
            "word": [f"{'aé日'[n // 140]}{n:03}" + "z" * (n % 2) * 100 for n in id],
            "day": [dt.date(2024, 1, 1) + dt.timedelta(int(n)) for n in id],
            "time": pa.array(id * 3_600_000, pa.timestamp("ms")),
            "money": pa.array([decimal.Decimal(int(n) - 200) / 100 for n in id]),
            "flag": id // 50 % 2 == 0,
        }
    )


OPERANDS = {
    "id": ["0", "19", "20", "399", "57.5"],
    "_line": ["1", "20", "21", "400"],
    "x": ["-50", "0", "-0.0", "12.25", "49.75", "CAST('NaN' AS DOUBLE)"],
    "y": ["-3.5", "0.1", "40"],
    "signed": ["-60", "0", "1000"],
    "CAST(signed AS BOOLEAN)": ["true", "false"],
    "CAST(id AS VARCHAR)": ["'100'", "'9'"],
    "-id": ["-30"],
    "unsigned": ["2147483648", "3500000000"],
    "gaps": ["0", "30", "110"],
    "word": ["'a100'", "'é'", "'日300'", "'é201z'"],
    "day": ["DATE '2024-03-01'", "TIMESTAMP '2024-01-20 12:00:00'", "'2024-06-01'"],
    "time": ["TIMESTAMP '1970-01-05 00:00:00.0005'", "DATE '1970-01-10'"],
    "CAST(time AS DATE)": ["DATE '1970-01-10'"],
    "money": ["-1.5", "0", "1.005"],
    "flag": ["true", "false"],
}


def condition(draw, depth):
    if depth > 0 and draw.random() < 0.6:
        one, other = condition(draw, depth - 1), condition(draw, depth - 1)
        return draw.choice([f"({one} AND {other})", f"({one} OR {other})", f"NOT ({one})"])
    column = draw.choice([*OPERANDS, "x", "x", "y"])
    one, other = draw.choices(OPERANDS[column], k=2)
    comparisons = [f"{column} {operator} {one}" for operator in ("=", "<>", "<", "<=", ">", ">=")]
    others = [f"{one} < {column}", f"{column} BETWEEN {one} AND {other}", f"{column} IN ({one}, {other})"]
    return draw.choice([*comparisons, *others, f"{column} IS NULL", f"{column} IS NOT NULL"])


@pytest.mark.parametrize("seed", range(4))
def test_any_filter_keeps_the_rows_that_it_keeps_of_a_table_in_memory(seed):
    table, draw = awkward_table(), random.Random(seed)
    pq.write_table(table, "t.parquet", row_group_size=GROUP_ROWS)
    pruned = 0
    for _ in range(100):
        sql = f"SELECT id, _line FROM t WHERE {condition(draw, 2)}"
        assert rows_of(sql, {"t": "t.parquet"}) == rows_of(sql, {"t": table}), sql
        pruned += "reads=" in str(rows_of(f"EXPLAIN {sql}", {"t": "t.parquet"}))
    assert pruned > 30


def test_nan_is_kept_from_row_groups_of_other_numbers():
    pq.write_table(awkward_table(), "t.parquet", row_group_size=GROUP_ROWS)
    ids = table_of("SELECT id FROM 't.parquet' WHERE x > 49.5")["id"].to_pylist()
    assert ids == [3, *range(60, 80), 390, 399]
    assert table_of("SELECT id FROM 't.parquet' WHERE x < -49.9")["id"].to_pylist() == [0, 47, 250]


def wide(rows):
    noise = np.random.default_rng(0).random((40, rows))
    id = np.arange(rows)
    return pa.table(
        {"id": id, "x": id / 2, "part": id * 100 // rows} | {f"f{n}": own for n, own in enumerate(noise)}
    )


@pytest.mark.parametrize(
    ("clause", "ids"),
    [
        ("WHERE id >= 198000", range(198_000, 200_000)),
        ("WHERE x BETWEEN 1000 AND 1999.5", range(2000, 4000)),
        ("WHERE x < 1000", range(2000)),
        ("WHERE part IN (7, 1000)", range(14_000, 16_000)),
        ("WHERE _line > 199990", range(199_990, 200_000)),
        ("LIMIT 5 OFFSET 2", range(2, 7)),
    ],
)
def test_a_hundredth_of_a_sorted_file_takes_a_twentieth_of_its_bytes(clause, ids):
    pq.write_table(wide(200_000), "t.parquet", row_group_size=2000)
    sql = f"SELECT id, _line, tensor(f0 .. f39) FROM 't.parquet' {clause}"
    found = table_of(sql)
    assert found["id"].to_pylist() == list(ids) == [line - 1 for line in found["_line"].to_pylist()]
    assert bytes_read(lambda: table_of(sql)) < Path("t.parquet").stat().st_size / 20


def test_a_count_reads_only_the_footer():
    pq.write_table(wide(50_000), "t.parquet", row_group_size=20_000)
    loader = colfeed.Loader("SELECT tensor(f0 .. f39) AS features FROM 't.parquet'", format="numpy")
    assert rows_of("SELECT count(*) AS n FROM 't.parquet'") == [{"n": 50_000}]
    assert bytes_read(lambda: rows_of("SELECT count(*) FROM 't.parquet'")) < 50_000
    assert bytes_read(lambda: len(loader)) < 1000
    assert loader.rows == 50_000


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_any_condition_on_folders_skips_them(format):
    pa.dataset.write_dataset(
        wide(100_000), "t", format=format, partitioning=["part"], partitioning_flavor="hive"
    )
    query = colfeed.query("SELECT id, tensor(f0 .. f39) FROM 't' WHERE part * part % 1000 = 49 AND part < 50")
    assert sorted(query.to_arrow()["id"].to_pylist()) == list(range(7000, 8000))
    assert bytes_read(query.to_arrow) < sum(file.stat().st_size for file in Path("t").glob("*/*")) / 20
    assert rows_of("SELECT count(*) AS n FROM 't' WHERE part = 100") == [{"n": 0}]


def test_each_footer_in_a_bucket_is_fetched_once(bucket, monkeypatch):
    table = wide(7000)
    for number in range(70):
        pq.write_table(
            table.slice(number * 100, 100), f"{bucket.name}/t/{number:02}.parquet", filesystem=bucket.files
        )
    requests = {"GET": [], "HEAD": []}

    def counting(request):
        requests[request.command].append(request.path)
        return forward(request, bucket.port)

    with serving(counting) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3_variables(port)["AWS_ENDPOINT_URL"])
        loader = colfeed.Loader(f"SELECT id FROM '{bucket.url}/t' WHERE id >= 6850", batch_size=1000)
        for _ in range(2):
            assert [batch["id"].tolist() for batch in loader] == [list(range(6850, 7000))]

    def by_file(method):
        return [requests[method].count(f"/{bucket.name}/t/{number:02}.parquet") for number in range(70)]

    assert by_file("GET") == [1] * 68 + [3, 3]
    # A listing does not show a Content-Encoding, so the first file is asked for its headers.
    assert by_file("HEAD") == [1] + [0] * 69
