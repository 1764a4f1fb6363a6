"""A scheduler and two executors, as processes on loopback."""

import gzip
import os
import random
import subprocess
import zipfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import colfeed
import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from servers import s3_variables
from support import COLFEED, command, counting, free_ports, rows_of, running, wait_for, write

pytestmark = pytest.mark.filterwarnings("error::colfeed.ColfeedWarning")


@contextmanager
def started(folder, variables=None, executors=2):
    """Yields the scheduler's URL and the executors, which have one slot each."""
    with ExitStack() as stack:

        def start(*args, **options):
            env = os.environ | (variables or {})
            return stack.enter_context(running(COLFEED, "cluster", *args, cwd=folder, env=env, **options))

        url = (
            start("scheduler", "--port=0", "--timeout=8", stderr=subprocess.PIPE)
            .stderr.readline()
            .split()[-1]
        )
        yield url, [start("executor", "--scheduler", url, "--slots=1") for _ in range(executors)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with started(tmp_path_factory.mktemp("elsewhere")) as (url, _):
        yield url


def same_as_local(cluster, sql, shards=7, ordered=True, **settings):
    """Returns the number of files."""
    rows = colfeed.export(sql, "out", cluster=cluster, shards=shards, overwrite=True, **settings)
    local, exported = rows_of(sql), rows_of("SELECT * FROM 'out'")
    assert rows == len(local)
    assert exported == local if ordered else sorted(exported, key=str) == sorted(local, key=str)
    return len(list(Path("out").rglob("*.parquet")))


def test_one_large_file_is_divided_among_more_tasks_than_slots(cluster):
    sql = f"SELECT id, tensor(a, b) / 2 AS x, _file, _line FROM '{counting(50_000)}' WHERE b > 0"
    assert same_as_local(cluster, sql, shards=12) == 12


def test_many_files_of_every_kind_are_shared_out(cluster):
    for number in range(30):
        counting(50 * number, f"parts/{number:02}.csv", start=10_000 * number)
    text = Path(counting(9000, start=-9000)).read_text()
    Path("parts/z.csv.gz").write_bytes(gzip.compress(text.encode()))
    Path("parts/utf16.csv").write_text(text, "utf-16")
    Path("parts/mac.csv").write_text(text, newline="\r")
    assert same_as_local(cluster, "SELECT *, _file, _line FROM 'parts'", shards=9) > 4


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_quoted_line_ends_stay_in_their_rows(cluster, line_end):
    cells = ['"p\n9,q"', '"a ""b""\n\n7,""c"""', '5" pipe', "plain", '"' + "1,x\n" * 900 + '"', '"\n"']
    chosen = random.Random(1).choices(cells, [20, 20, 20, 20, 1, 20], k=3000)
    rows = "".join(f"{n},{cell}\n" + '# it"s\n' * (n % 9 == 0) for n, cell in enumerate(chosen))
    Path("t.csv").write_text("\ufeffn,s\n" + rows.rstrip(), newline=line_end)
    # Some cells look like whole rows, which is warned of unless the quote is named.
    sql = """SELECT *, _line FROM read_csv('t.csv', comment => '#', quote => '"')"""
    assert same_as_local(cluster, sql, shards=23) > 15
    assert same_as_local(cluster, "SELECT line, _line FROM read_text('t.csv')") == 7


def test_parquet_is_divided_by_row_groups(cluster):
    pq.write_table(pa.table({"id": range(20_000)}), "t.parquet", row_group_size=1000)
    assert same_as_local(cluster, "SELECT id, _line FROM 't.parquet'", shards=5) == 5


def test_other_quotes_and_a_zip_reach_the_executors(cluster):
    write("t.csv", "n::s\n" + "".join(f"{n}::'it\\'s\n{n}::x'\n" for n in range(5000)))
    options = "delim => '::', quote => '''', escape => '\\'"
    assert same_as_local(cluster, f"SELECT *, _line FROM read_csv('t.csv', {options})", shards=9) == 9
    assert rows_of("SELECT n, s FROM 'out'") == [{"n": n, "s": f"it's\n{n}::x"} for n in range(5000)]
    with zipfile.ZipFile("t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(counting(5000, "inner.csv"))
    assert same_as_local(cluster, "SELECT *, _file, _line FROM 't.zip'") == 1


@pytest.mark.parametrize("source", ["'t.jsonl'", "read_json('t.jsonl')", "read_libsvm('t.svm')"])
def test_json_lines_and_libsvm_are_refused(cluster, source):
    write("t.jsonl", '{"a": 1}\n')
    write("t.svm", "1 1:2\n")
    with pytest.raises(colfeed.SettingError, match="Export it to Parquet first"):
        colfeed.export(f"SELECT * FROM {source}", "out", cluster=cluster)


def test_fitted_functions_and_splits_work(cluster):
    sql = f"""SELECT id, standardize(tensor(a .. b)) AS features, vocab('v' || (id / 1000)) AS word,
                     split(id, train => 0.8, valid => 0.2) AS split FROM '{counting(9000)}'"""
    assert same_as_local(cluster, sql, shards=4, ordered=False, by_split=True) == 8
    colfeed.export(sql, "flat", cluster=cluster, flat=True)
    assert pq.read_table("flat").column_names == ["id", "a", "b", "word", "split"]


@pytest.mark.parametrize(
    "columns",
    [
        "impute(nullif(a % 50, 3), strategy => 'median') AS x, is_missing(nullif(b, 0)) AS gap",
        "quantile_transform(a) AS q, bucketize(a, 9) AS bin, standardize(a, scale => 'iqr') AS robust",
        "standardize(a) OVER (PARTITION BY b) AS by_group, one_hot(vocab(b, id % 3)) AS hot",
        "target_encode(b, a) AS by_row, target_encode(id % 90, a, fold_by => id / 3) AS by_key",
        "split(id, folds => 5, valid => 2, stratify => b) AS split, target_encode(b, a) AS encoded",
        "negatives(vocab(id % 500, name => 'item', reserved => 1), 3) AS others",
        "pad(range(id, id + b), 4) AS padded, ragged(range(id, id + b)) AS items",
    ],
)
@pytest.mark.parametrize("table", ["t.csv", "t.parquet"])
def test_each_feature_function_gives_the_local_values(cluster, columns, table):
    pq.write_table(
        colfeed.query(f"SELECT * FROM '{counting(9000)}'").to_arrow(), "t.parquet", row_group_size=700
    )
    assert same_as_local(cluster, f"SELECT id, {columns} FROM '{table}'", shards=4) == 4


def test_parameters_and_asof_joins_reach_the_executors(cluster):
    counting(9000)
    write("prices.csv", "b,since,price\n" + "".join(f"{n % 7},{n * 90},{n}\n" for n in range(100)))
    sql = """SELECT id, price FROM 't.csv' t ASOF JOIN 'prices.csv' p MATCH_CONDITION (t.id >= p.since)
             ON t.b = p.b WHERE id >= {}"""
    assert same_as_local(cluster, sql.format(0), shards=4) == 4
    colfeed.export(sql.format("$first"), "some", cluster=cluster, shards=4, params={"first": 77})
    assert rows_of("SELECT * FROM 'some'") == rows_of(sql.format(77))


def test_a_delta_table_has_its_partitions_and_no_deleted_row(cluster):
    rows = pa.table({"id": range(9000), "day": [id % 5 for id in range(9000)]})
    deltalake.write_deltalake("table", rows, partition_by=["day"])
    deltalake.DeltaTable("table").delete("id % 11 = 0")
    assert same_as_local(cluster, "SELECT id, day, _file FROM 'table' WHERE day > 0", shards=4) > 1
    assert same_as_local(cluster, "SELECT id, day FROM read_delta('table', version => 0)", shards=4) > 1
    pq.write_to_dataset(rows, "days", partition_cols=["day"])
    assert same_as_local(cluster, "SELECT * FROM 'days' WHERE day < 4", shards=4) > 1


@pytest.mark.parametrize(
    "options", ["", ", size => 3, crop => 'random', flip => true, on_bad_image => 'blank'"]
)
def test_images_are_found_from_the_folder_of_the_export(cluster, options):
    Path("photos").mkdir()
    for number in range(40):
        Image.frombytes("RGB", (6, 6), random.Random(number).randbytes(108)).save(f"photos/{number}.png")
    with pytest.raises(colfeed.SettingError, match="read_files"):
        colfeed.export("SELECT image(path) AS x FROM read_files('photos')", "out", cluster=cluster)
    colfeed.export("SELECT * FROM read_files('photos')", "files", shards=4)
    assert same_as_local(cluster, f"SELECT name, image(path{options}) AS x FROM 'files'", shards=4) > 2


def test_unions_and_joins_repeat_no_row(cluster):
    counting(5000)
    write("names.csv", "b,name\n0,zero\n1,one\n1,uno\n9,nine\n")
    assert same_as_local(cluster, "SELECT id FROM 't.csv' UNION ALL SELECT a FROM 't.csv'") > 5
    for sql in [
        "SELECT id, name FROM 'names.csv' JOIN 't.csv' USING (b)",
        "SELECT id, name FROM 't.csv' LEFT JOIN 'names.csv' USING (b)",
        "SELECT id, name FROM 't.csv' RIGHT JOIN 'names.csv' USING (b)",
        "SELECT id FROM 't.csv' WHERE a > (SELECT avg(a) FROM 't.csv')",
        "WITH t AS (SELECT * FROM 't.csv') SELECT one.id FROM t one JOIN t two ON one.id = two.a",
        "SELECT unnest([id, a]) AS value FROM 't.csv'",
    ]:
        assert same_as_local(cluster, sql, shards=4, ordered=False) > 1


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT b, count(*) AS n FROM 't.csv' GROUP BY b ORDER BY b",
        "SELECT id FROM 't.csv' LIMIT 10",
        "SELECT now() > TIMESTAMP '2020-01-01' AS late FROM 't.csv'",
        "SELECT 1 AS one FROM 't.csv' WHERE id IN (SELECT id FROM 't.csv' ORDER BY random() LIMIT 10)",
        "SELECT id, lag(a) OVER (ORDER BY id) AS before FROM 't.csv'",
        "SELECT history(a, 3) OVER w AS x, future(a, 2) OVER w AS y FROM 't.csv' WINDOW w AS (ORDER BY id)",
    ],
)
def test_what_cannot_be_divided_runs_whole(cluster, sql):
    counting(5000)
    with pytest.warns(colfeed.ColfeedWarning, match="one executor runs all"):
        assert same_as_local(cluster, sql) == 1


