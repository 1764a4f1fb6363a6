"""JSON Lines, zip archives, ARFF and LIBSVM, against the readers and writers of other libraries."""

import gzip
import io
import json
import pickle
import re
import tarfile
import zipfile
from pathlib import Path

import colfeed
import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy.io import arff
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from support import as_windows_saves_it, counting, ids, read_with_warnings, rows_of, table_of, write

ROWS = 40_000


def record(n):
    optional = {"gap": n} if n % 3 else {}
    nested = {"v": [n, n + 0.5], "user": {"id": 2**60 + n, "tags": ["a"] * (n % 3)}}
    return {"id": n, "x": n / 4, "text": f'NaN "é{n}"\n', "ok": n % 2 == 0, **nested, **optional}


def json_lines(records):
    return "".join(json.dumps(own) + "\n" for own in records)


def zipped(name, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(name, "w", method) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return name


@pytest.mark.parametrize(
    "source", ["'t.jsonl'", "'t.ndjson.gz'", "read_json('windows.txt')", "'parts'", "'t.zip'"]
)
def test_json_lines_are_read_as_duckdb_reads_them(source):
    text = json_lines(map(record, range(ROWS)))
    write("t.jsonl", text)
    Path("t.ndjson.gz").write_bytes(gzip.compress(text.encode()))
    Path("windows.txt").write_bytes(as_windows_saves_it(text + "\n", "utf-16"))
    zipped("t.zip", {"t.jsonl": text})
    for part in range(20):
        write(f"parts/part-{part:02}.json", json_lines(map(record, range(part * 2000, part * 2000 + 2000))))
    assert rows_of(f"SELECT * FROM {source}") == duckdb.sql("FROM 't.jsonl'").to_arrow_table().to_pylist()
    found = table_of(f"SELECT tensor(id, x, gap, v, fill => -1) AS t, _line FROM {source}")
    assert found["t"].to_pylist() == [[n, n / 4, n if n % 3 else -1, n, n + 0.5] for n in range(ROWS)]
    assert found["_line"].to_pylist() == [n % (2000 if "parts" in source else ROWS) + 1 for n in range(ROWS)]


@pytest.mark.parametrize("separators", [(",", ":"), (" , ", " : ")])
def test_flat_json_lines_with_gaps_and_a_few_keys_out_of_order(separators):
    records = [
        {key: value for key, value in record(n).items() if key not in ("v", "user")} for n in range(ROWS)
    ]
    for at in (15_000, ROWS - 1):
        records[at] = dict(reversed(records[at].items()))
    write("t.jsonl", "".join(json.dumps(own, separators=separators) + "\r\n\r\n" for own in records))
    assert rows_of("SELECT * FROM 't.jsonl'") == [{"gap": None, **own} for own in records]


@pytest.mark.parametrize(
    ("early", "late", "first"),
    [
        (1, 1.5, 1.0),
        (1, "x", "1"),
        (None, 2**60 + 1, None),
        ([1], [1.5], [1.0]),
        ([], ["a"], []),
        (1, 2**63, "1"),
        (1, 10**21 + 1, "1"),
        (7, "007", "7"),
        (1.5, 10**20, 1.5),
    ],
)
def test_a_late_json_value_widens_its_column(early, late, first):
    write("t.jsonl", json_lines({"id": n, "v": early if n < 99_999 else late} for n in range(100_000)))
    expected = [(first,), (str(late) if first == "1" else late,)]
    assert read_with_warnings("SELECT v FROM 't.jsonl' WHERE id IN (0, 99999) ORDER BY id")[0] == expected


@pytest.mark.parametrize("before", [3, 100_000])
def test_one_text_among_json_numbers_is_not_sorted_in_silence(before):
    write("t.jsonl", json_lines({"v": v} for v in [*[9] * before, "n/a", 10]))
    with pytest.raises(colfeed.DataError, match=f"line {before + 1}, column v") as error:
        table_of("SELECT max(v) FROM 't.jsonl'")
    (fix,) = re.findall(r"TRY_CAST\(.*?\)", str(error.value))
    assert read_with_warnings(f"SELECT max({fix}) FROM 't.jsonl'") == ([(10.0,)], [])


def test_a_late_json_key_is_reported_with_the_option_that_reads_it():
    write("t.jsonl", json_lines([{"id": n} for n in range(100_000)] + [{"id": 7, "it's": 1.5}]))
    rows, (warning,) = read_with_warnings("SELECT * FROM 't.jsonl'")
    assert len(rows) == 100_001 and "t.jsonl, line 100001" in warning
    (fix,) = re.findall(r"types => \{.*\}", warning)
    rows, warnings = read_with_warnings(f"SELECT * FROM read_json('t.jsonl', {fix})")
    assert (rows[-1], warnings) == ((7, 1.5), [])


def test_the_numbers_that_python_writes_and_json_lacks():
    write("t.jsonl", json_lines({"x": x, "t": "NaN"} for x in [1.5, np.nan, np.inf, -np.inf]))
    assert read_with_warnings("SELECT * FROM 't.jsonl'")[0] == [
        (x, "NaN") for x in [1.5, None, np.inf, -np.inf]
    ]
    found = read_with_warnings("SELECT tensor(x, fill => 0) FROM 't.jsonl'")[0]
    assert found == [([x],) for x in [1.5, 0, np.inf, -np.inf]]


@pytest.mark.parametrize(("late", "report"), [(2**24 + 1, "round"), (1e39, "does not fit float32")])
def test_json_numbers_become_float32_as_those_of_csv_do(late, report):
    # The first number rounds to another float32 if it is made a float64 on the way.
    cells = ["1.00000005960464478", *map(str, range(3 * ROWS)), str(late)]
    write("t.jsonl", "".join(f'{{"x": {cell}}}\n' for cell in cells))
    write("t.csv", "\n".join(cells))

    def outcome(path):
        try:
            return read_with_warnings(f"SELECT tensor(x) FROM {path}")
        except colfeed.DataError as error:
            return None, [str(error)]

    (found, (message,)), (expected, _) = outcome("'t.jsonl'"), outcome("read_csv('t.csv', names => ['x'])")
    assert found == expected and report in message and f"line {len(cells)}" in message


def test_escaped_characters_of_every_plane():
    texts = [f'"{chr(code)}\\ud842' for code in range(0x10000, 0x110000, 0x101)]
    write("t.jsonl", json_lines({"t": text} for text in texts))
    assert table_of("SELECT t FROM 't.jsonl'")["t"].to_pylist() == texts


def test_deep_lists_and_many_keys_in_lists():
    deep = json.loads("[" * 9 + "1" + "]" * 9)
    write("t.jsonl", json_lines({"id": n, "deep": deep, "wide": [{f"k{n % 2000}": n}]} for n in range(ROWS)))
    assert rows_of("SELECT id, deep FROM 't.jsonl'") == [{"id": n, "deep": deep} for n in range(ROWS)]


def test_a_whole_table_on_one_line_of_json_is_warned_of():
    pd.DataFrame({"a": [1, 2]}).to_json("t.json")
    (warning,) = read_with_warnings("SELECT * FROM 't.json'")[1]
    assert "one line as one row" in warning


@pytest.mark.parametrize("before", [1, 100_000])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id": 1, "v"', "not valid JSON"),
        (b'{"id": 1} {"id": 2}', "not valid JSON"),
        (b"7", "not a JSON object"),
        (b'{"id": 1, "v": "\xe9"}', "not UTF-8"),
        (b'{"id": 1, "v": [1]}', r"EXCLUDE \(v\)"),
    ],
)
def test_a_bad_json_line_is_named(before, line, cause):
    Path("t.jsonl").write_bytes(b'{"id": 1, "v": "a"}\n' * before + line + b'\n{"id": 2}\n')
    with pytest.raises(colfeed.DataError, match=f"t.jsonl, line {before + 1}.*{cause}"):
        table_of("SELECT * FROM 't.jsonl'")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_the_only_table_in_a_zip(method):
    text = as_windows_saves_it(Path(counting(4 * ROWS)).read_text())
    zipped(
        "t.zip",
        {"README_en.txt": "x", "datapackage.json": "x", "__MACOSX/._t.csv": "x", "../../out/t.csv": text},
        method,
    )
    found, warnings = read_with_warnings("SELECT id, a, _line FROM 't.zip'")
    assert (found, warnings) == ([(n, 2 * n, n + 2) for n in range(4 * ROWS)], [])
    assert not Path("../../out").exists()


