"""Exports, as other readers and a shell see them."""

import resource
import subprocess
from pathlib import Path

import colfeed
import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from support import COLFEED, command, counting, ids, rows_of, running, wait_for, write

READERS = {
    "pyarrow": lambda path: pq.read_table(path).to_pylist(),
    "Polars": lambda path: pl.read_parquet(path).to_dicts(),
    "DuckDB": lambda path: (
        duckdb.read_parquet(path + "/**/*.parquet" * Path(path).is_dir()).to_arrow_table().to_pylist()
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int32", "uint8"])
def test_other_readers_get_the_values_of_both_layouts(reader, dtype):
    write("t.csv", "a,b,name\n" + "".join(f"{n % 250},{n % 7},n{n}\n" for n in range(3000)))
    sql = f"SELECT tensor(a, b, shape => [2, 1], dtype => '{dtype}') AS x, name FROM 't.csv'"
    colfeed.export(sql, "tensors.parquet")
    colfeed.export(sql, "flat.parquet", flat=True)
    rows = [(n % 250, n % 7, f"n{n}") for n in range(3000)]
    assert READERS[reader]("tensors.parquet") == [{"x": [a, b], "name": name} for a, b, name in rows]
    assert READERS[reader]("flat.parquet") == [{"a": a, "b": b, "name": name} for a, b, name in rows]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("compression", ["zstd", "snappy", "lz4", "gzip", "none"])
def test_other_readers_take_a_folder_of_splits_and_shards(reader, compression):
    sql = (
        f"SELECT id, tensor(a, b) AS x, split(id, train => 0.7, valid => 0.3) AS split FROM '{counting(100)}'"
    )
    colfeed.export(sql, "out", by_split=True, shards=3, compression=compression)
    assert sorted(READERS[reader]("out"), key=lambda row: row["id"]) == rows_of(sql)
    written = pq.read_metadata("out/valid/part-00002.parquet").row_group(0).column(1).compression
    assert written.lower().startswith(compression.replace("none", "uncompressed"))


def test_a_shuffled_export_has_the_loaders_order():
    sql = f"SELECT id FROM '{counting(1000)}'"
    colfeed.export(sql, "out", shuffle=True, seed=7, shards=3)
    assert pq.read_table("out")["id"].to_pylist() == ids(colfeed.Loader(sql, shuffle=True, seed=7))


@pytest.mark.parametrize("flags", [[], ["--shards=1"]], ids=["file", "folder"])
def test_a_kill_or_a_full_disk_leaves_the_old_output(flags):
    command("export", "SELECT 7 AS id", "-o", "out.parquet", *flags)
    endless = [
        "export",
        "SELECT random() AS id FROM range(1000000000000)",
        "-o",
        "out.parquet",
        "--overwrite",
        *flags,
    ]
    full = command(
        *endless, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    )
    assert "out.parquet" in full.stderr and "File too large" in full.stderr
    assert not list(Path().glob(".colfeed-*"))

    with running(COLFEED, *endless, stderr=subprocess.DEVNULL):
        wait_for(lambda: any(file.stat().st_size for file in Path().glob(".colfeed-*/*")))
    assert rows_of("SELECT id FROM '.'") == [{"id": 7}]
    assert duckdb.sql("SELECT id FROM './**/*.parquet'").fetchall() == [(7,)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_name_that_ends_in_csv_gets_csv(shuffle, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 97)
    notes = [None if n % 9 == 0 else f'a, "{n}"\nb' for n in range(3000)]
    table = pl.DataFrame({"id": range(3000), "x": [n / 7 for n in range(3000)], "note": notes})
    sql = "SELECT id, note, tensor(x, id, dtype => 'float64') AS t FROM t"
    for name in ("out.csv", "out.parquet"):
        assert colfeed.export(sql, name, {"t": table}, flat=True, shuffle=shuffle) == 3000
    assert pl.read_csv("out.csv").rows() == pl.read_parquet("out.parquet").rows()
    assert pl.read_csv("out.csv").sort("id")["id", "x", "note"].equals(table)
    colfeed.export(sql, "out.csv", {"t": table}, overwrite=True)
    read_back = rows_of("SELECT tensor(t, dtype => 'float64') AS t FROM 'out.csv'")
    assert read_back == [{"t": [n / 7, n]} for n in range(3000)]
    colfeed.export(sql + " WHERE id < 0", "none.csv", {"t": table})
    assert Path("none.csv").read_text() == "id,note,t\n"