def test_a_late_decimal_widens_the_column_for_every_task(cluster):
    write("t.csv", "x\n" + "3\n" * 400_000 + "0.25\n")
    colfeed.export("SELECT x / 2 AS half FROM 't.csv'", "out", cluster=cluster, shards=4)
    assert pq.read_table("out")["half"].to_pylist() == [1.5] * 400_000 + [0.125]


def test_warnings_add_up_and_no_rows_is_still_an_export(cluster):
    write("t.csv", "id,a\n" + "".join(f"{n},{'' if n % 100 == 99 else 1}\n" for n in range(5000)))
    with pytest.warns(
        colfeed.ColfeedWarning, match="50 missing cells became NaN, the first at t.csv, line 101"
    ):
        colfeed.export("SELECT tensor(a) FROM 't.csv'", "out", cluster=cluster, shards=5)
    assert same_as_local(cluster, "SELECT id FROM 't.csv' WHERE id < 0") == 1


def test_a_failure_names_its_cause_and_leaves_the_old_output(cluster):
    colfeed.export("SELECT 7 AS id", "out", shards=1)
    write("bad.csv", Path(counting(100_000)).read_text() + "cut\n")
    with pytest.raises(colfeed.DataError, match="bad.csv, line 100002"):
        colfeed.export("SELECT id FROM 'bad.csv'", "out", cluster=cluster, shards=5, overwrite=True)
    with pytest.raises(colfeed.SettingError, match="in memory"):
        colfeed.export("SELECT * FROM t", "out", {"t": pa.table({"a": [1]})}, cluster=cluster, overwrite=True)
    nobody = f"127.0.0.1:{free_ports(1)[0]}"
    refused = command(
        "export", "SELECT id FROM 't.csv'", "-o", "out", "--overwrite", "--cluster", nobody, status=1
    )
    assert nobody in refused.stderr
    assert rows_of("SELECT id FROM 'out'") == [{"id": 7}]


