"""Delta tables that the `deltalake` package has written, against its own reading of them."""

import datetime as dt
import json
import pickle
import struct
import uuid
import zlib
from pathlib import Path

import colfeed
import pyarrow as pa
import pyarrow.compute
import pytest
from deltalake import DeltaTable, QueryBuilder, write_deltalake
from support import bytes_read, ids, rows_of, table_of


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", 13)


def rows(start, end):
    return pa.Table.from_pylist(
        [
            {
                "id": id,
                "city": ["a b", "Köln/10%", None][id % 3],
                "x": id / 4,
                "day": dt.date(2024, 1, 1 + id % 2),
                "time": dt.datetime(2024, 1, 1, tzinfo=dt.UTC) + dt.timedelta(hours=id),
                "place": {"row": id, "near": [{"name": f"n{id}"}] * (id % 3)} if id % 5 else None,
            }
            for id in range(start, end)
        ]
    )


def as_deltalake_reads(path, version=None):
    table = DeltaTable(path, version)
    return pa.table(QueryBuilder().register("t", table).execute("SELECT * FROM t ORDER BY id").read_all())


def assert_as_deltalake_reads(path="t", version=None):
    source = f"'{path}'" if version is None else f"read_delta('{path}', version => {version})"
    found = table_of(f"SELECT * FROM {source} ORDER BY id")
    assert found.column_names == [field.name for field in DeltaTable(path, version).schema().fields]
    assert found.to_pylist() == as_deltalake_reads(path, version).to_pylist()
    assert rows_of(f"SELECT count(*) AS n FROM {source}") == [{"n": len(found)}]
    return found


def log_entries():
    return sorted(Path("t/_delta_log").glob("*.json"))


def actions(kind):
    lines = [json.loads(line) for entry in log_entries() for line in entry.read_text().splitlines()]
    return [line[kind] for line in lines if kind in line]


