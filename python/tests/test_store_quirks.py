"""What real buckets and web servers do that a tidy one does not."""

import gzip
import io
import json
import threading
import time
from pathlib import Path

import colfeed
import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from servers import in_ranges, serving, use_s3_at
from stand_in_store import NAME, Store
from support import counting, read_with_warnings, rows_of

S3 = f"s3://{NAME}"


@pytest.fixture
def store(monkeypatch):
    store = Store()
    with serving(store) as port:
        use_s3_at(port, monkeypatch)
        account = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
        account["gcs_base_url"] = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        yield store


def csv(start, rows=3):
    return ("id\n" + "".join(f"{id}\n" for id in range(start, start + rows))).encode()


def parquet(start, rows=3):
    out = io.BytesIO()
    pq.write_table(pa.table({"id": range(start, start + rows)}), out, row_group_size=1000)
    return out.getvalue()


def ids_at(url):
    return [row["id"] for row in rows_of("SELECT id FROM t", {"t": url})]


def chunked(content):
    pieces = [content[at : at + 70_000] for at in range(0, len(content), 70_000)] + [b""]
    return [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces]


@pytest.mark.parametrize("has_ranges", [False, True])
def test_a_web_server_need_not_say_how_long_its_answer_is(has_ranges):
    content = csv(0, 900_000)

    def answer(request):
        status, headers, body = in_ranges(request, content) if has_ranges else (200, {}, content)
        return status, headers, [body]

    with serving(answer) as port:
        assert ids_at(f"http://127.0.0.1:{port}/t.csv") == list(range(900_000))


def test_a_range_with_no_length_that_is_cut_at_a_line_end_is_an_error():
    content = csv(0, 900_000)

    def answer(request):
        status, headers, body = in_ranges(request, content)
        return status, headers, [body[: body.index(b"\n", 1 << 20) + 1] if len(body) > 2 << 20 else body]

    with serving(answer) as port, pytest.raises(colfeed.IoError, match="bytes of a range"):
        ids_at(f"http://127.0.0.1:{port}/t.csv")


@pytest.mark.parametrize("is_cut", [False, True])
def test_an_answer_in_chunks_is_whole_or_an_error(is_cut):
    def answer(request):
        request.protocol_version = "HTTP/1.1"
        headers = {"Transfer-Encoding": "chunked", "ETag": '"1"', "Connection": "close"}
        return 200, headers, chunked(csv(0, 50_000))[: 2 if is_cut else None]

    with serving(answer) as port:
        if is_cut:
            with pytest.raises(colfeed.IoError, match="t.csv"):
                ids_at(f"http://127.0.0.1:{port}/t.csv")
        else:
            assert ids_at(f"http://127.0.0.1:{port}/t.csv") == list(range(50_000))


@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.csv.gz"])
def test_a_web_server_may_compress_what_it_sends(name, has_ranges):
    content = gzip.compress((parquet if name == "t.parquet" else csv)(0, 300_000))

    def answer(request):
        status, headers, body = in_ranges(request, content) if has_ranges else (200, {}, content)
        return status, headers | {"Content-Encoding": "gzip"}, body

    with serving(answer) as port:
        assert ids_at(f"http://127.0.0.1:{port}/{name}") == list(range(300_000))


@pytest.mark.parametrize(
    "encoding, content, message",
    [("br", b"x", "Content-Encoding is br"), ("gzip", gzip.compress(csv(0, 9000))[:-900], "cannot copy")],
    ids=["brotli", "cut short"],
)
def test_an_encoding_that_cannot_be_undone_is_an_error(encoding, content, message):
    with serving(lambda _: (200, {"Content-Encoding": encoding}, content)) as port:  # noqa: SIM117
        with pytest.raises(colfeed.IoError, match=message):
            ids_at(f"http://127.0.0.1:{port}/t.csv")


