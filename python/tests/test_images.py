"""`image` and `read_files`, beside Pillow and torchvision."""

import base64
import io
import os
import pickle
import struct
import zlib
from pathlib import Path

import colfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from servers import serving
from support import ROOT, rows_of, write
from torchvision import transforms

import torch

DATA = Path(os.environ.get("COLFEED_TEST_DATA", ROOT / "no-data"))
COUNT = 60
FILES = "FROM read_files('images')"

needs_data = pytest.mark.skipif(not (DATA / "photos").exists(), reason="it needs the public data")


def picture(id, height=12, width=16):
    """Red is the id, green the row and blue the column."""
    rows, columns = np.indices((height, width))
    return np.stack([np.full_like(rows, id), rows, columns]).astype(np.uint8)


def encoded(pixels, format="PNG", mode="RGB", **options):
    Image.fromarray(pixels.transpose(1, 2, 0)).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def path_of(id):
    return f"images/class {id // 20}/{id:02}.png"


@pytest.fixture
def images(own_folder, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 7)
    for id in range(COUNT):
        Path(path_of(id)).parent.mkdir(parents=True, exist_ok=True)
        Path(path_of(id)).write_bytes(encoded(picture(id)))
    write("t.csv", "id,path\n" + "".join(f"{id},{path_of(id)}\n" for id in range(COUNT)))
    return np.stack([picture(id) for id in range(COUNT)])


def loader_of(sql, **settings):
    return colfeed.Loader(sql, **{"batch_size": 9, "format": "numpy"} | settings)


def by_id(loader):
    return {id: own for batch in loader for id, own in zip(batch["id"], batch["x"], strict=True)}


def whole(sql, tables=None):
    return colfeed.query(sql, tables).to_numpy()["x"]


def one(path, options=""):
    return colfeed.query(f"SELECT image($path{options}) AS x", params={"path": path}).to_numpy()["x"][0]