def commit(*new_actions):
    version = int(log_entries()[-1].stem) + 1
    Path(f"t/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, new_actions)))


@pytest.mark.parametrize("partitions", [None, ["city", "day"]])
@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_each_version_has_its_live_rows(partitions, mapping):
    configuration = {"delta.columnMapping.mode": mapping}
    write_deltalake("t", rows(0, 100), partition_by=partitions, configuration=configuration)
    write_deltalake("t", rows(100, 150), mode="append")
    DeltaTable("t").delete("id % 7 = 0 AND id < 100")
    DeltaTable("t").create_checkpoint()
    DeltaTable("t").update({"x": "-x"}, predicate="id > 140")
    assert [len(assert_as_deltalake_reads(version=version)) for version in range(4)] == [100, 150, 135, 135]
    # With the first entries gone, only the checkpoint knows those files.
    for entry in log_entries()[:2]:
        entry.unlink()
    expected = assert_as_deltalake_reads().filter(pa.compute.field("city") == "a b")["id"].to_pylist()
    assert sorted(ids(colfeed.Loader("SELECT id FROM 't' WHERE city = 'a b' AND x < 1000"))) == expected


def test_a_column_that_was_added_later_is_null_in_older_files():
    write_deltalake("t", rows(0, 40).select(["id", "x"]))
    write_deltalake("t", rows(40, 80), mode="append", schema_mode="merge")
    assert assert_as_deltalake_reads()["day"].null_count == 40
    assert rows_of("SELECT count(*) AS n FROM 't' WHERE day IS NULL") == [{"n": 40}]


@pytest.mark.parametrize("mapping", ["name", "id"])
def test_renamed_columns_keep_their_values(mapping):
    write_deltalake(
        "t", rows(0, 60), partition_by=["day"], configuration={"delta.columnMapping.mode": mapping}
    )
    (metadata,) = actions("metaData")
    schema = json.loads(metadata["schemaString"])
    fields = {field["name"]: field for field in schema["fields"]}
    fields["x"]["name"], fields["city"]["name"], fields["day"]["name"] = "city", "x", "date"
    fields["place"]["type"]["fields"][0]["name"] = "line"
    fields["place"]["type"]["fields"].reverse()
    commit({"metaData": metadata | {"schemaString": json.dumps(schema), "partitionColumns": ["date"]}})
    found = rows_of("SELECT city, x, date, place.line AS line FROM 't' WHERE id = 7")
    assert found == [{"city": 1.75, "x": "Köln/10%", "date": dt.date(2024, 1, 2), "line": 7}]


Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def z85(data):
    words = struct.unpack(f">{-(-len(data) // 4)}I", data + bytes(-len(data) % 4))
    return "".join(Z85[word // 85**place % 85] for word in words for place in range(4, -1, -1))


def delete_by_vector(add, deleted, storage):
    """`deltalake` writes no deletion vectors, so this follows Delta's and Roaring's specifications."""
    roaring = struct.pack(f"<IIHHI{len(deleted)}H", 12346, 1, 0, len(deleted) - 1, 16, *deleted)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    vector = {"storageType": storage, "sizeInBytes": len(bitmap), "cardinality": len(deleted)}
    if storage == "i":
        vector["pathOrInlineDv"] = z85(bitmap)
    else:
        name = uuid.uuid4()
        content = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
        Path(f"t/deletion_vector_{name}.bin").write_bytes(content)
        vector |= {"pathOrInlineDv": z85(name.bytes), "offset": 1}
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit({"remove": remove}, {"add": add | {"deletionVector": vector}})


@pytest.mark.parametrize("storage", ["i", "u"])
def test_rows_in_a_deletion_vector_are_gone_on_every_path(storage):
    write_deltalake("t", rows(0, 300), configuration={"delta.enableDeletionVectors": "true"})
    cached = {"sql": "SELECT id FROM 't'", "cache": "disk"}
    assert ids(colfeed.Loader(**cached)) == list(range(300))
    deleted = [0, 1, *range(20, 60), 131, 299]
    delete_by_vector(*actions("add"), deleted, storage)
    live = [id for id in range(300) if id not in deleted]
    assert assert_as_deltalake_reads()["id"].to_pylist() == live
    # The files are the same as before, so only the version tells the cache that its entry is stale.
    assert ids(colfeed.Loader(**cached)) == live
    assert table_of("SELECT _line - 1 AS row FROM 't' LIMIT 30")["row"].to_pylist() == live[:30]
    assert sorted(ids(colfeed.Loader("SELECT id FROM 't'", shuffle_blocks=100))) == live


def test_a_loader_stays_with_its_version_and_a_state_names_it():
    write_deltalake("t", rows(0, 50))
    loader = colfeed.Loader("SELECT id FROM 't'", batch_size=10)
    pinned = colfeed.Loader("SELECT id FROM read_delta('t', version => 0)", batch_size=10)
    next(iter(pinned))
    state, pinned_state = loader.state_dict(), pinned.state_dict()
    write_deltalake("t", rows(50, 60), mode="append")
    assert ids(loader) == list(range(50))
    with pytest.raises(colfeed.SettingError, match="saved for version 0 of a Delta table.*version 1"):
        colfeed.Loader("SELECT id FROM 't'").load_state_dict(state)
    resumed = pickle.loads(pickle.dumps(pinned))
    resumed.load_state_dict(pinned_state)
    assert ids(resumed) == list(range(10, 50))


@pytest.mark.parametrize("table", ["'t'", "data", "read_delta('t')"])
def test_a_state_resumes_on_the_version_that_its_refusal_names(table):
    def loader_of(table):
        return colfeed.Loader(f"SELECT id FROM {table}", {"data": "t"}, batch_size=10, shuffle_blocks=100)

    write_deltalake("t", rows(0, 500))
    stopped, restored = loader_of(table), loader_of(table)
    taken = next(iter(stopped))["id"].tolist()
    restored.load_state_dict(stopped.state_dict())
    pickled = pickle.dumps(restored)
    assert sorted(taken + ids(pickle.loads(pickled))) == list(range(500))
    write_deltalake("t", rows(500, 600), mode="append")
    with pytest.raises(colfeed.SettingError, match=r"read_delta\(\.\.\., version => 0\)"):
        ids(pickle.loads(pickled))
    with pytest.raises(colfeed.SettingError, match="saved for version 0"):
        pickle.loads(pickled).state_dict()
    resumed = loader_of(
        "read_delta(data, version => 0)" if table == "data" else "read_delta('t', version => 0)"
    )
    resumed.load_state_dict(stopped.state_dict())
    assert sorted(taken + ids(resumed)) == list(range(500))


def test_a_pattern_does_not_take_a_checkpoint_for_data():
    write_deltalake("t", rows(0, 90))
    DeltaTable("t").create_checkpoint()
    with pytest.warns(colfeed.ColfeedWarning, match="takes files of the Delta table"):
        assert rows_of("SELECT count(*) AS n FROM 't/**/*.parquet'") == [{"n": 90}]


def test_a_partition_that_is_ruled_out_is_never_opened():
    write_deltalake("t", rows(0, 90), partition_by=["day"])
    for file in Path("t/day=2024-01-02").iterdir():
        file.write_bytes(b"damaged")
    query = colfeed.query("SELECT id FROM 't' WHERE day < '2024-01-02'")
    assert query.to_arrow()["id"].to_pylist() == list(range(0, 90, 2))
    assert bytes_read(query.to_arrow) < 1000
    with pytest.raises(colfeed.DataError, match="t/day=2024-01-02/part.*: the file is damaged"):
        table_of("SELECT id FROM 't'")


def test_a_table_with_no_rows_has_its_columns():
    write_deltalake("t", rows(0, 9), partition_by=["day"])
    DeltaTable("t").delete()
    assert len(assert_as_deltalake_reads()) == 0
    assert rows_of("SELECT id FROM 't' WHERE day = '2024-01-01' AND x > 1") == []
    assert ids(colfeed.Loader("SELECT id FROM 't'", shuffle_blocks=100)) == []


def test_what_cannot_be_read_is_named():
    write_deltalake("t", rows(0, 9))
    write_deltalake("t", rows(9, 20), mode="overwrite")
    with pytest.warns(colfeed.ColfeedWarning, match="files of the Delta table t as they are"):
        assert len(table_of("SELECT id FROM 't/*.parquet'")) == 20
    with pytest.raises(colfeed.SettingError, match="would replace its own input"):
        colfeed.export("SELECT id FROM 't'", "t", shards=1, overwrite=True)
    with pytest.raises(colfeed.DataError, match="t: cannot read this Delta table at version 9"):
        table_of("SELECT * FROM read_delta('t', version => 9)")
    with pytest.raises(colfeed.DataError, match="is no Delta table"):
        table_of("SELECT * FROM read_delta('t/_delta_log')")
    Path("t", actions("add")[0]["path"]).unlink()
    with pytest.raises(colfeed.Error, match="parquet: the Delta log lists this file, and it is not there"):
        table_of("SELECT * FROM read_delta('t', version => 0)")
    features = {"readerFeatures": ["timeCrystals"], "writerFeatures": ["timeCrystals"]}
    commit({"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features})
    with pytest.raises(colfeed.DataError, match="t: cannot read this Delta table.*timeCrystals"):
        table_of("SELECT * FROM 't'")


def test_a_table_in_a_bucket_reads_as_it_does_locally(bucket):
    write_deltalake(
        "t", rows(0, 90), partition_by=["city"], configuration={"delta.enableDeletionVectors": "true"}
    )
    DeltaTable("t").create_checkpoint()
    delete_by_vector(actions("add")[0], [2, 3, 17], "u")
    for file in filter(Path.is_file, Path("t").rglob("*")):
        bucket.put(f"a b/{file}", file.read_bytes())
    expected = rows_of("SELECT * FROM 't'")
    assert len(expected) == 87
    assert rows_of("SELECT * FROM t", {"t": f"{bucket.url}/a b/t"}) == expected
    with pytest.warns(colfeed.ColfeedWarning, match="files of the Delta table a b/t as they are"):
        table_of("SELECT id FROM t", {"t": f"{bucket.url}/a b"})
    bucket.put("ice/metadata/00001.metadata.json", "{}")
    with pytest.raises(colfeed.DataError, match="is a table of Apache Iceberg"):
        table_of("SELECT id FROM t", {"t": f"{bucket.url}/ice"})