def test_an_image_can_come_compressed_and_with_no_length():
    picture = io.BytesIO()
    Image.new("RGB", (2, 2), (1, 2, 3)).save(picture, "png")
    with serving(lambda _: (200, {"Content-Encoding": "gzip"}, [gzip.compress(picture.getvalue())])) as port:
        (batch,) = colfeed.Loader(f"SELECT image('http://127.0.0.1:{port}/a.png', size => 1) AS x")
    assert batch["x"].flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_objects_may_be_stored_compressed(store, scheme):
    store.is_google, root = scheme == "gs", f"{scheme}://{NAME}"
    store.objects = {f"logs/{n}.csv": gzip.compress(csv(3 * n)) for n in range(3)}
    store.objects |= {"named.csv.gz": gzip.compress(csv(0))}
    store.encoded = set(store.objects)
    assert ids_at(f"{root}/logs") == list(range(9)) and ids_at(f"{root}/logs/1.csv") == [3, 4, 5]
    assert ids_at(f"{root}/named.csv.gz") == [0, 1, 2]
    with pytest.raises(colfeed.SettingError, match="its own input"):
        colfeed.export(f"SELECT * FROM '{root}/logs/1.csv'", f"{root}/logs/1.csv", overwrite=True)
    store.objects["logs/-1.csv"] = csv(-3)
    with pytest.raises(colfeed.IoError, match="0.csv.*Content-Encoding is gzip"):
        ids_at(f"{root}/logs")


@pytest.mark.parametrize("where", ["before the answer", "within the answer"])
def test_a_silent_web_server_is_given_up(monkeypatch, where):
    monkeypatch.setenv("COLFEED_HTTP_TIMEOUT", "300ms")
    released = threading.Event()

    def pieces():
        yield b"id\n1\n"
        released.wait()

    def answer(_):
        if where == "before the answer":
            released.wait()
        return 200, {}, pieces()

    with serving(answer) as port:
        try:
            with pytest.raises(colfeed.IoError, match="sent nothing for 300ms"):
                ids_at(f"http://127.0.0.1:{port}/t.csv")
        finally:
            released.set()


def test_a_slow_web_server_is_waited_for(monkeypatch):
    def pieces():
        for line in csv(0, 15).splitlines(keepends=True):
            time.sleep(0.2)
            yield line

    with serving(lambda _: (200, {}, pieces())) as port:
        monkeypatch.setenv("COLFEED_HTTP_TIMEOUT", "2s")
        assert ids_at(f"http://127.0.0.1:{port}/t.csv") == list(range(15))
        monkeypatch.setenv("COLFEED_HTTP_TIMEOUT", "soon")
        with pytest.raises(colfeed.SettingError, match="COLFEED_HTTP_TIMEOUT must be a time"):
            ids_at(f"http://127.0.0.1:{port}/t.csv")


@pytest.mark.parametrize("slash", ["/", ""])
def test_the_markers_of_folders_are_not_files(store, slash):
    store.objects = {
        f"out.parquet{slash}": b"",
        f"out.parquet/a.parquet{slash}": b"",
        "out.parquet/z.parquet/": b"",
    }
    store.objects |= {"out.parquet/a.parquet/0.parquet": parquet(0), "out.parquet/b.parquet": parquet(3)}
    for path in ("out.parquet", "out.parquet/", "out.parquet/**/*.parquet"):
        assert ids_at(f"{S3}/{path}") == list(range(6))
    assert ids_at(f"{S3}/out.parquet/*.parquet") == [3, 4, 5]


def test_a_delta_table_may_have_markers_and_a_pattern_still_warns_of_it(store):
    deltalake.write_deltalake("table", pa.table({"id": [1, 2]}))
    store.objects = {str(path): path.read_bytes() for path in Path("table").rglob("*") if path.is_file()}
    store.objects |= {"table/": b"", "table/_delta_log/": b""}
    assert ids_at(f"{S3}/table") == [1, 2]
    for pattern in ("table/part-*", "table/*.parquet", "t*/*.parquet", "*/part-*.parquet"):
        rows, warnings = read_with_warnings(f"SELECT id FROM '{S3}/{pattern}'")
        assert rows == [(1,), (2,)] and "of the Delta table" in warnings[0]


