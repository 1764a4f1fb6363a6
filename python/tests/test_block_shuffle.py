"""`shuffle_blocks`: each row once, well mixed, at any world size, and with no cache."""

import gzip
import itertools
import json
from pathlib import Path

import colfeed
import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support import ROOT, batches, bytes_read, command, ids, write

import torch

ROWS = 9001
FILE_ENDS = [0, 5000, 5000, 5003, ROWS]


def source(format):
    """Four files, of which one has no row. The CSV has quoted line breaks, blank lines and CRLF."""
    Path(format).mkdir(exist_ok=True)
    for number, (start, end) in enumerate(itertools.pairwise(FILE_ENDS)):
        path = Path(format, f"{number}.{format}")
        if path.exists():
            continue
        if format == "csv":
            lines = [f'{id},{id / 2},"row\n{id}"\r\n' + "\r\n" * (id % 50 == 0) for id in range(start, end)]
            path.write_text("\ufeffid,x,text\r\n" + "".join(lines).rstrip(), newline="")
        else:
            id = np.arange(start, end)
            text = pa.array([f"row\n{n}" for n in id], pa.string())
            pair = pa.array([[n, -n] for n in id], pa.list_(pa.int64()))
            table = pa.table({"id": id, "x": id / 2, "text": text, "pair": pair})
            pq.write_table(table, path, row_group_size=1700, data_page_size=900, write_batch_size=100)
    return {"t": format}


def loader_of(format, sql="SELECT id FROM t", **settings):
    defaults = {"shuffle_blocks": 2500, "batch_size": 37, "format": "numpy"}
    return colfeed.Loader(sql, source(format), **defaults | settings)


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize("buffer_rows", [1, 2500, 10**9])
def test_each_row_comes_once_with_its_own_values(format, buffer_rows):
    pair = "pair" if format == "parquet" else "[id, -id]"
    sql = f"SELECT id, tensor(x, id) AS features, text, {pair} AS pair, _line AS line, _file AS file FROM t"
    in_order = colfeed.Loader(sql, source(format), batch_size=ROWS, format="numpy")
    (expected,) = in_order
    loader = loader_of(format, sql, shuffle_blocks=buffer_rows, batch_size=500)
    found = list(loader)
    assert [len(batch["id"]) for batch in found] == [500] * 18 + [1] and len(loader) == 19
    order = np.concatenate([batch["id"] for batch in found])
    assert sorted(order) == list(range(ROWS))
    for name, values in expected.items():
        np.testing.assert_array_equal(
            np.concatenate([batch[name] for batch in found]), np.array(values)[order]
        )


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_the_order_depends_only_on_the_seed_and_the_epoch(format):
    loader = loader_of(format)
    first, second = ids(loader), ids(loader)
    assert first == ids(loader_of(format, threads=1, batch_size=1000)) == ids(loader_of(format, threads=7))
    for other in (second, ids(loader_of(format, seed=1)), list(range(ROWS))):
        assert abs(np.corrcoef(np.argsort(first), np.argsort(other))[0, 1]) < 0.5
    loader.set_epoch(0)
    assert ids(loader) == first


QUERIES = [
    "SELECT id FROM t WHERE id % 3 = 0 OR id BETWEEN 100 AND 900",
    "SELECT id FROM t WHERE id >= 8950",
    "SELECT id FROM t WHERE x < 0 AND id % 2 = 0",
    "SELECT t.id FROM 'kinds.csv' k JOIN t ON t.id % 10 = k.digit",
    "SELECT t.id FROM t LEFT JOIN 'kinds.csv' k ON t.id % 10 = k.digit WHERE t.id % 4 = 0",
    "SELECT id FROM t WHERE id % 10 NOT IN (SELECT digit FROM 'kinds.csv')",
    "SELECT id FROM t WHERE x > (SELECT avg(x) FROM t)",
    "SELECT id FROM (SELECT id, unnest(range(id % 3)) AS copy FROM t)",
]


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize("sql", QUERIES)
def test_filters_and_joins_give_the_rows_of_duckdb_and_even_ranks(format, sql):
    write("kinds.csv", "digit,name\n1,a\n4,b\n4,c\n")
    t = pa.table({"id": np.arange(ROWS), "x": np.arange(ROWS) / 2})  # noqa: F841
    expected = sorted(id for (id,) in duckdb.sql(sql).fetchall())
    assert sorted(ids(loader_of(format, sql))) == expected
    ranks = [loader_of(format, sql, rank=rank, world_size=3) for rank in range(3)]
    found = list(map(batches, ranks))
    assert len({len(own) for own in [*found, *ranks]}) == 1
    assert sum(len(batch) for own in found for batch in own) + ranks[0].stats.left_out_rows == len(expected)