def test_a_zip_of_several_tables_lists_them_and_a_path_picks_one():
    parquet = pd.DataFrame({"id": [5]}).to_parquet()
    files = {
        "test.csv": "id\n1\n",
        "train.csv": "id\n2\n",
        "p/a.csv": "id\n3\n",
        "p/b.csv": "id\n4\n",
        "q.parquet": parquet,
    }
    zipped("it's.zip", files)
    with pytest.raises(colfeed.DataError, match=r"q\.parquet, test\.csv and train\.csv") as error:
        table_of("SELECT * FROM 'it''s.zip'")
    advised = str(error.value).split("as in ")[1]
    assert rows_of(f"SELECT id, _file FROM {advised}") == [{"id": 2, "_file": "it's.zip/train.csv"}]
    for within, expected in [("p", [3, 4]), ("t*.csv", [1, 2]), ("q.parquet", [5])]:
        assert table_of(f"SELECT id FROM 'it''s.zip/{within}'")["id"].to_pylist() == expected
    with pytest.raises(colfeed.Error, match=r"has no other\.csv"):
        table_of("SELECT * FROM 'it''s.zip/other.csv'")


@pytest.mark.parametrize("other", ["licenses.csv", "train.jsonl", "train.json", "train.tsv.zip", "train.txt"])
def test_no_table_in_a_zip_is_passed_over(other):
    zipped("t.zip", {"sample.csv": "id\n1\n", other: "x", "LICENSE.txt": "x"})
    with pytest.raises(colfeed.DataError, match=f"several files: .*{other}"):
        table_of("SELECT * FROM 't.zip'")