def test_an_odd_key_matters_only_if_it_holds_rows_of_the_table(store):
    store.objects = {"a.csv": csv(0), "/a.csv": csv(9), "t/a.csv": csv(0), "t/Icon\r": b"x", "t/logs//": b""}
    store.objects |= {"t/notes//read.me": b"x", "t/../up.txt": b"x"}
    assert ids_at(f"{S3}/*.csv") == ids_at(f"{S3}/t/*.csv") == [0, 1, 2]
    with pytest.warns(colfeed.ColfeedWarning, match="left out 2 files"):
        assert ids_at(f"{S3}/t") == [0, 1, 2]
    store.objects["t/more//b.csv"] = csv(3)
    with pytest.raises(colfeed.IoError, match="t/more//b.csv: .*cannot be reached"):
        ids_at(f"{S3}/t")
    for name in ("b\tc", "b\rc"):
        store.objects = {"d/a/1.csv": csv(0), f"d/{name}/1.csv": csv(3)}
        with pytest.raises(colfeed.IoError, match="illegal character"):
            ids_at(f"{S3}/d/*/*.csv")


@pytest.mark.parametrize(
    "pattern, days",
    [
        ("*.csv", [99]),
        ("logs/2*/a.csv", [2, 20, 21]),
        ("l*/2?/*.csv", [20, 21]),
        ("logs/1[01]/**/*.csv", [10, 11]),
    ],
)
def test_a_pattern_lists_only_where_it_could_match(store, pattern, days):
    store.objects = {f"logs/{day}/a.csv": csv(day, 1) for day in range(22)} | {"top.csv": csv(99, 1)}
    store.objects |= {f"{folder}/{n}.csv": b"x" for n in range(50) for folder in ("other", "logs/2/deep")}
    assert ids_at(f"{S3}/{pattern}") == days
    assert len(store.listed) < 30 and not any(name.endswith("/7.csv") for name in store.listed)


def test_the_region_is_looked_up(store, monkeypatch):
    store.objects, store.region = {"t.csv": csv(0)}, "eu-west-3"
    monkeypatch.delenv("AWS_REGION")
    assert ids_at(f"{S3}/t.csv") == [0, 1, 2]


@pytest.mark.parametrize("allowed", [(), ("read",)])
def test_a_role_that_cannot_list_can_export_and_replaces_nothing_unasked(store, allowed):
    store.allowed, url = allowed, f"{S3}/out.parquet"

    def exported():
        return pq.read_table(io.BytesIO(store.objects["out.parquet"]))["id"].to_pylist()

    assert colfeed.export("SELECT 1 AS id", url) == 1
    with pytest.raises(colfeed.SettingError, match="exists"):
        colfeed.export("SELECT 2 AS id", url)
    assert exported() == [1]
    colfeed.export("SELECT 3 AS id", url, overwrite=True)
    assert exported() == [3]
    with pytest.raises(colfeed.IoError, match="must be allowed to list"):
        colfeed.export("SELECT 4 AS id", f"{S3}/folder", shards=2)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_an_export_is_sent_in_equal_parts(store, scheme):
    store.is_google, url = scheme == "gs", f"{scheme}://{NAME}/out.parquet"
    table = pa.table({"id": np.random.default_rng(0).integers(1 << 62, size=3_000_000)})
    colfeed.export("SELECT id FROM t", url, {"t": table}, compression="none")
    *sizes, _ = (len(part) for _, part in sorted(store.parts.items()))
    assert len(sizes) > 1 and set(sizes) == {8 << 20}
    assert colfeed.query(f"SELECT id FROM '{url}'").to_arrow()["id"] == table["id"]


def test_a_profile_is_never_ignored_in_silence(store, monkeypatch):
    def metadata_service(request):
        keys = {
            "AccessKeyId": "a",
            "SecretAccessKey": "b",
            "Token": "c",
            "Expiration": "2999-01-01T00:00:00Z",
        }
        return 200, {}, json.dumps(keys).encode() if request.path.endswith("/role") else b"role"

    store.objects = {"t.csv": Path(counting(1)).read_bytes()}
    monkeypatch.setenv("AWS_PROFILE", "research")
    assert read_with_warnings(f"SELECT id FROM '{S3}/t.csv'") == ([(0,)], [])
    with serving(metadata_service) as port:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.warns(colfeed.ColfeedWarning, match="aws configure export-credentials"):
            assert ids_at(f"{S3}/t.csv") == [0]
        store.allowed = ()
        with pytest.raises(colfeed.IoError, match="403.*does not read AWS profiles"):
            ids_at(f"{S3}/t.csv")