def test_a_split_and_a_fit_go_with_it():
    features = "standardize(x) AS x, vocab(text) AS word, x + random() AS noisy"
    sql = f"SELECT id, {features}, split(id) AS split FROM t"
    (expected,) = colfeed.Loader(sql, source("parquet"), split="valid", batch_size=ROWS, format="numpy")
    (found,) = loader_of("parquet", sql, split="valid", batch_size=ROWS)
    for name in ("id", "x", "word"):
        np.testing.assert_array_equal(found[name][np.argsort(found["id"])], expected[name])


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 37), (3, 1), (4, 50), (5, 7), (7, 640), (64, 9)])
def test_the_ranks_share_each_step_of_one_process(format, world_size, batch_size):
    whole = batches(loader_of(format, batch_size=batch_size * world_size))
    settings = {"world_size": world_size, "batch_size": batch_size, "even": False}
    ranks = [batches(loader_of(format, rank=rank, **settings)) for rank in range(world_size)]
    steps = [sum(step, []) for step in itertools.zip_longest(*ranks, fillvalue=[])]
    assert list(map(sorted, steps)) == list(map(sorted, whole))
    assert {len(batch) for own in ranks for batch in own[:-1]} == {batch_size}


@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (4, 3), (3, 2), (2, 5)])
def test_a_state_resumes_at_any_world_size_and_batch_size(format, before, after):
    sql, taken = "SELECT id FROM t WHERE id % 7 > 0", []
    for rank in range(before):
        loader = loader_of(format, sql, rank=rank, world_size=before)
        loader.set_epoch(3)
        taken += [id for batch in itertools.islice(loader, 31) for id in batch["id"].tolist()]
    for rank in range(after):
        resumed = loader_of(format, sql, rank=rank, world_size=after, batch_size=20, even=False)
        resumed.load_state_dict(loader.state_dict())
        for step, batch in enumerate(resumed):
            taken += batch["id"].tolist()
            if step in (5, 9):
                resumed.set_batch_size(step * 3)
    assert sorted(taken) == [id for id in range(ROWS) if id % 7]


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_stored_state_goes_on_with_the_same_rows(format):
    stored = json.loads((ROOT / "tests/formats/state-v3-blocks.json").read_text())[format]
    loader = colfeed.Loader(
        "SELECT id FROM t", {"t": ROOT / f"tests/formats/blocks.{format}"}, shuffle_blocks=2100, seed=5
    )
    loader.load_state_dict(stored["state"])
    assert ids(loader) == stored["rest"]


def test_the_workers_of_a_dataloader_give_the_same_batches():
    loader = colfeed.Loader("SELECT id FROM t", source("parquet"), shuffle_blocks=2500)
    expected = batches(loader)
    loader.set_epoch(0)
    assert batches(torch.utils.data.DataLoader(loader, batch_size=None, num_workers=2)) == expected


