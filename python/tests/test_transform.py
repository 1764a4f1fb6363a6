"""`Transform`: its values beside the loader's and scikit-learn's, whatever form the rows come in."""

import decimal
import json
import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import colfeed
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.preprocessing import StandardScaler
from support import ROOT, command, write

ROWS = 3000
EVERY_KIND = """SELECT id, standardize(impute(tensor(age, income, ln(1 + visits), visits / 2))) AS scaled,
    quantile_transform(tensor(income, age), knots => 50) AS ranks, bucketize(age, 4) AS bin,
    is_missing(tensor(income)) AS gaps, vocab(city, zip) AS ids, one_hot(vocab(city)) AS hot,
    hash_bucket(visits, 7) AS bucket, visits / 2 AS half, member,
    standardize(age) OVER (PARTITION BY city) AS within,
    tensor(date_part('month', day), date_part('hour', seen)) AS times, upper(city) AS name,
    standardize(log1p(price)) AS label, split(id, train => 0.7, valid => 0.3) AS split
    FROM t WHERE price > 0"""

pytestmark = pytest.mark.filterwarnings("ignore:.*missing:colfeed.ColfeedWarning")


@pytest.fixture
def table(own_folder, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 211)
    random, ids = np.random.default_rng(0), np.arange(ROWS)
    table = pd.DataFrame({"id": ids, "age": random.integers(18, 90, ROWS), "visits": ids % 13})
    table["income"] = np.where(ids % 7 == 3, np.nan, random.lognormal(10, 1, ROWS).round(2))
    table["city"] = [None if id % 11 == 5 else f"city {id % 9}" for id in ids]
    table["zip"] = [f"0{id % 17}x" for id in ids]
    table["member"] = ids % 3 == 0
    table["day"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(ids % 400, "D")).date
    table["seen"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(ids * 37, "min")
    table["price"] = (table.age * 10 + ids % 50).astype(float)
    for at in range(2):
        write(f"t/{at}.csv", table[at * ROWS // 2 : (at + 1) * ROWS // 2].to_csv(index=False))
    return table


def assert_same_bits(got, expected, rows=slice(None)):
    assert set(got) == set(expected) - {"label", "split", "weight"}
    for name, values in got.items():
        own = expected[name][rows]
        assert (values.dtype, values.shape) == (own.dtype, own.shape), name
        assert list(values) == list(own) if own.dtype == object else values.tobytes() == own.tobytes(), name


def reloaded(query, **options):
    query.transform(**options).save("features.json")
    return colfeed.Transform.load("features.json")


def as_texts(table):
    return [{name: "" if pd.isna(own) else str(own) for name, own in row.items()} for row in records(table)]


def records(table):
    return table.to_dict("records")


def in_file(table):
    table.to_parquet("new.parquet")
    return Path("new.parquet")


FORMS = {
    "pandas": lambda table: table,
    "nullable pandas": lambda table: table.convert_dtypes(),
    "categories": lambda table: table.astype({"city": "category", "zip": "category", "visits": "int8"}),
    "floats for integers": lambda table: table.astype({"age": float, "visits": float, "id": float}),
    "other order and case": lambda table: table[table.columns[::-1]].rename(columns=str.upper),
    "an unreadable other column": lambda table: table.assign(other=[object()] * len(table)),
    "Polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
    "dicts": records,
    "nullable dicts": lambda table: [row for _, row in table.convert_dtypes().iterrows()],
    "numpy scalars": lambda table: [{name: table[name].values[at] for name in table} for at in range(ROWS)],
    "texts": as_texts,
    "decimals": lambda table: [
        row | {"income": decimal.Decimal(str(row["income"]))} for row in records(table)
    ],
    "CSV": lambda table: write("new.csv", table.to_csv(index=False)),
    "Parquet": in_file,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_values_are_the_loaders_whatever_the_types(table, form):
    query = colfeed.query(EVERY_KIND, {"t": "t"})
    expected = query.to_numpy()
    query.transform().save("features.json")
    shutil.rmtree("t")
    transform = colfeed.Transform.load("features.json")
    assert_same_bits(transform(FORMS[form](table.drop(columns="price"))), expected)


def test_one_row_at_a_time_equals_the_loader_and_scikit_learn(table):
    loader = colfeed.Loader(EVERY_KIND, {"t": "t"}, split="train", shuffle=True)
    transform, expected = loader.transform(), colfeed.query(EVERY_KIND, {"t": "t"}).to_numpy()
    assert "price" not in transform.fields
    ages = table[["age"]].to_numpy(float)
    scaler = StandardScaler().fit(ages[expected["split"] == "train"])
    for at, row in list(enumerate(records(table)))[::29]:
        got = transform(row)
        assert_same_bits(got, expected, slice(at, at + 1))
        assert got["scaled"][0, 0] == pytest.approx(scaler.transform(ages[at : at + 1])[0, 0], abs=1e-6)
    assert_same_bits(transform([]), expected, slice(0))


def test_a_new_row_gets_the_target_encoding_of_all_training_rows(table):
    sql = "SELECT target_encode(zip, price, smoothing => $m) AS mean, price AS label FROM t"
    transform = reloaded(colfeed.query(sql, {"t": "t"}, params={"m": 10}))
    groups = table.groupby("zip").price
    expected = (groups.sum() + 10 * table.price.mean()) / (groups.count() + 10)
    assert transform.fields == ["zip"]
    got = transform([{"zip": key} for key in [*expected.index, "unseen"]])["mean"]
    np.testing.assert_allclose(got, [*expected, table.price.mean()], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": "old"}, "age"),
        ({"visits": 2.5}, "visits"),
        ({"day": "soon"}, "day"),
        ({"income": [1, 2]}, "income"),
        ({"city": object()}, "field city cannot be a object"),
        ({"member": "perhaps"}, "member"),
    ],
)
def test_an_ill_typed_field_is_named(table, change, message):
    transform = colfeed.query(EVERY_KIND, {"t": "t"}).transform()
    with pytest.raises(colfeed.DataError, match=message):
        transform(records(table[:1])[0] | change)


def test_a_bad_cell_of_a_file_is_placed_in_that_file(table):
    table = table.astype({"income": str})
    table.loc[700, "income"] = "much"
    with pytest.raises(colfeed.DataError, match="^new.csv, line 702, column income: 'much'"):
        colfeed.query(EVERY_KIND, {"t": "t"}).transform()(FORMS["CSV"](table))


@pytest.mark.parametrize("form", ["dicts", "pandas", "CSV"])
def test_a_missing_field_is_named(table, form):
    with pytest.raises(colfeed.Error, match="income"):
        colfeed.query(EVERY_KIND, {"t": "t"}).transform()(FORMS[form](table.drop(columns="income")))


def test_a_row_that_a_filter_leaves_out_is_not_lost_in_silence(table):
    query = colfeed.query("SELECT id, minmax(age) AS x FROM t WHERE age < 50 LIMIT 5", {"t": "t"})
    with pytest.raises(colfeed.DataError, match="leaves out 1 of 1 row"):
        query.transform()({"id": 1, "age": 60})
    with pytest.warns(colfeed.ColfeedWarning, match="leaves out"):
        assert list(query.transform()(table)["id"]) == list(table.id[table.age < 50])
    assert list(reloaded(query, filters=False)(table)["id"]) == list(table.id)


def cities():
    return pd.DataFrame({"city": [f"city {at}" for at in range(8)], "size": np.arange(8) * 1.5})


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "features",
    [
        "standardize(tensor(age, size, fill => 0)) AS x FROM t LEFT JOIN cities USING (city)",
        "tensor(age, size, fill => 0) AS x FROM cities RIGHT JOIN t USING (city)",
        "tensor(age / (SELECT max(size) FROM cities)) AS x FROM t WHERE age > (SELECT min(size) FROM cities)",
        "tensor(age, size) AS x FROM t ASOF JOIN cities MATCH_CONDITION (t.visits >= cities.size)",
    ],
)
def test_a_joined_table_is_loaded_once(table, features, in_memory):
    joined = cities() if in_memory else write("cities.csv", cities().to_csv(index=False))
    query = colfeed.query(f"SELECT id, price AS label, {features}", {"t": "t", "cities": joined})
    expected, transform = query.to_numpy(), reloaded(query)
    Path("cities.csv").unlink(missing_ok=True)
    shutil.rmtree("t")
    assert list(expected["id"]) == list(table.id)
    assert_same_bits(transform(table), expected)
    for at in range(0, 30):
        assert_same_bits(transform(records(table[at : at + 1])[0]), expected, slice(at, at + 1))


def test_a_joined_table_can_be_replaced_and_one_for_the_label_is_not_needed(table):
    write("cities.csv", cities().to_csv(index=False))
    write("prices.csv", table[["id", "price"]].rename(columns={"price": "y"}).to_csv(index=False))
    sql = "SELECT size, y AS label FROM t JOIN 'prices.csv' USING (id) JOIN cities USING (city)"
    colfeed.query(sql, {"t": "t", "cities": "cities.csv"}).transform().save("features.json")
    os.remove("prices.csv")
    os.remove("cities.csv")
    with pytest.raises(colfeed.IoError, match="cities.csv"):
        colfeed.Transform.load("features.json")
    transform = colfeed.Transform.load(
        "features.json", {"cities": cities().assign(size=lambda own: -own["size"])}
    )
    assert transform({"city": "city 2"})["size"] == [-3]


def test_statistics_that_are_joined_back_stay_those_of_training(table):
    sql = """SELECT tensor(age - mean) AS x FROM t
        LEFT JOIN (SELECT zip, avg(age) AS mean FROM t GROUP BY zip) USING (zip)"""
    got = reloaded(colfeed.query(sql, {"t": "t"}))({"zip": "03x", "age": 0})["x"]
    assert got[0, 0] == pytest.approx(-table.age[table.zip == "03x"].mean())


def test_a_query_with_windows_takes_the_recent_rows(table):
    sql = """SELECT id, history(standardize(tensor(age, visits)), 4) OVER w AS features,
        lead(age) OVER w AS label FROM t WINDOW w AS (PARTITION BY zip ORDER BY id)
        QUALIFY features IS NOT NULL AND label IS NOT NULL"""
    query = colfeed.query(sql, {"t": "t"})
    expected, transform = query.to_numpy(), reloaded(query)
    recent = table[table.zip == "03x"][40:44]
    at = list(expected["id"]).index(recent.id.iloc[-1])
    for rows in (recent[::-1], records(recent)):
        assert_same_bits(transform(rows), expected, slice(at, at + 1))
    with pytest.raises(colfeed.SettingError, match="recent rows"):
        transform(records(recent)[0])


def test_lists_keep_their_lengths_and_shapes():
    rows = [{"v": [at, at + 0.5], "tags": [f"t{own}" for own in range(at % 4)]} for at in range(500)]
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet", row_group_size=70)
    sql = "SELECT minmax(tensor(v)) AS x, ragged(vocab(tags)) AS tags FROM 't.parquet'"
    query = colfeed.query(sql)
    expected, transform = query.to_numpy(), reloaded(query)
    got = transform([{"v": np.array(row["v"]), "tags": tuple(row["tags"])} for row in rows])
    np.testing.assert_array_equal(got["x"], expected["x"])
    for own, theirs in zip(got["tags"], expected["tags"], strict=True):
        np.testing.assert_array_equal(own, theirs)
    with pytest.raises(colfeed.DataError, match=r"\bv\b"):
        transform({"v": [1, 2, 3], "tags": []})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("sql", [EVERY_KIND, "SELECT id, sum(age) OVER (PARTITION BY id) AS x FROM t"])
def test_threads_and_forked_children_share_a_transform(table, sql):
    query = colfeed.query(sql, {"t": "t"})
    expected, transform, rows = query.to_numpy(), query.transform(), records(table)
    order = np.argsort(expected["id"])
    expected = {name: values[order] for name, values in expected.items()}

    def check(first):
        for at in range(first, 400, 8):
            count = 1 + 40 * (at % 2)
            assert_same_bits(transform(rows[at : at + count]), expected, slice(at, at + count))

    with ThreadPoolExecutor(8) as threads:
        running = [threads.submit(check, first) for first in range(8)]
        children = [multiprocessing.get_context("fork").Process(target=check, args=(at,)) for at in range(3)]
        for child in children:
            child.start()
        for own in running:
            own.result()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.mark.parametrize(
    "label",
    [
        "standardize(price)",
        "standardize(ln(price), scale => 'iqr')",
        "minmax(log1p(price))",
        "quantile_transform(price)",
        "quantile_transform(price, output => 'uniform')",
        "standardize(tensor(price))",
        "(sqrt(price) - 3) / 10",
        "standardize(price) OVER (PARTITION BY city)",
        "price",
    ],
)
def test_inverse_gives_the_labels_own_units(table, label):
    loader = colfeed.Loader(f"SELECT age, {label} AS label FROM t", {"t": "t"}, batch_size=ROWS)
    (batch,) = loader
    got = pickle.loads(pickle.dumps(loader.transform())).inverse("label", batch["label"], table)
    assert got.shape == batch["label"].shape
    np.testing.assert_allclose(got.ravel(), table.price, rtol=1e-4)


def test_inverse_gives_class_names_and_keeps_shapes(table):
    sql = """SELECT minmax(tensor(age, visits)) AS x, vocab(zip) AS label, one_hot(vocab(zip)) AS label_hot,
        abs(ln(price)) AS label_lossy, minmax(price) OVER (PARTITION BY city) AS label_grouped FROM t"""
    query = colfeed.query(sql, {"t": "t"})
    arrays, transform = query.to_numpy(), reloaded(query)
    assert list(transform.inverse("label", arrays["label"])) == list(table.zip)
    assert list(transform.inverse("label_hot", arrays["label_hot"] * 0.8 + 0.01)) == list(table.zip)
    assert transform.inverse("label", arrays["label"][5]) == table.zip[5]
    np.testing.assert_allclose(transform.inverse("x", arrays["x"]), table[["age", "visits"]], atol=1e-4)
    for column, values, message in [
        ("label", [0.3], "argmax"),
        ("x", [0.1, 0.2], r"2 values a row.*\(rows, 2\)"),
        ("label_lossy", [1], "abs.* cannot be undone"),
        ("label_grouped", [1], "scaled for each city"),
        ("lable", [1], "no column lable"),
    ]:
        with pytest.raises(colfeed.Error, match=message):
            transform.inverse(column, values)


def test_the_command_saves_a_transform_and_another_file_is_left_alone(table):
    command("query", EVERY_KIND, "--table", "t=t", "--save-transform", "features.json")
    transform = colfeed.Transform.load("features.json")
    assert_same_bits(transform(table), colfeed.query(EVERY_KIND, {"t": "t"}).to_numpy())
    assert "takes id" in repr(transform)
    with pytest.raises(colfeed.SettingError, match="0.csv"):
        transform.save("t/0.csv")
    write("later.json", json.dumps(json.loads(Path("features.json").read_text()) | {"version": 99}))
    with pytest.raises(colfeed.SettingError, match="version 99"):
        colfeed.Transform.load("later.json")


@pytest.mark.parametrize("name", ["transform-v1.json", "transform-v1.pickle"])
def test_format_version_1_opens(name):
    """It was fitted on the areas 50 and 150, the prices 100 and 300, and the cities Lima and Oslo."""
    path = ROOT / "tests/formats" / name
    transform = colfeed.Transform.load(path) if path.suffix == ".json" else pickle.loads(path.read_bytes())
    got = transform({"area": 75, "city": "Oslo", "v": [1, 2]})
    assert {name: own.tolist() for name, own in got.items()} == {
        "features": [[0.25]],
        "id": [1],
        "more": [[7, 1, 2, 3]],
    }
    assert transform.inverse("label", [0.5]) == [200]


SMALL = {
    "data": pa.table({"id": [1, 2, 3, 4], "g": list("aabb"), "x": [1, 2, 3, 4], "y": [0, 1, 0, 1]}),
    "labels": pa.table({"id": [1, 2, 3, 4], "y": [0, 1, 0, 1]}),
    "dim": pa.table({"g": list("ab"), "w": [10, 20]}),
    "twice": pa.table({"g": list("aa"), "w": [10, 20]}),
}
NEW = [{"id": 9, "g": "b", "x": 90}, {"id": 1, "g": "a", "x": 10}, {"id": 8, "g": "b", "x": 80}]
X = "SELECT tensor(x) AS f, y AS label FROM"


@pytest.mark.parametrize(
    "sql",
    [
        f"{X} data WHERE id <= 3 UNION ALL {X} data WHERE id > 3",
        f"WITH rows AS (FROM data) {X} rows UNION ALL {X} rows WHERE y = 1",
        f"{X} (SELECT * FROM data UNION ALL SELECT * FROM data WHERE y = 1)",
        "SELECT tensor(a.x) AS f, b.x AS label FROM data b JOIN data a ON b.id = a.id + 1",
        "SELECT tensor(x) AS f, tensor(w, fill => 0) AS w FROM data FULL JOIN dim ON dim.w = data.id",
    ],
)
def test_each_given_row_comes_once_and_in_order(sql):
    assert colfeed.query(sql, SMALL).transform(filters=False)(NEW)["f"].tolist() == [[90], [10], [80]]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id, tensor(x) AS f, labels.y AS label FROM labels JOIN data USING (id)",
        f"{X} dim LEFT JOIN data USING (g)",
        "CREATE TABLE a AS SELECT * FROM data; SELECT tensor(x, w) AS f FROM a JOIN dim USING (g)",
    ],
)
def test_a_doubtful_table_for_the_rows_must_be_named(sql):
    with pytest.raises(colfeed.SettingError, match=r"transform\(table="):
        colfeed.query(sql, SMALL).transform()


