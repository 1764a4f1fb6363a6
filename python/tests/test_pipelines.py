"""Whole pipelines give the same values, order, warnings and fits on any number of threads."""

import gzip
import json
import os
import pickle
import random
import warnings
from collections import Counter
from pathlib import Path

import colfeed
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from support import ROOT, counting, ids, python, write


@pytest.fixture(params=[None, 7], ids=["usual batches", "tiny batches"])
def batch_rows(request, monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", request.param)


def rows_of(sql, tables=None, **settings):
    table = pa.table(colfeed.query(sql, tables, **settings))
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def with_warnings(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return work(), [str(warning.message) for warning in caught]


def keyed(name, id_name, rows, keys, seed):
    draw = random.Random(seed)
    cells = [draw.choice(["", *range(keys)]) for _ in range(rows)]
    lines = [
        f"{id},{key},{key and f'key number {key}'},{key and key / 2},{id % 5}\n"
        for id, key in enumerate(cells)
    ]
    return write(name, f"{id_name},k,word,half,v\n" + "".join(lines))


CONDITIONS = [
    "b.k = s.k",
    "b.word = s.word",
    "b.half = s.half AND b.v = s.v",
    "b.k IS NOT DISTINCT FROM s.k",
    "b.k = s.k AND b.v < s.v",
]


@pytest.mark.usefixtures("batch_rows")
@pytest.mark.parametrize("on", CONDITIONS)
@pytest.mark.parametrize("join", ["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
@pytest.mark.parametrize("sides", [("'big.csv' b", "'small.csv' s"), ("'small.csv' s", "'big.csv' b")])
def test_a_join_is_in_the_order_of_its_larger_side(sides, join, on):
    keyed("big.csv", "id", 900, 30, 1), keyed("small.csv", "other", 60, 40, 2)
    sql = f"SELECT id, other, s.word FROM {sides[0]} {join} {sides[1]} ON {on}"
    expected = duckdb.sql(f"{sql} ORDER BY id NULLS LAST, other").fetchall()
    assert rows_of(sql, threads=1) == rows_of(sql, threads=5) == expected


@pytest.mark.usefixtures("batch_rows")
@pytest.mark.parametrize("outer, inner", [("big", "small"), ("small", "big")])
@pytest.mark.parametrize(
    "test",
    [
        "k IN (SELECT k FROM {inner})",
        "k NOT IN (SELECT k FROM {inner})",
        "k NOT IN (SELECT k FROM {inner} WHERE k > 20)",
        "k NOT IN (SELECT k FROM {inner} WHERE k > 99)",
        "NOT EXISTS (SELECT 1 FROM {inner} i WHERE i.word = o.word)",
        "EXISTS (SELECT 1 FROM {inner} i WHERE i.k = o.k AND i.v > o.v)",
        "NOT EXISTS (SELECT 1 FROM {inner} i WHERE i.k = o.k AND i.v > o.v)",
        "v = 0 OR EXISTS (SELECT 1 FROM {inner} i WHERE i.k = o.k)",
    ],
)
def test_semi_and_anti_joins_keep_file_order(outer, inner, test):
    keyed("big.csv", "id", 900, 30, 1), keyed("small.csv", "id", 60, 40, 2)
    sql = f"SELECT id FROM '{outer}.csv' o WHERE " + test.format(inner=f"'{inner}.csv'")
    assert rows_of(sql, threads=5) == duckdb.sql(f"{sql} ORDER BY id").fetchall()


@pytest.mark.usefixtures("batch_rows")
@pytest.mark.parametrize(
    "source",
    [
        "{big} b JOIN {small} s ON b.k = s.k",
        "{small} s RIGHT JOIN {big} b ON b.k = s.k",
        "{big} b, {small} s WHERE b.k = s.k AND b.v IN (SELECT v FROM {small} i)",
    ],
)
def test_a_join_keeps_the_order_of_sorted_subqueries(source):
    keyed("big.csv", "id", 900, 30, 1), keyed("small.csv", "other", 60, 40, 2)
    big, small = (
        "(SELECT * FROM 'big.csv' ORDER BY v, id DESC)",
        "(SELECT * FROM 'small.csv' ORDER BY other DESC)",
    )
    source, key = source.format(big=big, small=small), "id * 100 + coalesce(other, 99)"
    expected = duckdb.sql(f"SELECT {key} FROM {source} ORDER BY b.v, id DESC, other DESC").fetchall()
    assert rows_of(f"SELECT {key} FROM {source}") == expected
    assert rows_of(f"SELECT {key} FROM {source} LIMIT 9") == expected[:9]
    assert rows_of(f"SELECT array_agg({key}) FROM {source}") == [([key for (key,) in expected],)]


@pytest.mark.parametrize("join", ["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
@pytest.mark.parametrize("sides", [("'big.csv' b", "'small.csv' s"), ("'small.csv' s", "'big.csv' b")])
def test_the_pages_of_a_join_add_up_to_the_join(sides, join):
    keyed("big.csv", "id", 200, 30, 1), keyed("small.csv", "other", 60, 40, 2)
    sql = f"SELECT id, other FROM {sides[0]} {join} {sides[1]} USING (k)"
    whole = rows_of(sql)
    pages = [rows_of(f"{sql} LIMIT 25 OFFSET {start}") for start in range(0, len(whole), 25)]
    assert sum(pages, []) == whole
    assert rows_of(f"SELECT * FROM ({sql} LIMIT 20) LIMIT 5 OFFSET 3") == whole[3:8]


@pytest.mark.parametrize("tables", ["b JOIN s", "s JOIN b", "b LEFT JOIN s", "s LEFT JOIN b"])
def test_a_join_takes_memory_for_its_smaller_side_only(tables):
    paths = {"b": counting(300_000), "s": write("s.csv", "b,name\n3,three\n9,nine\n")}
    found = rows_of(f"SELECT id, a FROM {tables} USING (b) WHERE name = 'three'", paths, memory_limit=1 << 20)
    assert found == [(id, 2 * id) for id in range(3, 300_000, 7)]


def test_a_join_that_multiplies_its_rows_keeps_their_order_and_tensors():
    paths = {"b": counting(3000), "s": counting(700, "s.csv")}
    sql = "SELECT tensor(b.id, b.a) AS x, tensor(s.id .. s.b) AS y, one_hot(b.b, 900) AS z"
    sql += " FROM s JOIN b USING (b)"
    batches = [
        (batch["x"], batch["y"], batch["z"].argmax(1))
        for batch in colfeed.Loader(sql, paths, batch_size=5000, format="numpy")
    ]
    x, y, z = map(np.concatenate, zip(*batches, strict=True))
    big = np.repeat(np.arange(3000), 100)
    small = big % 7 + 7 * np.tile(np.arange(100), 3000)
    assert (x == np.stack([big, 2 * big], 1)).all()
    assert (y == np.stack([small, 2 * small, small % 7], 1)).all()
    assert (z == big % 7).all()


JOINED = "SELECT b.id * 100 + s.id AS id FROM b JOIN s USING (b)"


def joined_loader(**settings):
    return colfeed.Loader(
        JOINED, {"b": counting(40), "s": counting(10, "s.csv")}, batch_size=4, seed=3, **settings
    )


@pytest.mark.parametrize("case", json.loads((ROOT / "tests/formats/state-v1-join.json").read_text()))
def test_a_state_of_0_1_0_finishes_its_epoch_in_the_old_order_of_a_join(case):
    loader = joined_loader(**case["settings"])
    new_order = ids(loader)
    loader.load_state_dict(case["state"])
    assert ids(pickle.loads(pickle.dumps(loader))) == case["rest"]
    assert next(iter(loader))["id"].tolist() == case["rest"][:4]

    # A state that is saved during that epoch still counts in the old order.
    again = joined_loader(**case["settings"])
    again.load_state_dict(loader.state_dict())
    assert ids(again) == case["rest"][4:]
    again.set_epoch(0)
    assert ids(again) == new_order != case["taken"] + case["rest"]


def test_a_pickle_of_0_1_0_finishes_its_epoch_in_the_old_order_of_a_join():
    joined_loader()
    case = json.loads((ROOT / "tests/formats/state-v1-join.json").read_text())[0]
    assert ids(pickle.loads((ROOT / "tests/formats/loader-v1-join.pickle").read_bytes())) == case["rest"]


def test_a_state_of_format_version_3_and_a_pickle_of_version_2_open():
    loader = joined_loader()
    whole = ids(loader)
    loader.load_state_dict(json.loads((ROOT / "tests/formats/state-v3.json").read_text()))
    assert ids(loader) == whole[8:]
    assert ids(pickle.loads((ROOT / "tests/formats/loader-v2.pickle").read_bytes())) == whole[8:]


def awkward_text(ids):
    """Rows with gaps, bad rows, and quoted cells that look like rows."""

    def row(id):
        note = f'"line\n{id},9,fake\n""q"""' if id % 11 == 0 else f"w{id % 13}"
        return f"{id},{'' if id % 17 == 5 else id / 4},{note}\n" + (
            "too,many,cells,here\n" if id % 997 == 500 else ""
        )

    return "id,x,note\n" + "".join(map(row, ids))


def as_one_file(rows):
    return write("all.csv", awkward_text(range(rows)))


def as_small_files(rows):
    for start in range(0, rows, 500):
        write(f"parts/{start:07}.csv", awkward_text(range(start, start + 500)))
    return "parts"


def as_gzip_files(rows):
    Path("zipped").mkdir()
    for start in range(0, rows, 50_000):
        text = awkward_text(range(start, start + 50_000))
        Path(f"zipped/{start:07}.csv.gz").write_bytes(gzip.compress(text.encode(), 1))
    return "zipped"


@pytest.mark.parametrize("save", [as_one_file, as_small_files, as_gzip_files])
def test_values_lines_warnings_and_fits_are_the_same_on_any_threads(save):
    rows = 150_000
    sql = (
        "SELECT id, _line AS line, tensor(x) AS raw, standardize(impute(tensor(x, id))) AS scaled, "
        "vocab(note, note, min_count => 2) AS words "
        f"FROM read_csv('{save(rows)}', on_bad_row => 'skip') WHERE id % 3 > 0"
    )

    def run(threads):
        loader = colfeed.Loader(sql, threads=threads, batch_size=1000, format="numpy")
        batches = list(loader)
        columns = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        return columns, loader.fit.to_json(), loader.stats.skipped_rows

    (columns, fit, skipped), said = with_warnings(lambda: run(1))
    for threads in (2, 7):
        (other, *rest), other_said = with_warnings(lambda threads=threads: run(threads))
        assert (rest, other_said) == ([fit, skipped], said)
        assert all(np.array_equal(other[name], columns[name], equal_nan=True) for name in columns)

    kept = np.array([id for id in range(rows) if id % 3])
    x = np.where(kept % 17 == 5, np.nan, kept / 4)
    words = sorted(f"w{word}" for word in range(13))
    assert (columns["id"] == kept).all() and np.array_equal(columns["raw"][:, 0], x, equal_nan=True)
    assert columns["words"][:, 1].tolist() == [
        13 if id % 11 == 0 else words.index(f"w{id % 13}") for id in kept
    ]
    expected = StandardScaler().fit_transform(SimpleImputer().fit_transform(np.stack([x, kept], 1)))
    np.testing.assert_allclose(columns["scaled"], expected, atol=1e-6)
    assert skipped == len(range(500, rows, 997))
    assert any(f"{np.isnan(x).sum()} missing cells" in warning for warning in said)
    if save is as_one_file:
        lines = Path("all.csv").read_text().splitlines()
        assert all(
            lines[line - 1].startswith(f"{id},") and "fake" not in lines[line - 1]
            for id, line in zip(kept, columns["line"], strict=True)
        )


def test_a_limit_hides_what_workers_have_found_past_it():
    for at in range(40):
        write(
            f"parts/{at:02}.csv",
            "id,x\n" + "".join(f"{100 * at + row},{'' if at else 1}\n" for row in range(100)),
        )
    write("parts/03.csv", "id,x\n1,2,3\n")
    sql = "SELECT id, tensor(x) FROM read_csv('parts', header => true) LIMIT 5"
    assert with_warnings(lambda: rows_of(sql, threads=8)) == ([(id, [1.0]) for id in range(5)], [])


def test_a_later_file_with_the_same_header_still_gets_its_own_decimal_mark():
    for at in range(30):
        write(f"parts/{at:02}.csv", f"id;x\n{at};{at}{',' if at == 20 else '.'}5\n")
    write("parts/25.csv", "x;id\n25.5;25\n")
    assert rows_of("SELECT id, x, _file FROM 'parts'") == [
        (at, at + 0.5, f"parts/{at:02}.csv") for at in range(30)
    ]


@pytest.mark.usefixtures("batch_rows")
@pytest.mark.parametrize("function, scaler", [("standardize", StandardScaler), ("minmax", MinMaxScaler)])
def test_scaling_after_impute_is_fitted_on_the_filled_training_rows(function, scaler):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"x": draw.normal(1e6, 3, 5000), "y": draw.normal(0, 1, 5000), "none": np.nan})
    frame = frame.mask(draw.random(frame.shape) < 0.3).assign(split=draw.choice(["train", "valid"], 5000))
    packed = "tensor(x, y, none, dtype => 'float64')"
    sql = f"SELECT {function}(impute({packed})), {function}(impute(x)), split FROM t"
    both, alone, _ = zip(*rows_of(sql, {"t": frame}), strict=True)
    values, is_train = frame[["x", "y", "none"]].to_numpy(), frame["split"] == "train"
    filled = SimpleImputer(keep_empty_features=True).fit(values[is_train]).transform(values)
    expected = scaler().fit(filled[is_train]).transform(filled)
    np.testing.assert_allclose(both, expected, atol=1e-8)
    np.testing.assert_allclose(alone, expected[:, 0], atol=1e-8)


@pytest.mark.parametrize("memory_limit", [None, 200_000])
def test_the_most_frequent_texts_are_exact_under_a_memory_limit(memory_limit):
    draw = random.Random(4)
    words = [f"word-{int(draw.paretovariate(0.12)) % 90_000}" for _ in range(200_000)]
    write("t.csv", "word\n" + "\n".join(words))
    loader = colfeed.Loader(
        "SELECT vocab(word, max_size => 3000) AS id FROM 't.csv'", memory_limit=memory_limit, threads=3
    )
    ranked = sorted(Counter(words).items(), key=lambda entry: (-entry[1], entry[0]))
    assert loader.schema["id"].vocabularies[0].values == sorted(word for word, _ in ranked[:3000])


def test_a_vocabulary_spills_only_under_a_memory_limit(monkeypatch):
    write("t.csv", "word\n" + "\n".join(f"w{id}" for id in range(100_000)))
    monkeypatch.setenv("TMPDIR", "/no/such/folder")
    sql = "SELECT vocab(word, max_size => 5) FROM 't.csv'"
    assert len(rows_of(sql)) == 100_000
    with pytest.raises(colfeed.IoError, match="cannot spill to /no/such/folder"):
        colfeed.query(sql, memory_limit=200_000)


@pytest.mark.usefixtures("batch_rows")
@pytest.mark.parametrize("options", ["", ", nulls => ['NA', 'b']", ", all_text => true"])
def test_vocab_in_the_scan_gives_the_ids_of_vocab_after_it(options):
    cells = [
        "a",
        "b",
        " a ",
        '"a"',
        '" a"',
        '"a,b"',
        '"a""b"',
        'a"b',
        '""',
        "",
        "NA",
        "é",
        "a much longer text",
        '"x"y',
    ]
    write("t.csv", "id,p,q\n" + "".join(f"{id},{cells[id % 14]},{cells[id * 5 % 13]}\n" for id in range(400)))
    counting(500, "all.csv")
    source = f"FROM 'all.csv' LEFT JOIN read_csv('t.csv'{options}) t ON a / 2 = CAST(t.id AS BIGINT)"
    fused, plain = f"SELECT vocab(p, q) {source}", f"SELECT [vocab(p || ''), vocab(q || '')] {source}"
    assert rows_of(fused) == rows_of(plain)
    assert options or "fused=[vocab(p .. q)" in str(rows_of(f"EXPLAIN {fused}"))


def test_an_unseen_label_is_refused_in_the_scan_too():
    write("t.csv", "p,q\nx,y\nx,z\n")
    with pytest.raises(colfeed.DataError, match="line 3, column q: the label is missing, or is not in its"):
        rows_of("SELECT vocab(p, q, values => ['x', 'y']) AS label FROM read_csv('t.csv', header => true)")


def bytes_read(work):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    return work(), so_far() - before


FITTED = "SELECT id, standardize(impute(tensor(a, b))) AS features, vocab(b) AS kind FROM t"


def test_scaling_after_impute_takes_one_pass():
    size = os.path.getsize(counting(1_000_000))
    colfeed.query("SELECT 1")
    _, read = bytes_read(lambda: colfeed.query(FITTED, {"t": "t.csv"}))
    assert size < read < 1.6 * size


def test_a_warm_cache_has_the_fit_until_the_file_changes():
    size = os.path.getsize(counting(1_000_000))

    def first_batch(**settings):
        loader = colfeed.Loader(
            FITTED, {"t": "t.csv"}, shuffle=True, format="numpy", cache_dir="own", **settings
        )
        return next(iter(loader))["features"].tolist()

    cold = first_batch()
    warm, read = bytes_read(first_batch)
    assert warm == cold and read < size / 3
    assert bytes_read(lambda: first_batch(rank=1, world_size=2))[1] < size / 3
    assert bytes_read(lambda: first_batch(cache="memory"))[1] > 2 * size

    [fit] = Path("own").glob("*.fit")
    fit.write_text(fit.read_text().replace("[", "[1", 2))
    assert first_batch() == cold
    counting(1000, start=5000)
    assert abs(np.array(first_batch())).max() < 2
    python("-m", "colfeed", "cache", "clear", env=os.environ | {"COLFEED_CACHE_DIR": "own"})
    assert not list(Path("own").iterdir())


WORKERS = """
import colfeed, pathlib, time
loader = colfeed.Loader("SELECT 1 AS id", format="numpy")
list(loader)
time.sleep(0.5)
names = [(task / "comm").read_text().strip() for task in pathlib.Path("/proc/self/task").iterdir()]
print(sum(name.removeprefix("colfeed-").isdigit() for name in names))
"""


def test_the_ranks_on_one_machine_share_its_cores():
    alone = int(python("-c", WORKERS))
    assert int(python("-c", WORKERS, env=os.environ | {"LOCAL_WORLD_SIZE": "2"})) == (alone + 1) // 2


def test_stats_blame_the_sql_when_that_is_the_slow_stage():
    sql = "SELECT id, length(md5(repeat(CAST(id AS VARCHAR), 200))) AS size FROM t"
    loader = colfeed.Loader(sql, {"t": counting(20_000)}, batch_size=5000)
    assert ids(loader) == list(range(20_000))
    assert "slowest stage: query" in str(loader.stats)
    assert loader.stats.query > 0 and loader.stats.serial > 0