def test_an_executor_that_is_killed_during_the_job_loses_no_row(tmp_path):
    sql = f"SELECT id, tensor(a, b) AS x FROM '{counting(300_000)}'"
    args = [COLFEED, "export", sql, "-o", "out", "--shards=24", "--cluster"]
    with started(tmp_path) as (url, executors), running(*args, url) as export:
        wait_for(lambda: len(list(Path().glob(".colfeed-*/*.partial"))) >= 5 or export.poll() is not None)
        executors[0].kill()
        assert not Path("out").exists()
        assert export.wait() == 0
    assert len(os.listdir("out")) == 24
    assert pq.read_table("out")["id"].to_pylist() == list(range(300_000))


def test_executors_read_from_a_bucket_and_write_to_it(bucket, tmp_path):
    bucket.put("t.csv", Path(counting(100_000)).read_bytes())
    with started(tmp_path, s3_variables(bucket.port)) as (url, _):
        colfeed.export(f"SELECT id FROM '{bucket.url}/t.csv'", f"{bucket.url}/out", cluster=url, shards=6)
    assert len(bucket.listing()) == 7
    assert pq.read_table(f"{bucket.name}/out", filesystem=bucket.files)["id"].to_pylist() == list(
        range(100_000)
    )


def test_a_scheduler_with_no_executor_is_an_error(tmp_path):
    with started(tmp_path, executors=0) as (url, _), pytest.raises(colfeed.IoError, match="no executor"):
        colfeed.export("SELECT 1", "out", cluster=url)
