"""Parquet as other programs write it, against pyarrow's own reading."""

import datetime as dt
import decimal
import warnings
from pathlib import Path

import colfeed
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from support import rows_of, table_of, write

pytestmark = pytest.mark.filterwarnings("ignore::colfeed.ColfeedWarning")
ROWS = 6000


def every_kind(rows=ROWS):
    """Each value tells its row. The gaps are single, scattered, in long runs, or everywhere."""
    id = np.arange(rows)
    kinds = {
        "f32": pa.array(id / 8, pa.float32()),
        "f64": pa.array(id / 3),
        "f16": pa.array((id % 2000).astype(np.float16)),
        "i8": pa.array(id % 251 - 125, pa.int8()),
        "u16": pa.array(id * 7 % 65_000, pa.uint16()),
        "i32": pa.array(-id * 1001, pa.int32()),
        "u32": pa.array(2**32 - 1 - id, pa.uint32()),
        "i64": pa.array(id * 10**12),
        "runs": pa.array(id // 700),
        "day": pa.array(id.astype(np.int32), pa.date32()),
        "time": pa.array(id * 10**6, pa.timestamp("us", "UTC")),
        "word": pa.array([f"w{n % 37}" if n % 11 else "" for n in id]),
        "text": pa.array([f"röw {n}" * (n % 4) for n in id]),
        "flag": pa.array(id % 3 == 0),
        "money": pa.array([decimal.Decimal(int(n)) / 100 for n in id], pa.decimal128(12, 2)),
        "items": pa.array([list(range(n, n + n % 4)) for n in id]),
    }
    masks = {"": None, "_few": id % 13 == 5, "_runs": id // 450 % 3 == 1, "_all": id >= 0}
    columns = {
        name + suffix: values if mask is None else values.take(pa.array(id, mask=mask))
        for name, values in kinds.items()
        for suffix, mask in masks.items()
    }
    elements = np.arange(rows * 3, dtype=np.float32)
    columns["point"] = pa.FixedSizeListArray.from_arrays(pa.array(elements), 3)
    columns["point_few"] = pa.FixedSizeListArray.from_arrays(pa.array(elements, mask=elements % 17 == 0), 3)
    return pa.table({"id": id} | columns)


SMALL_PAGES = {"data_page_size": 600, "write_batch_size": 90, "row_group_size": 2500}
WRITERS = {
    "default": lambda table, path: pq.write_table(table, path),
    "small pages": lambda table, path: pq.write_table(table, path, **SMALL_PAGES),
    "version 2": lambda table, path: pq.write_table(
        table, path, data_page_version="2.0", compression="zstd", write_page_index=True, **SMALL_PAGES
    ),
    "full dictionary": lambda table, path: pq.write_table(
        table, path, dictionary_pagesize_limit=2000, compression="gzip", **SMALL_PAGES
    ),
    "plain": lambda table, path: pq.write_table(
        table, path, use_dictionary=False, compression="none", write_page_checksum=True, **SMALL_PAGES
    ),
    "other encodings": lambda table, path: pq.write_table(
        table,
        path,
        use_dictionary=False,
        compression="lz4",
        column_encoding={
            name: encoding
            for kind, encoding in {
                "f32": "BYTE_STREAM_SPLIT",
                "f64": "BYTE_STREAM_SPLIT",
                "f16": "BYTE_STREAM_SPLIT",
                "i32": "BYTE_STREAM_SPLIT",
                "i64": "DELTA_BINARY_PACKED",
                "word": "DELTA_BYTE_ARRAY",
                "text": "DELTA_LENGTH_BYTE_ARRAY",
            }.items()
            for name in table.column_names
            if name.split("_")[0] == kind
        },
        **SMALL_PAGES,
    ),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(
        path, row_group_size=2500, data_page_size=600
    ),
    "duckdb": lambda table, path: duckdb.from_arrow(
        table.drop_columns([name for name in table.column_names if name.startswith("f16")])
    ).write_parquet(path, row_group_size=2048),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("piece_rows", [173, 10**6])
def test_every_encoding_reads_as_pyarrow_reads_it(writer, piece_rows, monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", piece_rows)
    WRITERS[writer](every_kind(), "t.parquet")
    expected = pq.read_table("t.parquet")
    # Without the lists, no column needs the row group to be decoded whole.
    for names in (expected.column_names, [name for name in expected.column_names if "items" not in name]):
        found = table_of(f"SELECT {', '.join(names)} FROM 't.parquet'", threads=4)
        for name in names:
            assert found[name].to_pylist() == expected[name].to_pylist(), name


@pytest.mark.parametrize("writer", ["small pages", "full dictionary", "other encodings"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tensor_of_many_columns_has_each_cell_in_its_place(writer, dtype, monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", 173)
    table = every_kind()
    WRITERS[writer](table, "t.parquet")
    names = [name for name in table.column_names if name[0] in "fiu" and not name.startswith("items")]
    expected = np.column_stack([table[name].cast("float64", safe=False).to_numpy() for name in names])
    for option, gap in [("", np.nan), (", fill => -7", -7)]:
        sql = f"SELECT tensor({', '.join(names)}, dtype => '{dtype}'{option}) AS x FROM 't.parquet'"
        found = np.concatenate([batch["x"] for batch in colfeed.Loader(sql, format="numpy", threads=4)])
        np.testing.assert_array_equal(found, np.where(np.isnan(expected), gap, expected).astype(dtype))


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip"])
@pytest.mark.parametrize("shuffle_blocks", [None, 9000])
def test_numbers_that_hardly_repeat_keep_their_rows_through_a_dictionary(compression, shuffle_blocks):
    id = np.arange(70_001)
    random = np.random.default_rng(0).random((3, len(id)))
    random[1, id % 37 == 0] = np.nan
    # The last column's dictionary fills up within each row group.
    columns = {
        "a": random[0].astype("f4"),
        "b": pa.array(random[1].astype("f4"), from_pandas=True),
        "c": random[2],
    }
    options = {"row_group_size": 30_000, "dictionary_pagesize_limit": 200_000, "data_page_size": 9000}
    pq.write_table(pa.table({"id": id} | columns), "t.parquet", compression=compression, **options)
    sql = "SELECT id, tensor(a .. c) AS x FROM 't.parquet'"
    batches = list(
        colfeed.Loader(sql, batch_size=999, format="numpy", threads=4, shuffle_blocks=shuffle_blocks)
    )
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in ("id", "x")}
    np.testing.assert_array_equal(found["x"][np.argsort(found["id"])], random.T.astype("f4"))


def test_missing_cells_are_counted_whether_null_or_nan():
    pq.write_table(pa.table({"a": [1.0, 2.0, None] * 500, "b": [1.0, float("nan"), 3.0] * 500}), "t.parquet")
    with pytest.warns(colfeed.ColfeedWarning, match=r"1,?000 .*line 2, column b"):
        table_of("SELECT tensor(a, b) FROM 't.parquet'")


@pytest.mark.parametrize("writer", ["small pages", "full dictionary", "plain", "polars"])
def test_ids_from_dictionaries_equal_those_from_the_texts(writer, monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", 173)
    table = every_kind().select(["id", "word", "word_few", "word_all", "text_runs"])
    WRITERS[writer](table, "t.parquet")
    sql = """WITH rows AS (SELECT *, CASE WHEN id < 4000 THEN 'train' ELSE 'test' END AS split FROM t)
        SELECT vocab(word) AS a, vocab(word_few .. text_runs) AS b, hash_bucket(word .. text_runs, 97) AS c,
        hash_bucket(text_runs, 1000) AS d, vocab(text_runs, max_size => 9) AS e, word, split
        FROM rows WHERE word <> 'w3'"""
    found = table_of(sql, {"t": "t.parquet"})
    # A concatenation is no plain column, so it is mapped cell by cell.
    spelled = ", ".join(f"{name} || '' AS {name}" for name in table.column_names[1:])
    assert found.to_pylist() == rows_of(
        sql.replace("FROM t)", f"FROM (SELECT id, {spelled} FROM t))"), {"t": table}
    )
    # The dictionary has 'w3', and no row that is kept has it.
    words = sorted({*table["word"].to_pylist()} - {"w3"})
    assert found["a"].to_pylist() == [words.index(word) for word in found["word"].to_pylist()]


def test_a_category_that_no_row_has_is_not_in_the_vocabulary():
    frame = pd.DataFrame({"c": pd.Categorical(["b", "d", None, "b"] * 50, categories=list("dcba"))})
    frame.to_parquet("t.parquet")
    for source in ("t.parquet", frame):
        loader = colfeed.Loader("SELECT vocab(c) AS id FROM t", {"t": source}, batch_size=4)
        assert loader.schema["id"].vocabularies[0].values == ["b", "d"]
        assert next(iter(loader))["id"].tolist() == [0, 1, 2, 0]


def folder_of(**tables):
    for name, table in tables.items():
        Path("t").mkdir(exist_ok=True)
        pq.write_table(pa.table(table), f"t/{name}.parquet")


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_folders_are_typed_columns_after_the_files_own(format):
    frame = pd.DataFrame(
        {
            "id": range(12),
            "site": [7, 8, -1] * 4,
            "day": [dt.date(2024, 2, 28), dt.date(2024, 2, 29)] * 6,
            "city": ["a b/c", "Köln=1", None, "10%"] * 3,
        }
    )
    keys = ["site", "day", "city"]
    pa.dataset.write_dataset(
        pa.table(frame), "t", format=format, partitioning=keys, partitioning_flavor="hive"
    )
    for path in ("t", "./t/", "t/*/*/*/*", f"file://{Path('t').resolve()}"):
        assert rows_of("SELECT * FROM t ORDER BY id", {"t": path}) == pa.table(frame).to_pylist()
    # A folder that the path spells out is no column.
    assert table_of("SELECT * FROM 't/site=7'").column_names == ["id", "day", "city"]
    assert rows_of("SELECT tensor(id, site) AS x FROM 't' WHERE id = 4") == [{"x": [4, 8]}]


@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["01", "12"], [1, 12]),
        (["0.5", "2.0"], [0.5, 2.0]),
        (["007", "7"], ["007", "7"]),
        (["10.00", "2.50"], [10.0, 2.5]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["1.10", "1.9"], ["1.10", "1.9"]),
        (["False", "true"], [False, True]),
        (["1", "99999999999999999999"], ["1", "99999999999999999999"]),
        (["2023-02-28", "2023-02-29"], ["2023-02-28", "2023-02-29"]),
    ],
)
def test_no_two_folders_become_one_value(folders, values):
    for folder in folders:
        Path(f"t/k={folder}").mkdir(parents=True)
        write(f"t/k={folder}/0.csv", "x\n1\n")
    found = table_of("SELECT k FROM 't'")["k"].to_pylist()
    assert (found, list(map(type, found))) == (values, list(map(type, values)))


def test_a_saved_fit_keeps_the_columns_that_its_star_stood_for():
    folder_of(a={"x": [1.0, 3.0], "y": [2.0, 6.0]})
    sql = "SELECT minmax(tensor(*)) AS features FROM t"
    fit = colfeed.Loader(sql, {"t": "t"}).fit
    pq.write_to_dataset(pa.table({"x": [2.0], "y": [3.0], "site": [7]}), "new", partition_cols=["site"])
    assert next(iter(colfeed.Loader(sql, {"t": "new"}, fit=fit)))["features"].tolist() == [[0.5, 0.25]]


def test_the_index_of_pandas_is_hidden_and_can_be_named():
    frame = pd.DataFrame({"a": [10.0, 11, 12, 13], "b": [20.0, 21, 22, 23]})
    Path("t").mkdir()
    frame.to_parquet("t/0.parquet")
    frame.iloc[[2, 0, 3, 1]].to_parquet("t/1.parquet")
    frame.to_parquet("t/2.parquet")
    assert table_of("SELECT * FROM 't/1.parquet'").column_names == ["a", "b"]
    found = table_of("SELECT tensor(*) AS x, __index_level_0__ AS index FROM 't'").to_pydict()
    assert found["x"] == frame.iloc[[0, 1, 2, 3, 2, 0, 3, 1, 0, 1, 2, 3]].to_numpy().tolist()
    assert found["index"] == [None] * 4 + [2, 0, 3, 1] + [None] * 4


def test_the_index_of_pandas_can_be_named_above_a_star():
    frame = pd.DataFrame({"a": [10.0, 11, 12], "b": [20.0, 21, 22]}).iloc[[2, 0, 1]]
    Path("t/site=7").mkdir(parents=True)
    frame.to_parquet("t/site=7/0.parquet")
    rows = "WITH rows AS (SELECT *, 1 AS one FROM (SELECT t.* FROM 't')) "
    assert table_of(rows + "SELECT * FROM rows").column_names == ["a", "b", "site", "one"]
    with_index = frame.assign(index=frame.index).to_numpy().tolist()
    for sql, expected in {
        rows
        + "SELECT tensor(* EXCLUDE (site, one, __index_level_0__)) AS x FROM rows": frame.to_numpy().tolist(),
        rows + "SELECT tensor(a, b, __index_level_0__) AS x FROM rows": with_index,
        "SELECT tensor(a .. __index_level_0__) AS x FROM 't'": with_index,
        "SELECT tensor(p, q, index) AS x FROM 't/site=7' AS t(p, q, index)": with_index,
        "SELECT tensor(*) AS x FROM 't' AS t(p, q)": frame.to_numpy().tolist(),
    }.items():
        assert table_of(sql)["x"].to_pylist() == expected, sql


def test_a_column_that_the_query_makes_keeps_its_name_beside_a_folder():
    pq.write_to_dataset(pa.table({"x": [1, 2], "day": [8, 13]}), "t", partition_cols=["day"])
    sql = "WITH rows AS (SELECT *, day % 7 AS Day FROM 't') SELECT * FROM rows ORDER BY x"
    assert rows_of(sql) == [{"x": 1, "Day": 1}, {"x": 2, "Day": 6}]


def test_a_fit_reads_folders_as_training_did():
    for folder in ("old/store=007/rate=0.5", "old/store=A12/rate=1.5", "new/store=007/rate=0.5"):
        Path(folder).mkdir(parents=True)
        write(f"{folder}/0.csv", "1,2\n3,4\n")
    sql = "SELECT tensor(Col1, rate * 2) AS features, vocab(store) AS store FROM t"
    fit = colfeed.Loader(sql, {"t": "old"}).fit
    (batch,) = colfeed.Loader(sql, {"t": "new"}, fit=fit)
    assert (batch["features"].tolist(), batch["store"].flatten().tolist()) == ([[1, 1], [3, 1]], [0, 0])


def test_a_cache_and_a_state_know_the_folders():
    pq.write_to_dataset(pa.table({"x": range(10), "day": [3] * 10}), "t", partition_cols=["day"])

    def loader(path):
        return colfeed.Loader("SELECT * FROM t", {"t": path}, shuffle=True, batch_size=4)

    assert list(next(iter(loader("t/day=3")))) == ["x"]
    stopped = loader("t")
    assert list(next(iter(stopped))) == ["x", "day"]
    state = stopped.state_dict()
    Path("t/day=3").rename("t/day=4")
    with pytest.raises(colfeed.SettingError, match="folders had other values"):
        loader("t").load_state_dict(state)


def test_the_fields_of_structs_are_matched_by_name():
    folder_of(a={"place": [{"lat": 1.0, "lon": 2.0}]}, b={"place": [{"lon": 4.0, "lat": 3.0}]})
    assert table_of("SELECT place.lat AS lat FROM 't'")["lat"].to_pylist() == [1, 3]
    folder_of(b={"place": [{"lng": 4.0, "lat": 3.0}]})
    with pytest.raises(colfeed.DataError, match="column place is"):
        table_of("SELECT place.lat FROM 't'")


def test_categories_that_are_numbers_get_their_ids():
    frame = pd.DataFrame({"c": pd.Categorical([1.0, 2.0, 2.5, 1.0] * 50)})
    (batch,) = colfeed.Loader("SELECT vocab(c) AS id FROM t", {"t": frame}, batch_size=200)
    assert batch["id"].flatten().tolist() == frame["c"].cat.codes.tolist()


def test_a_footer_that_has_lost_the_count_of_a_row_group_is_refused():
    pq.write_table(pa.table({"id": range(80)}), "t.parquet", row_group_size=57)
    content = Path("t.parquet").read_bytes()
    # The last count of 23 is the second row group's own. Thrift writes it after its type, and doubled.
    at = content.rindex(bytes([0x16, 2 * 23])) + 1
    Path("t.parquet").write_bytes(content[:at] + b"\0" + content[at + 1 :])
    assert pq.read_metadata("t.parquet").row_group(1).num_rows == 0
    with pytest.raises(colfeed.DataError, match="t.parquet.*row group 1 do not add up"):
        table_of("SELECT count(*) FROM 't.parquet'")


def tensors(shape, permutation=None, dtype=np.float32, rows=500):
    width = int(np.prod(shape))
    storage = pa.FixedSizeListArray.from_arrays(pa.array(np.arange(rows * width).astype(dtype)), width)
    kind = pa.fixed_shape_tensor(storage.type.value_type, shape, permutation=permutation)
    return pa.ExtensionArray.from_storage(kind, storage)


@pytest.mark.parametrize(
    ("shape", "permutation"),
    [([2, 3], None), ([2, 3], [1, 0]), ([2, 3, 4], [2, 0, 1]), ([2, 3, 4], [1, 2, 0])],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_a_fixed_shape_tensor_has_its_shape_and_its_order(shape, permutation, dtype, monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", 37)
    column = tensors(shape, permutation, dtype)
    pq.write_table(pa.table({"x": column}), "t.parquet", row_group_size=400)
    # With three dimensions, pyarrow 27 gives some elements twice, so numpy follows the specification here.
    stored = column.storage.flatten().to_numpy().reshape(-1, *shape)
    expected = stored.transpose(0, *np.add(permutation, 1)) if len(shape) > 2 else column.to_numpy_ndarray()
    assert expected.shape == column.to_numpy_ndarray().shape
    for source in ("t.parquet", pa.table({"x": column})):
        batches = colfeed.Loader("SELECT x FROM t", {"t": source}, format="numpy")
        np.testing.assert_array_equal(np.concatenate([batch["x"] for batch in batches]), expected)


def test_files_whose_tensors_differ_in_shape_are_refused_only_if_those_are_used():
    folder_of(a={"x": tensors([2, 3]), "id": range(500)}, b={"x": tensors([3, 2]), "id": range(500)})
    with pytest.raises(colfeed.DataError, match=r"x is float32\[3, 2\] in t/b.parquet, but float32\[2, 3\]"):
        table_of("SELECT x FROM 't'")
    assert rows_of("SELECT sum(id) AS sum FROM 't'") == [{"sum": 499 * 500}]


def test_parquet_is_read_whatever_it_is_called():
    table = pa.table({"id": range(5)})
    Path("bare").mkdir()
    for name in ("df.parquet.gzip", "df.parquet.snappy", "bare/000000_0", "bare/000001_0", "odd.csv"):
        pq.write_table(table, name, compression="gzip")
    assert (
        table_of("SELECT * FROM 'df.parquet.gzip'") == table_of("SELECT * FROM 'df.parquet.snappy'") == table
    )
    assert table_of("SELECT * FROM 'bare'") == pa.concat_tables([table, table])
    assert table_of("SELECT * FROM read_parquet('odd.csv')") == table
    assert rows_of("SELECT * FROM t", {"t": write("marks", "PAR1,PAR2\n1,2\n3,4\n")})[1] == {
        "PAR1": 3,
        "PAR2": 4,
    }
    with pytest.raises(colfeed.DataError, match="marks: the file is damaged, or of another format"):
        table_of("SELECT * FROM read_parquet('marks')")


@pytest.mark.parametrize("other", [pa.decimal128(9, 3), pa.float64(), pa.int64()])
def test_a_decimal_beside_another_type_of_number_keeps_its_fraction(other):
    folder_of(
        a={"x": pa.array([decimal.Decimal("1.25"), decimal.Decimal("2.50")])},
        b={"x": pa.array([1, 2], pa.int8()).cast(other)},
    )
    assert table_of("SELECT x FROM 't'")["x"].to_pylist() == [1.25, 2.5, 1, 2]
    assert rows_of("SELECT x FROM 't' WHERE x > 2") == [{"x": 2.5}]


@pytest.mark.parametrize(
    "condition",
    [
        "x = 0.7",
        "x >= 0.7",
        "-0.7 < x",
        "x BETWEEN 0.7 AND 1.1",
        "x IN (0.1, 0.7)",
        "x < CAST(0.7 AS DOUBLE)",
    ],
)
def test_a_constant_is_compared_with_a_float32_as_one(condition):
    id = np.arange(-3000, 3000)
    pq.write_table(pa.table({"id": id, "x": (id // 100 / 10).astype("f4")}), "t.parquet", row_group_size=100)
    sql = f"SELECT id FROM 't.parquet' WHERE {condition}"
    assert table_of(sql)["id"].to_pylist() == duckdb.sql(sql).fetchnumpy()["id"].tolist()


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*) AS n FROM (SELECT f AS x FROM t UNION ALL SELECT d FROM t) WHERE x = 0.1",
        "SELECT count(*) AS n FROM t WHERE CASE WHEN f > 0.5 THEN f ELSE d END = 0.1",
        "SELECT count(*) AS n FROM (SELECT CASE WHEN f > 0.5 THEN f ELSE d END AS x FROM t) WHERE x = 0.1",
        "SELECT count(*) AS n FROM t WHERE abs(f) = 0.7",
        "SELECT count(*) AS n FROM t GROUP BY ROLLUP (f >= 0.7) ORDER BY n",
    ],
)
def test_a_constant_is_rounded_only_beside_what_really_is_a_float32(sql):
    values = np.array([0.1, 0.1, 0.7])
    t = pa.table({"f": values.astype("f4"), "d": values})
    assert table_of(sql, {"t": t})["n"].to_pylist() == [n for (n,) in duckdb.sql(sql).fetchall()]


def test_files_may_differ_in_how_they_store_a_column():
    many = [f"c{n}" for n in range(201)]
    one = {
        "category": pd.Categorical(["c1", "c0"] * 100 + ["c1"]),
        "time": pa.array(range(201), pa.timestamp("ms")),
        "items": pa.array([[n] for n in range(201)], pa.list_(pa.int32())),
        "word": pa.array(many).dictionary_encode(),
        "unused": range(201),
    }
    other = {
        "category": pd.Categorical(many),
        "time": pa.array(range(201), pa.timestamp("us")),
        "items": pa.array([[n, 2**40] for n in range(201)], pa.large_list(pa.int64())),
        "word": many,
        "unused": many,
    }
    folder_of(a=one, b=other)
    expected = [row for own in (one, other) for row in pa.table(own).drop_columns("unused").to_pylist()]
    assert rows_of("SELECT * EXCLUDE (unused) FROM 't'") == expected
    for use in ("unused", "tensor(unused)", "vocab(unused)"):
        with pytest.raises(colfeed.DataError, match="column unused is Utf8 in t/b.parquet, but Int64"):
            table_of(f"SELECT {use} FROM 't'")


def test_an_int96_timestamp_keeps_a_distant_date_or_its_nanoseconds():
    def as_spark_does(times, name):
        table = pa.table({"time": times, "nested": pa.StructArray.from_arrays([times], ["time"])})
        pq.write_table(table, name, use_deprecated_int96_timestamps=True, store_schema=False)
        assert pq.ParquetFile(name).schema.column(0).physical_type == "INT96"
        return table

    times = [dt.datetime(2020, 1, 2, 3, 4, 5, 6), None] * 20_000 + [
        dt.datetime(9999, 12, 31),
        dt.datetime(1, 1, 1),
    ]
    table = as_spark_does(pa.array(times), "distant.parquet")
    assert rows_of("SELECT * FROM 'distant.parquet'") == table.to_pylist()
    table = as_spark_does(pa.array([1_600_000_000_123_456_789], pa.timestamp("ns")), "fine.parquet")
    assert table_of("SELECT * FROM 'fine.parquet'") == table


@pytest.mark.parametrize(
    ("marker", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")]
)
def test_other_table_formats_are_refused_by_name(marker, name):
    folder_of(a={"id": [1]})
    write(f"t/{marker}", "{}")
    with pytest.raises(colfeed.DataError, match=f"t is a table of Apache {name}"):
        table_of("SELECT * FROM 't'")
    with pytest.warns(colfeed.ColfeedWarning, match=f"files of the {name} table t as they are"):
        assert rows_of("SELECT * FROM 't/*.parquet'") == [{"id": 1}]


@pytest.mark.parametrize("kept_bytes", [0, 3, 500, -9])
def test_a_file_that_is_cut_off_is_named(kept_bytes):
    folder_of(a={"id": range(500)}, b={"id": range(500)}, c={"id": range(500)})
    Path("t/b.parquet").write_bytes(Path("t/b.parquet").read_bytes()[:kept_bytes])
    with pytest.raises(colfeed.DataError, match="t/b.parquet: the file is damaged"):
        table_of("SELECT * FROM 't'")


def test_an_export_warns_before_its_footer_grows_large(monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", 1)
    sql = "SELECT one_hot(value % 1000, 1000) AS x FROM range(102)"
    with pytest.warns(colfeed.ColfeedWarning, match="its footer is growing large"):
        colfeed.export(sql, "one.parquet", flat=True, compression="none")
    with warnings.catch_warnings(action="error"):
        colfeed.export(sql, "several", flat=True, compression="none", shards=2)