def test_a_repeated_row_cannot_hide_a_dropped_one():
    transform = colfeed.query("SELECT tensor(x, w) AS f FROM data JOIN twice USING (g)", SMALL).transform()
    with pytest.warns(colfeed.ColfeedWarning, match="several rows for one"):
        transform(NEW[:2])


def test_statistics_of_a_changed_training_file_are_refused():
    sql = "SELECT tensor(x - (SELECT avg(x) FROM t)) AS f FROM t"
    assert reloaded(colfeed.query(sql, {"t": write("t.csv", "x\n1\n3\n")}))({"x": 5})["f"] == [[3]]
    write("t.csv", "x\n1\n7\n")
    with pytest.raises(colfeed.DataError, match="t.csv has changed since training"):
        colfeed.Transform.load("features.json")
    assert colfeed.Transform.load("features.json", {"t": "t.csv"})({"x": 5})["f"] == [[1]]


def test_what_the_csv_reader_did_in_training_is_done_or_refused():
    def trained(select, text, options=""):
        return colfeed.query(
            f"SELECT {select} AS f FROM read_csv('{write('t.csv', text)}'{options})"
        ).transform()

    assert trained("impute(x)", "x\n1\n-999.0\n3.5\n", ", nulls => ['-999.0']")({"x": -999})["f"] == [2.25]
    with pytest.raises(colfeed.DataError, match="could group thousands"):
        trained("tensor(x)", "x;y\n1.500;1\n", ", delim => ';', thousands => '.'")({"x": "1.500"})
    with pytest.warns(colfeed.ColfeedWarning, match="spaces around"):
        trained("vocab(g)", "x,g\n1, a\n2, b\n")({"g": " a"})
    times = ["2024-01-02 10:00:00", "2024-01-02T10:00:00+02:00"]
    for one, other in (times, times[::-1]):
        transform = trained("date_part('hour', d)", f"d\n{one}\n")
        assert transform("t.csv")["f"] == transform({"d": one})["f"]
        with pytest.raises(colfeed.DataError, match="either of two hours"):
            transform(write("new.csv", f"d\n{other}\n"))


def test_nan_is_missing_in_a_categorical_of_floats():
    table = pd.DataFrame({"c": pd.Categorical([1.0, 2.5, None])})
    query = colfeed.query("SELECT c IS NULL AS gap, hash_bucket(c, 1000) AS id FROM t", {"t": table})
    assert_same_bits(query.transform()(records(table)), query.to_numpy())


@pytest.mark.parametrize(
    "label", ["round(y / 100, 5)", "10 / y", "power(y, 2)", "CASE WHEN y > 0 THEN y * 2 END"]
)
def test_a_label_that_cannot_be_undone_does_not_come_back_unchanged(label):
    query = colfeed.query(f"SELECT x, {label} AS label FROM t", {"t": pa.table({"x": [1], "y": [2.5]})})
    with pytest.raises(colfeed.SettingError, match="cannot be undone"):
        query.transform().inverse("label", [1])


def test_a_dict_of_columns_is_refused_with_the_type_in_the_words_of_sql(table):
    transform = colfeed.query("SELECT vocab(city) AS x FROM t", {"t": "t"}).transform()
    with pytest.raises(colfeed.DataError, match="training had VARCHAR.*list of dicts"):
        transform({"city": ["Oslo", "Lima"]})