def test_a_zips_tables_have_caches_of_their_own_and_survive_pickling():
    def loader(name):
        return colfeed.Loader("SELECT id FROM t", {"t": f"t.zip/{name}"}, cache="disk", format="numpy")

    for first in (1, 5):
        zipped("t.zip", {"a.csv": f"id\n{first}\n", "b.csv": "id\n2\n"})
        assert (ids(loader("a.csv")), ids(pickle.loads(pickle.dumps(loader("b.csv"))))) == ([first], [2])
    assert any(Path(".cache").iterdir())


def test_a_zip_in_a_bucket(bucket):
    files = {"test.csv": "id\n1\n", "train.csv": Path(counting(10 * ROWS)).read_text()}
    bucket.put("t.zip", Path(zipped("t.zip", files, zipfile.ZIP_STORED)).read_bytes())
    assert table_of(f"SELECT id FROM '{bucket.url}/t.zip/train.csv'")["id"].to_pylist() == [*range(10 * ROWS)]


def test_a_damaged_zip_is_an_error():
    whole = Path(
        zipped("t.zip", {"t.csv": Path(counting(4 * ROWS)).read_text()}, zipfile.ZIP_STORED)
    ).read_bytes()
    for content, cause in [(whole.replace(b"150000,", b"150001,"), "checksum"), (whole[:-30], "as a zip")]:
        Path("t.zip").write_bytes(content)
        with pytest.raises(colfeed.Error, match=cause):
            table_of("SELECT sum(id) FROM 't.zip'")


@pytest.mark.parametrize("quote", ["'", '"'])
def test_arff_is_read_as_scipy_reads_it(quote):
    header = "% it's a remark\n@RELATION t\n\n@attribute 'the id' NUMERIC\n@attribute x real\n"
    header += f"@attribute kind {{{quote}a, b{quote},NA,01}}\n@attribute class {{-1,1}}\n@DATA\n"
    kinds = [f"{quote}a, b{quote}", "NA", "01", "?"]
    rows = [f"{n},{n / 4 if n % 7 else '?'},{kinds[n % 4]},{n % 2 * 2 - 1}\n" for n in range(2 * ROWS)]
    text = header + "".join(rows[:ROWS]) + "% it's the middle\n" + "".join(rows[ROWS:])
    Path("t.arff").write_bytes(as_windows_saves_it(text))
    expected = pd.DataFrame(arff.loadarff(io.StringIO(text))[0])
    expected["kind"] = expected.kind.str.decode("utf-8").replace("?", None).astype("str")
    expected["class"] = expected["class"].astype(int)
    pd.testing.assert_frame_equal(table_of("SELECT * FROM 't.arff'").to_pandas(), expected)
    assert rows_of("SELECT min(_line) AS a, max(_line) AS z FROM 't.arff'") == [{"a": 9, "z": 2 * ROWS + 9}]


