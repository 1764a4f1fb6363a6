"""Object stores and web servers."""

import gzip
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import colfeed
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from servers import PUBLIC, forward, in_ranges, s3_variables, serving
from support import command, counting, ids, rows_of, write

ROWS = 700_000
TOTALS = "SELECT count(*) AS n, sum(a) AS a, max(_line - id) AS gap, min(_line - id) AS least FROM '{}'"
EXPECTED = [{"n": ROWS, "a": ROWS * (ROWS - 1), "gap": 2, "least": 2}]


def large_csv():
    """About 11 MB, which is several ranges."""
    return Path(counting(ROWS)).read_bytes()


def test_every_format_reads_as_it_does_locally(bucket):
    table = pa.table({"id": range(5000), "name": [f"row {n}" for n in range(5000)]})
    pq.write_table(table, "t.parquet", row_group_size=700)
    pyarrow.feather.write_feather(table, "t.arrow", chunksize=700)
    Path("t.csv.gz").write_bytes(gzip.compress(Path(counting(5000)).read_bytes()))
    for name in ("t.parquet", "t.arrow", "t.csv.gz", "t.csv"):
        bucket.put(f"a b/100%/{name}", Path(name).read_bytes())
        sql = "SELECT *, _line FROM t"
        assert rows_of(sql, {"t": f"{bucket.url}/a b/100%/{name}"}) == rows_of(sql, {"t": name})


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_public_bucket_is_read_and_written(bucket, monkeypatch, scheme):
    """Google's XML API is a form of S3's, so the same server answers its client."""
    bucket.files.create_dir(PUBLIC)
    with bucket.files.open_output_stream(f"{PUBLIC}/{scheme}/a b.csv") as out:
        out.write(large_csv())
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{bucket.port}")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))

    def without_token(request):
        del request.headers["Authorization"]
        return forward(request, bucket.port)

    root = f"{scheme}://{PUBLIC}/{scheme}"
    with serving(without_token) as port:
        monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{port}")
        for path in (root, f"{root}/a b.csv", f"{root}/*.csv"):
            assert rows_of(TOTALS.format(path)) == EXPECTED
        colfeed.export(f"SELECT id FROM '{root}/a b.csv' LIMIT 9000", f"{root}-out.parquet")
    exported = pq.read_table(f"{PUBLIC}/{scheme}-out.parquet", filesystem=bucket.files)
    assert exported["id"].to_pylist() == list(range(9000))


def test_a_listing_of_many_pages_is_whole_and_in_order(bucket):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: bucket.put(f"many/{n // 500}/{n:04}.csv", f"id\n{n}\n"), range(1100)))
    bucket.put("many/_SUCCESS", "done")
    bucket.put("many-more/0.csv", "id\n-1\n")
    assert ids(colfeed.Loader(f"SELECT id FROM '{bucket.url}/many'")) == list(range(1100))
    assert rows_of(f"SELECT _file FROM '{bucket.url}/many/*/000[12].csv'") == [
        {"_file": f"{bucket.url}/many/0/000{n}.csv"} for n in (1, 2)
    ]