def planes(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def mean_difference(got, expected):
    assert got.shape == expected.shape
    return np.abs(got.astype(int) - expected).mean()


def test_read_files_lists_a_folder_or_a_pattern_in_order(images):
    write("images/.hidden", "x")
    expected = [
        {
            "path": path_of(id),
            "name": f"{id:02}.png",
            "folder": f"class {id // 20}",
            "size": os.path.getsize(path_of(id)),
        }
        for id in range(COUNT)
    ]
    assert rows_of(f"SELECT * {FILES}") == expected
    assert rows_of("SELECT * FROM read_files('images/*/?5.png')") == expected[5::10]
    with pytest.raises(colfeed.IoError, match="no file matches"):
        rows_of("SELECT * FROM read_files('images/*.jpg')")


@pytest.mark.parametrize(
    "settings",
    [
        {"cache": "off"},
        {"shuffle_window": 25},
        {"shuffle_blocks": 25},
        {"shuffle": True, "cache": "memory"},
        {"shuffle": True, "cache": "disk", "threads": 5},
    ],
)
def test_each_row_has_its_own_pixels(images, settings):
    loader = loader_of("SELECT id, image(path) AS x FROM 't.csv'", **settings)
    assert (loader.schema["x"].dtype, loader.schema["x"].shape) == ("uint8", (3, 12, 16))
    for _ in range(2):
        got = by_id(loader)
        np.testing.assert_array_equal([got[id] for id in range(COUNT)], images)


def test_queries_exports_and_arithmetic_give_the_same_pixels(images):
    colfeed.export(f"SELECT image(path) AS x {FILES}", "out.parquet")
    np.testing.assert_array_equal(whole("SELECT x FROM 'out.parquet'"), images)
    mean = "tensor(0.1, 0.2, 0.3, shape => [3, 1, 1])"
    expected = (images / 255 - np.reshape([0.1, 0.2, 0.3], (3, 1, 1))) / 2
    np.testing.assert_allclose(
        whole(f"SELECT (image(path) / 255 - {mean}) / 2 AS x {FILES}"), expected, atol=1e-6
    )
    np.testing.assert_array_equal(whole(f"SELECT image(path) AS x {FILES} ORDER BY name DESC"), images[::-1])
    findings = colfeed.check(f"SELECT image(path) AS features, length(path) AS label {FILES}")
    assert "label_in_features" not in [finding.kind for finding in findings]


@pytest.mark.parametrize("cache", ["off", "disk"])
@pytest.mark.parametrize("form", ["bytes", "struct", "data URL", "file URL"])
def test_other_forms_of_an_image(images, form, cache):
    def cell(id):
        content = encoded(picture(id))
        return {
            "bytes": content,
            "struct": {"bytes": content if id % 2 else None, "path": "gone" if id % 2 else path_of(id)},
            "data URL": "data:image/png;base64," + base64.b64encode(content).decode(),
            "file URL": f"file://{Path(path_of(id)).absolute()}",
        }[form]

    pq.write_table(
        pa.table({"id": range(COUNT), "i": [*map(cell, range(COUNT))]}), "t.parquet", row_group_size=11
    )
    got = by_id(loader_of("SELECT id, image(i) AS x FROM 't.parquet'", shuffle_window=25, cache=cache))
    np.testing.assert_array_equal([got[id] for id in range(COUNT)], images)


def test_each_rank_fetches_only_its_own_rows(images):
    asked = []

    def answer(request):
        asked.append(id := int(request.path[1:].removesuffix("?key=secret")))
        return (200, {}, encoded(picture(id))) if id < COUNT else (404, {}, b"")

    with serving(answer) as port:
        url = f"'http://127.0.0.1:{port}/' || id || '?key=secret'"
        sql = f"SELECT id, tensor(image({url}, size => [12, 16]), shape => [3, 12, 16]) / 1 AS x FROM 't.csv'"
        got = by_id(loader_of(sql, shuffle=True, rank=1, world_size=3))
        assert sorted(asked) == sorted(got) and len(got) == COUNT // 3
        np.testing.assert_array_equal(list(got.values()), images[list(got)])
        with pytest.raises(colfeed.DataError, match="/99 cannot be read.*404") as caught:
            whole(f"SELECT image({url}, size => 4) AS x FROM (SELECT 99 AS id)")
        assert "secret" not in str(caught.value)


def test_a_bucket_is_listed_and_read(images, bucket):
    for id in range(COUNT):
        bucket.put(path_of(id), encoded(picture(id)))
    arrays = colfeed.query(
        f"SELECT image(path) AS x, folder FROM read_files('{bucket.url}/images')"
    ).to_numpy()
    np.testing.assert_array_equal(arrays["x"], images)
    assert arrays["folder"][-1] == "class 2"


BICUBIC = transforms.InterpolationMode.BICUBIC
LIKE_TORCHVISION = {
    "size => [224, 224]": [transforms.Resize(224), transforms.CenterCrop(224)],
    "size => 224, resize => 256": [transforms.Resize(256), transforms.CenterCrop(224)],
    "size => [60, 100], crop => 'none'": [transforms.Resize((60, 100))],
    "size => 224, interpolation => 'bicubic'": [transforms.Resize(224, BICUBIC), transforms.CenterCrop(224)],
    "size => 64, mode => 'gray'": [transforms.Grayscale(), transforms.Resize(64), transforms.CenterCrop(64)],
}


@needs_data
@pytest.mark.parametrize("options", LIKE_TORCHVISION)
@pytest.mark.parametrize("pattern", ["photos/*", "pngsuite/*.png"])
def test_the_pixels_are_those_of_torchvision(pattern, options):
    arrays = colfeed.query(
        f"SELECT path, image(path, {options}) AS x FROM read_files('{DATA / pattern}')"
    ).to_numpy()
    assert len(arrays["x"]) >= 20
    for path, got in zip(arrays["path"], arrays["x"], strict=True):
        image = Image.open(path)
        # Pillow's `convert` would clip 16-bit gray to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode == "I;16" else image
        expected = transforms.Compose(LIKE_TORCHVISION[options])(image.convert("RGBA").convert("RGB"))
        assert mean_difference(got, planes(expected)) <= 1, path


@needs_data
def test_a_pretrained_model_sees_the_same_classes():
    import timm

    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as cause:
        pytest.skip(f"the model cannot be downloaded: {cause}")
    mean, deviation = (", ".join(map(str, model.pretrained_cfg[name])) for name in ("mean", "std"))
    pixels = "image(path, size => [224, 224], resize => 235, interpolation => 'bicubic') / 255"
    scaled = f"({pixels} - tensor({mean}, shape => [3, 1, 1])) / tensor({deviation}, shape => [3, 1, 1])"
    (batch,) = colfeed.Loader(f"SELECT path, {scaled} AS x FROM read_files('{DATA}/photos')")
    own_transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    theirs = torch.stack([own_transform(Image.open(path).convert("RGB")) for path in batch["path"]])
    with torch.no_grad():
        assert (model(batch["x"]).argmax(1) == model(theirs).argmax(1)).sum() >= 19


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        *[("JPEG", "RGB", {"subsampling": subsampling}) for subsampling in range(3)],
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("JPEG", "RGB", {"restart_marker_rows": 1}),
        ("JPEG", "RGB", rotated_by_exif()),
        ("JPEG", "L", {}),
        ("JPEG", "CMYK", {}),
        ("JPEG", "CMYK", {"progressive": True}),
        *[("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGBA")],
    ],
)
def test_a_file_is_decoded_by_its_content(format, mode, options):
    Path("wrong.gif").write_bytes(encoded(picture(200, 131, 203), format, mode, **options))
    for own, pillows in [("rgb", "RGB"), ("gray", "L")]:
        expected = planes(Image.open("wrong.gif").convert("RGB").convert(pillows))
        assert mean_difference(one("wrong.gif", f", mode => '{own}'"), expected) <= (format == "JPEG")