def test_arff_text_has_wekas_escapes_quotes_and_comments():
    cells = {
        r"'say \"hi\", it\'s 50\%'": 'say "hi", it\'s 50%',
        r"'a\nb\\n'": "a\nb\\n",
        '"a b"': "a b",
        "'a b' % checked": "a b",
        "yes % checked": "yes",
        "'?'": "?",
        "?": None,
    }
    rows = "".join(f"{n},{cell}\n" for n in range(ROWS // 4) for cell in cells)
    write("t.arff", "@relation t\n@attribute n real\n@attribute s string\n@data\n" + rows)
    expected = [*cells.values()] * (ROWS // 4)
    assert table_of("SELECT s FROM 't.arff'")["s"].to_pylist() == expected
    buckets = "SELECT hash_bucket(s, 1000) AS id FROM t"
    assert rows_of(buckets, {"t": "t.arff"}) == rows_of(buckets, {"t": pd.DataFrame({"s": expected})})


def test_libsvm_indices_that_could_start_at_zero_are_warned_of():
    write("t", "1 1:2 2:3\n")
    rows, (warning,) = read_with_warnings("SELECT features FROM read_libsvm('t', width => 3)")
    assert rows == [([2, 3, 0],)]
    fixes = re.findall(r"zero_based => \w+", warning)
    found = [read_with_warnings(f"SELECT features FROM read_libsvm('t', width => 3, {fix})") for fix in fixes]
    assert found == [([([2, 3, 0],)], []), ([([0, 2, 3],)], [])]


@pytest.mark.filterwarnings("ignore:.*count from 1")
@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("options", ["", ", width => 30"])
def test_libsvm_is_read_as_scikit_learn_reads_it(zero_based, options):
    random = np.random.default_rng(0)
    dense = random.normal(size=(ROWS, 30)) * (random.random((ROWS, 30)) < 0.2)
    dense[:, 29], dense[-1, 29] = 0, 1
    labels = np.arange(ROWS, dtype=float)
    labels[-1] += 0.5
    dump_svmlight_file(
        dense, labels, "t.txt", zero_based=zero_based, query_id=np.arange(ROWS) // 9, comment="it's"
    )
    features, labels, queries = load_svmlight_file("t.txt", dtype=np.float32, query_id=True)
    Path("windows.gz").write_bytes(gzip.compress(as_windows_saves_it(Path("t.txt").read_text())))
    for path in ("t.txt", "windows.gz"):
        found = table_of(f"SELECT * FROM read_libsvm('{path}'{options}) ORDER BY _line")
        assert np.array_equal(np.stack(found["features"].to_numpy()), features.toarray())
        assert (found["label"].to_pylist(), found["qid"].to_pylist()) == (labels.tolist(), queries.tolist())


def test_whole_libsvm_labels_reach_a_loader_as_classes():
    write("t", "+1 2:0.5\n-1\n")
    (batch,) = colfeed.Loader("SELECT * FROM read_libsvm('t')", batch_size=2, format="numpy")
    assert (batch["label"].dtype, batch["label"].tolist()) == (np.int64, [1, -1])
    assert batch["features"].tolist() == [[0, 0.5], [0, 0]]


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ("1 5:1", ", width => 4", "index 5 does not fit a width of 4"),
        ("1 0:1", ", width => 4", "zero_based => true"),
        ("1 2:1 2:1", "", "must rise"),
        ("1 2:x", "", "'x' is not a number"),
        ("1 2", "", "index:value"),
        ("1,2 2:1", "", "one label"),
        ("1 99999999999:1", "", "limit"),
        ("1 99999999999:1 2:1", "", "limit"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*count from 1")
def test_a_bad_libsvm_line_is_named(line, options, cause):
    write("t", "1 1:1 3:2\n" * 150_000 + line)
    with pytest.raises(colfeed.DataError, match=f"t, line 150001.*{cause}"):
        table_of(f"SELECT * FROM read_libsvm('t'{options})")


def test_another_format_is_named():
    np.save("t.npy", np.arange(9))
    with tarfile.open("t.tar.gz", "w:gz") as archive:
        archive.add(counting(3))
    zipped("t.xlsx", {"[Content_Types].xml": "<Types/>"})
    Path("packed.csv").write_bytes(gzip.compress(b"a\n1\n"))
    names = {
        "t.npy": "NumPy",
        "t.tar.gz": "tar archive",
        "t.xlsx": "Excel",
        "packed.csv": "gzip",
        write("a9a", "-1 3:1 11:1\n"): r"read_libsvm\('a9a'\)",
        write("t.mtx", "%%MatrixMarket matrix coordinate real general\n"): "Matrix Market",
        write("lfs.csv", "version https://git-lfs.github.com/spec/v1\nsize 5\n"): "Git LFS",
        write("lines.txt", '{"a": 1, "b": 2}\n'): r"read_json\('lines.txt'\)",
        write("t.json", json.dumps([{"a": 1}], indent=2)): "one JSON document",
        write("t.arff", "@relation t\n@attribute a real\n@data\n{0 1}\n"): "sparse ARFF",
    }
    for path, name in names.items():
        with pytest.raises(colfeed.DataError, match=name):
            table_of(f"SELECT * FROM '{path}'")
    assert rows_of(f"SELECT * FROM '{write('text.xls', 'a,b')}'") == []


def test_a_folder_of_csv_files_keeps_its_rows_beside_the_new_formats():
    counting(2, "kaggle/t.csv")
    write("kaggle/meta.jsonl", '{"a": 1}\n')
    zipped("kaggle/t.zip", {"t.csv": "id\n9\n"})
    rows, (warning,) = read_with_warnings("SELECT id FROM 'kaggle'")
    assert rows == [(0,), (1,)] and "left out 2 files" in warning