def sorted_by_label(format, rows=600_000):
    noise = np.random.default_rng(0).random((8, rows)).round(3)
    table = pa.table({"label": np.arange(rows) * 10 // rows} | {f"f{n}": own for n, own in enumerate(noise)})
    if format == "csv":
        pyarrow.csv.write_csv(table, "sorted.csv")
    else:
        pq.write_table(table, "sorted.parquet", row_group_size=50_000, data_page_size=2000)
    sql = f"SELECT tensor(f0 .. f7) AS features, label FROM 'sorted.{format}'"
    settings = {"shuffle_blocks": rows // 10, "batch_size": 500, "format": "numpy"}
    return lambda **more: colfeed.Loader(sql, **settings | more), Path(f"sorted.{format}").stat().st_size


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_sorted_table_is_mixed_and_each_rank_reads_only_its_share(format):
    make, size = sorted_by_label(format)
    shares = [np.bincount(batch["label"]) / 500 for batch in make()]
    assert np.mean([-sum(share * np.log(share) for share in own if share) for own in shares]) > 0.95 * np.log(
        10
    )
    assert sum(file.stat().st_size for file in Path(".cache").glob("*")) < size / 100
    for world_size in (3, 4):
        for rank in range(world_size):
            loader = make(rank=rank, world_size=world_size)
            assert bytes_read(lambda: list(loader)) < 1.3 * size / world_size  # noqa: B023
    stopped, resumed = make(), make()
    assert len(list(itertools.islice(stopped, 600))) == 600
    resumed.load_state_dict(stopped.state_dict())
    assert bytes_read(lambda: list(resumed)) < size / 2 + 2 * size / 10


def test_a_csv_file_is_not_sniffed_again_for_each_block():
    Path("many").mkdir()
    for number, id in enumerate(np.arange(1_200_000).reshape(24, -1)):
        # The later files have their columns in another order.
        table = pa.table({"id": id, "twice": 2 * id}).select([0, 1] if number < 20 else [1, 0])
        pyarrow.csv.write_csv(table, f"many/{number:02}.csv")
    loader = colfeed.Loader("SELECT * FROM 'many'", batch_size=50_000, shuffle_blocks=8000, format="numpy")
    found = np.concatenate([np.stack([batch["id"], batch["twice"]], axis=1) for batch in loader])
    np.testing.assert_array_equal(found[np.argsort(found[:, 0])], np.outer(np.arange(1_200_000), [1, 2]))
    assert bytes_read(lambda: list(loader)) < 2.5 * sum(
        file.stat().st_size for file in Path("many").iterdir()
    )


def test_it_needs_no_folder_for_a_cache():
    write("file", "")
    assert sorted(ids(loader_of("csv", cache_dir="file/cache"))) == list(range(ROWS))


def test_a_late_cell_in_the_filter_is_counted_in_every_process():
    write("late.csv", "id,n\n" + "".join(f"{id},{id % 4}\n" for id in range(200_000)) + "200000,0.5\n")
    for _ in range(2):
        loader = colfeed.Loader(
            "SELECT id FROM 'late.csv' WHERE n / 2 > 0", shuffle_blocks=20_000, batch_size=9999
        )
        assert sorted(ids(loader)) == [id for id in range(200_001) if id % 4 or id == 200_000]


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_bucket_gives_every_row_once(format, bucket):
    for file in Path(source(format)["t"]).iterdir():
        bucket.put(str(file), file.read_bytes())
    settings = {"shuffle_blocks": 2500, "world_size": 2, "even": False}
    sql = f"SELECT id FROM '{bucket.url}/{format}'"
    assert sorted(id for rank in (0, 1) for id in ids(colfeed.Loader(sql, rank=rank, **settings))) == list(
        range(ROWS)
    )


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("SELECT id FROM t ORDER BY x", "ORDER BY needs all the rows"),
        ("SELECT id FROM t LIMIT 5", "LIMIT depends on the order"),
        ("SELECT DISTINCT id FROM t", "aggregate or DISTINCT"),
        ("SELECT lag(id) OVER (ORDER BY id) FROM t", "a window function"),
        ("SELECT id FROM t UNION ALL SELECT id FROM t", "a UNION"),
        ("SELECT id FROM t FULL JOIN 'kinds.csv' ON id = digit", "its join"),
        ("SELECT id FROM t WHERE random() < 0.5", r"random\(\) or the like chooses its rows"),
        ("SELECT value FROM range(9)", "do not come one by one from the rows of a file"),
        ("SELECT id FROM memory", "memory cannot be shuffled in blocks, because it is in memory"),
        ("SELECT digit FROM 'kinds.csv.gz'", "kinds.csv.gz .* compressed text"),
        ("SELECT digit FROM 'utf16.csv'", "utf16.csv .* only UTF-8"),
        ("SELECT line FROM read_text('kinds.csv')", "not read as Parquet or CSV"),
    ],
)
def test_what_cannot_be_read_in_blocks_says_why_and_what_to_use(sql, reason):
    Path("kinds.csv.gz").write_bytes(gzip.compress(Path(write("kinds.csv", "digit,n\n1,2\n")).read_bytes()))
    Path("utf16.csv").write_text("digit,n\n1,2\n", encoding="utf-16")
    tables = source("parquet") | {"memory": pa.table({"id": [1]})}
    with pytest.raises(colfeed.SettingError, match=f"{reason}.*Parquet.*global shuffle"):
        list(colfeed.Loader(sql, tables, shuffle_blocks=100))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shuffle": True}, "give shuffle or shuffle_blocks, not both"),
        ({"shuffle_blocks": 0}, "at least 1 row"),
        ({"cache": "disk"}, "does not go with a cache"),
        ({"sample": "balanced"}, "does not go with sampling"),
    ],
)
def test_settings_that_do_not_go_with_it_are_refused(settings, message):
    with pytest.raises(colfeed.SettingError, match=message):
        loader_of("parquet", **settings)


def test_the_command_has_it():
    source("parquet")
    done = command("bench", "SELECT id FROM 'parquet'", "--shuffle-blocks=2500", "--world-size=2", "--json")
    assert json.loads(done.stdout.splitlines()[0])["rows"] == 4500