def test_cut_connections_and_server_errors_are_retried(bucket, monkeypatch):
    bucket.put("t.csv", large_csv())
    requests, cuts = itertools.count(), []

    def faulty(request):
        status, headers, body = forward(request, bucket.port)
        match next(requests) % 3:
            case 1 if len(body) > 1000:
                cuts.append(request.headers["Range"])
                return status, headers, body[: len(body) // 2 + 1]
            case 2:
                return 503, {}, b""
        return status, headers, body

    with serving(faulty) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        assert rows_of(TOTALS.format(f"{bucket.url}/t.csv")) == EXPECTED
    assert len(cuts) > 1


def test_a_changed_object_is_never_mixed_with_the_old_one_or_served_from_the_cache(bucket):
    sql = f"SELECT id FROM '{bucket.url}/t.csv'"
    for content, expected in [("id\n1\n2\n", [1, 2]), ("id\n3\n4\n", [3, 4])]:
        bucket.put("t.csv", content)
        assert [sorted(ids(colfeed.Loader(sql, shuffle=True))) for _ in range(2)] == [expected] * 2
    assert len(list(Path(".cache").glob("*.arrows"))) == 2
    bucket.put("t.csv", large_csv())
    loader = colfeed.Loader(sql, batch_size=10_000)
    bucket.put("t.csv", large_csv().replace(b"9", b"8"))
    with pytest.raises(colfeed.IoError, match="changed while"):
        ids(loader)


def test_what_is_absent_or_forbidden_is_named(bucket, monkeypatch):
    for path, message in [("none.csv", "no such object"), ("*.csv", "no file matches")]:
        with pytest.raises(colfeed.IoError, match=message):
            colfeed.query(f"SELECT * FROM '{bucket.url}/{path}'")
    with pytest.raises(colfeed.IoError, match="must start with s3://"):
        colfeed.query("SELECT * FROM 'ftp://127.0.0.1/t.csv'")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(colfeed.IoError, match="403"):
        colfeed.query(f"SELECT * FROM '{bucket.url}/t.csv'")


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_web_server_is_read_with_or_without_ranges(has_ranges):
    content = large_csv()

    def answer(request):
        if request.path != "/t.csv?token=secret":
            return 404, {}, b""
        return in_ranges(request, content) if has_ranges else (200, {}, content)

    with serving(answer) as port:
        url = f"http://127.0.0.1:{port}/t.csv"
        assert rows_of(TOTALS.format(f"{url}?token=secret")) == EXPECTED
        assert rows_of(f"SELECT _file FROM '{url}?token=secret' LIMIT 1") == [{"_file": url}]
        with pytest.raises(colfeed.IoError, match="404") as raised:
            colfeed.query(f"SELECT * FROM '{url}?token=wrong'")
        assert "wrong" not in str(raised.value)
        with pytest.raises(colfeed.SettingError, match="only be read"):
            colfeed.export("SELECT 1", url + ".parquet")


def test_an_export_of_several_parts_is_one_object(bucket):
    values = np.random.default_rng(0).random((25_000, 100))
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values.ravel(), 100)})
    url = f"{bucket.url}/out.parquet"
    assert colfeed.export("SELECT x FROM t", url, {"t": table}, compression="none") == 25_000
    theirs = pq.read_table(f"{bucket.name}/out.parquet", filesystem=bucket.files)
    for read in (theirs, colfeed.query(f"SELECT x FROM '{url}'").to_arrow()):
        assert np.array_equal(read["x"].combine_chunks().flatten(), values.ravel())
    with pytest.raises(colfeed.SettingError, match="exists"):
        colfeed.export("SELECT 1", url)
    with pytest.raises(colfeed.SettingError, match="its own input"):
        colfeed.export(f"SELECT * FROM '{url}'", url, overwrite=True)
    with pytest.raises(colfeed.SettingError, match="no part of an export"):
        colfeed.export("SELECT 1", bucket.url, shards=2, overwrite=True)


def test_a_late_bad_row_leaves_the_old_objects(bucket):
    colfeed.export("SELECT 7 AS id", f"{bucket.url}/out", shards=2)
    with pytest.raises(colfeed.SettingError, match="is a folder"):
        colfeed.export("SELECT 8 AS id", f"{bucket.url}/out")
    before = bucket.listing()
    write("bad.csv", Path(counting(200_000)).read_text() + "cut\n")
    with pytest.raises(colfeed.DataError, match="line 200002"):
        colfeed.export("SELECT id FROM 'bad.csv'", f"{bucket.url}/out", shards=1, overwrite=True)
    assert bucket.listing() == before and len(before) == 2
    assert rows_of(f"SELECT id FROM '{bucket.url}/out'") == [{"id": 7}]


def test_an_export_that_is_cut_short_at_any_request_leaves_the_old_rows_or_the_new(bucket):
    def export(first, status=0, **options):
        sql = f"SELECT value AS id, 's' || (value % 2) AS split FROM range({first}, {first + 4})"
        command("export", sql, "-o", url, "--by-split", "--shards=2", "--overwrite", status=status, **options)

    url, old, new = f"{bucket.url}/out", [0, 1, 2, 3], [4, 5, 6, 7]
    seen = []
    while seen.count(new) < 4:
        export(0)
        assert len(bucket.listing()) == 4
        writes = itertools.count(-len(seen))

        def dying(request, writes=writes):
            is_visible = request.command == "POST" and "uploads" not in request.path
            is_visible |= request.command == "PUT" and "partNumber" not in request.path
            return (403, {}, b"") if is_visible and next(writes) >= 0 else forward(request, bucket.port)

        with serving(dying) as port:
            export(4, status=0 if len(seen) == 11 else 1, env=os.environ | s3_variables(port))
        seen.append(sorted(row["id"] for row in rows_of(f"SELECT id FROM '{url}'")))
        try:
            theirs = sorted(pq.read_table(f"{bucket.name}/out", filesystem=bucket.files)["id"].to_pylist())
        except pa.ArrowInvalid:
            assert "out/UNFINISHED.parquet" in bucket.listing()
        else:
            assert theirs == seen[-1]
    assert seen == [old] * 8 + [new] * 4


def test_a_first_export_that_is_cut_short_cannot_be_read(bucket):
    colfeed.export("SELECT 1 AS id", f"{bucket.url}/out", shards=1)
    bucket.put("out/UNFINISHED.parquet", '{"version": 1, "whole": []}')
    for path in ("out", "out/part-*"):
        with pytest.raises(colfeed.IoError, match="has not finished"):
            colfeed.query(f"SELECT * FROM '{bucket.url}/{path}'")