def test_stray_bytes_in_and_after_a_jpeg_change_nothing():
    content = encoded(picture(1), "JPEG")
    Path("clean.jpg").write_bytes(content)
    Path("stray.jpg").write_bytes(content.replace(b"\xff\xdb", b"stray\xff\xdb", 1) + b"trailer")
    np.testing.assert_array_equal(one("stray.jpg"), one("clean.jpg"))


RANDOM = """SELECT id, image(path, size => [6, 8], crop => 'random', flip => true) AS x,
    CASE WHEN id % 4 = 0 THEN 'valid' ELSE 'train' END AS split FROM 't.csv'"""


def test_draws_are_fresh_each_epoch_and_only_for_training_rows(images):
    loader = loader_of(RANDOM, shuffle=True)
    first, second = by_id(loader), by_id(loader)
    centered = whole("SELECT image(path, size => [6, 8]) AS x FROM 't.csv'")
    assert all((first[id][0] == id).all() for id in first)
    assert all(np.array_equal(own[id], centered[id]) for own in (first, second) for id in range(0, COUNT, 4))
    assert sum(not np.array_equal(first[id], second[id]) for id in first) >= COUNT * 3 // 4 - 2
    for other in [
        by_id(loader_of(RANDOM, split="train", batch_size=4, threads=1)),
        dict(enumerate(whole(RANDOM))),
    ]:
        assert all(np.array_equal(other[id], first[id]) for id in other)
    transform = pickle.loads(pickle.dumps(loader.transform()))
    np.testing.assert_array_equal(
        transform([{"id": id, "path": path_of(id)} for id in range(9)])["x"], centered[:9]
    )


@pytest.mark.parametrize("settings", [{"shuffle": True}, {"shuffle_window": 20}])
def test_draws_are_exact_after_a_resume(images, settings):
    loader = loader_of(RANDOM, seed=3, **settings)
    loader.set_epoch(2)
    batches = iter(loader)
    next(batches), next(batches)
    resumed = loader_of(RANDOM, seed=3, batch_size=5, **settings)
    resumed.load_state_dict(loader.state_dict())
    np.testing.assert_array_equal(list(by_id(resumed).values()), list(by_id(batches).values()))


def test_crops_and_flips_are_spread_as_torchvisions():
    Path("a.png").write_bytes(encoded(picture(0, 150, 200)))
    got = whole("SELECT image('a.png', size => 32, crop => 'random', flip => true) AS x FROM range(1000)")
    torch.manual_seed(0)
    transform = transforms.Compose([transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()])
    expected = np.stack([planes(transform(Image.open("a.png"))) for _ in range(1000)])
    for pixels in (got, expected):
        assert (pixels[:, 2, 0, 0] > pixels[:, 2, 0, -1]).mean() == pytest.approx(0.5, abs=0.06)
    for edge in (np.min, np.max):
        ours, theirs = (
            np.quantile(edge(own, axis=(2, 3)), [0.2, 0.5, 0.8], axis=0) for own in (got, expected)
        )
        np.testing.assert_allclose(ours, theirs, atol=8)


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))


def huge_jpeg():
    return encoded(picture(0), "JPEG").replace(
        struct.pack(">BHH", 8, 12, 16), struct.pack(">BHH", 8, 60_000, 60_000)
    )


NOISE = np.random.default_rng(0).integers(256, size=(3, 64, 64), dtype=np.uint8)
BAD_FILES = {
    "missing": (None, "No such file"),
    "empty": (b"", "neither JPEG nor PNG"),
    "GIF": (encoded(NOISE, "GIF"), "neither JPEG nor PNG"),
    "cut PNG": (encoded(NOISE)[:-200], "cut off"),
    "cut JPEG": (encoded(NOISE, "JPEG")[:-200], "cut off"),
    "cut and closed JPEG": (encoded(NOISE, "JPEG")[:-900] + b"\xff\xd9", "cut off"),
    "cut progressive JPEG": (encoded(NOISE, "JPEG", progressive=True)[:-200], "cut off"),
    "damaged PNG": (encoded(NOISE)[:500] + b"damage" + encoded(NOISE)[506:], "damaged"),
    "huge PNG": (huge_png(), "limit of 100000000 pixels"),
    "huge JPEG": (huge_jpeg(), "limit of 100000000 pixels"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_image_is_named_with_its_row_or_left_blank(images, kind):
    content, cause = BAD_FILES[kind]
    for id in (0, 33):
        os.remove(path_of(id)) if content is None else Path(path_of(id)).write_bytes(content)
    with pytest.raises(colfeed.DataError, match=f"{path_of(33)} cannot be read: .*{cause}") as caught:
        list(loader_of("SELECT image(path, size => 5) AS x FROM 't.csv' WHERE id > 0", shuffle=True))
    assert (caught.value.file, caught.value.line, caught.value.column) == ("t.csv", 35, "path")

    loader = loader_of("SELECT id, image(path, size => [12, 16], on_bad_image => 'blank') AS x FROM 't.csv'")
    images[[0, 33]] = 0
    with pytest.warns(colfeed.ColfeedWarning, match="left 2 bad images blank"):
        np.testing.assert_array_equal(list(by_id(loader).values()), images)
    list(loader)
    assert loader.stats.blank_images == 2


def test_images_with_no_size_must_agree(images):
    Path(path_of(41)).write_bytes(encoded(picture(41, 5, 6)))
    with pytest.raises(
        colfeed.DataError, match=r"line 43.*has the size \[5, 6\], and the first had \[12, 16\]"
    ):
        whole("SELECT image(path) AS x FROM 't.csv'")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id, image(path) AS x FROM 't.csv'",
        "SELECT id, image(path) AS x FROM 't.csv' WHERE id < 9 "
        "UNION ALL SELECT id, image(path) FROM 't.csv' WHERE id > 9",
        "SELECT id, image('images/class 0/05.png') AS x FROM 't.csv'",
        "SELECT id, minmax(image(path)) * 59 AS x FROM 't.csv'",
    ],
)
def test_an_edited_image_is_never_stale(images, sql):
    loader = loader_of(sql, cache="disk")
    assert by_id(loader)[5][0, 0, 0] == pytest.approx(5)
    Path(path_of(5)).write_bytes(encoded(picture(118)))
    assert by_id(loader)[5][0, 0, 0] == pytest.approx(118)
    assert by_id(loader_of(sql, cache="disk"))[5][0, 0, 0] == pytest.approx(59 if "minmax" in sql else 118)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("image(id) FROM 't.csv'", "takes a path"),
        ("image(path, crop => 'random') FROM 't.csv'", "needs a size"),
        ("image(path, size => [9, 9], resize => 8) FROM 't.csv'", "at least as large"),
        ("image(path, size => [9000, 9000]) FROM 't.csv'", "limit"),
        (
            "*, split(id) AS split FROM (SELECT id, image(path, flip => true) FROM 't.csv')",
            "cannot see the column split",
        ),
    ],
)
def test_a_wrong_call_is_refused(images, select, message):
    with pytest.raises(colfeed.SqlError, match=message):
        colfeed.query(f"SELECT {select}")


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE TABLE a AS SELECT image(path) FROM 't.csv'; FROM a", "Use CREATE VIEW"),
        (
            "SELECT x, split(id) AS split FROM (SELECT id, image(path, flip => true) AS x FROM "
            "(SELECT *, 'train' AS split FROM 't.csv'))",
            "cannot see the column split",
        ),
        ("SELECT split(decode('ffd8', 'hex')) FROM 't.csv'", "md5"),
    ],
)
def test_what_would_go_wrong_in_silence_is_refused(images, sql, message):
    with pytest.raises(colfeed.Error, match=message):
        rows_of(sql)


def test_a_name_that_is_not_utf8_is_the_stated_cause(images):
    Path(os.fsdecode(b"images/\xe9.png")).touch()
    with pytest.raises(colfeed.IoError, match="not UTF-8"):
        rows_of(f"SELECT * {FILES}")
