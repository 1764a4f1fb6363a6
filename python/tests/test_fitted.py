"""Quantiles, bins, grouped scaling, target encoding and folds, beside scikit-learn and pandas."""

import warnings

import colfeed
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import (
    KBinsDiscretizer,
    OneHotEncoder,
    QuantileTransformer,
    RobustScaler,
    TargetEncoder,
)
from support import ROOT, command, table_of, write

ROWS = 20_000
NUMBERS = ["skewed", "tied", "gaps"]
TENSOR = "tensor(skewed, tied, gaps, dtype => 'float64')"
EVERY_KIND = f"""SELECT id, quantile_transform({TENSOR}, knots => 5) AS q, bucketize(skewed, 3)
    AS bin, target_encode(city, y) AS mean_y,
    standardize(skewed) OVER (PARTITION BY city) AS within,
    split(id, folds => 3, valid => 0, stratify => y) AS split FROM t"""


pytestmark = pytest.mark.filterwarnings("ignore:.*missing:colfeed.ColfeedWarning")


@pytest.fixture
def table(own_folder, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 997)
    random, ids = np.random.default_rng(0), np.arange(ROWS)
    table = pd.DataFrame(
        {"id": ids, "skewed": random.lognormal(size=ROWS), "tied": random.poisson(2, ROWS).astype(float)}
    )
    table["gaps"] = np.where(ids % 7 == 0, np.nan, random.normal(size=ROWS).round(2))
    table["city"] = np.where(
        (ids % 4 == 0) & (ids % 5 == 0), "unseen", [f"c{at}" for at in random.integers(9, size=ROWS)]
    )
    table["y"] = (random.random(ROWS) < np.where(table.city < "c3", 0.6, 0.1)).astype(int)
    table["part"] = np.where(ids % 4 == 0, "valid", "train")
    # A statistic that saw a validation row would be far off.
    table.loc[ids % 8 == 0, "skewed"] *= 1000
    for at in range(2):
        write(f"t/{at}.csv", table[at * ROWS // 2 : (at + 1) * ROWS // 2].to_csv(index=False))
    return table


def values(expression, source="t", **options):
    return np.array(
        table_of(f"SELECT {expression} AS v, part AS split FROM t", {"t": source}, **options)[
            "v"
        ].to_pylist(),
        dtype=float,
    )


def by_sklearn(transformer, table, columns=NUMBERS):
    return transformer.fit(table[table.part == "train"][columns]).transform(table[columns])


@pytest.mark.parametrize(
    ("expression", "transformer"),
    [
        (f"quantile_transform({TENSOR})", QuantileTransformer(output_distribution="normal", subsample=None)),
        (
            f"quantile_transform({TENSOR}, output => 'uniform', knots => 37)",
            QuantileTransformer(n_quantiles=37, subsample=None),
        ),
        (f"standardize({TENSOR}, scale => 'iqr')", RobustScaler()),
        (f"impute({TENSOR}, strategy => 'median')", SimpleImputer(strategy="median")),
    ],
)
def test_quantiles_equal_scikit_learns(table, expression, transformer):
    np.testing.assert_allclose(values(expression), by_sklearn(transformer, table), atol=1e-7)


@pytest.mark.filterwarnings("ignore:Bins whose width")
@pytest.mark.parametrize("column", NUMBERS)
def test_bins_equal_scikit_learns_and_the_schema_has_their_edges(table, column):
    oracle = KBinsDiscretizer(10, encode="ordinal", quantile_method="averaged_inverted_cdf", subsample=None)
    expected = pd.Series(
        by_sklearn(oracle, table.dropna(subset=column), [column])[:, 0], table.dropna(subset=column).index
    )
    assert (
        values(f"bucketize({column}, 10)").tolist()
        == expected.reindex(table.index, fill_value=oracle.n_bins_[0]).tolist()
    )
    [bins] = (
        colfeed.Loader(f"SELECT bucketize({column}, 10) AS v, part AS split FROM 't'")
        .schema["v"]
        .vocabularies
    )
    assert bins.size == oracle.n_bins_[0] + 1
    np.testing.assert_allclose(bins.edges, oracle.bin_edges_[0][1:-1])


def test_given_edges_missing_marks_and_log1p(table):
    assert (
        values("bucketize(gaps, edges => [-1, 0, 0.5])").tolist()
        == np.where(table.gaps.isna(), 4, np.digitize(table.gaps, [-1, 0, 0.5])).tolist()
    )
    assert values(f"is_missing({TENSOR})").tolist() == table[NUMBERS].isna().to_numpy().tolist()
    assert values("is_missing(gaps)").tolist() == table.gaps.isna().tolist()
    np.testing.assert_allclose(
        values("log1p(tensor(skewed, tied))"), np.log1p(table[["skewed", "tied"]]), rtol=1e-6
    )
    np.testing.assert_allclose(values("log1p(skewed * 1e-20)"), table.skewed * 1e-20)


def test_a_sample_of_many_rows_repeats_and_is_close(own_folder):
    sql = (
        "SELECT max(abs(level - value / 2500000.0)) AS error "
        "FROM (SELECT value, quantile_transform(value, output => 'uniform') AS level FROM range(2500000))"
    )
    [error] = {table_of(sql, threads=threads)["error"][0].as_py() for threads in (1, 3)}
    assert 1e-6 < error < 0.003


def test_each_group_has_its_own_scaling_and_an_unseen_one_has_the_overall(table):
    train = table[table.part == "train"]
    groups = train.groupby("city").gaps
    mean, spread = (
        table.city.map(groups.mean()).fillna(train.gaps.mean()),
        table.city.map(groups.std(ddof=0)).fillna(train.gaps.std(ddof=0)),
    )
    np.testing.assert_allclose(
        values("standardize(gaps) OVER (PARTITION BY city)"), (table.gaps - mean) / spread, atol=1e-9
    )
    low, high = (
        table.city.map(groups.min()).fillna(train.gaps.min()),
        table.city.map(groups.max()).fillna(train.gaps.max()),
    )
    np.testing.assert_allclose(
        values("minmax(tensor(gaps)) OVER (PARTITION BY city)")[:, 0],
        (table.gaps - low) / (high - low),
        atol=1e-6,
    )


def test_one_hot_gives_each_column_a_block_with_room_for_unseen_text(table):
    blocks = [
        by_sklearn(OneHotEncoder(handle_unknown="ignore", sparse_output=False), table, [name])
        for name in ("city", "y")
    ]
    assert (
        values("one_hot(vocab(city, y))").tolist()
        == np.hstack([np.c_[block, 1 - block.sum(axis=1)] for block in blocks]).tolist()
    )


def test_target_encoding_leaves_out_a_training_rows_fold(table):
    encoded, is_training = values("target_encode(city, y, folds => 4, smoothing => 7)"), table.part == "train"

    def oracle(fitted_on, rows):
        return (
            TargetEncoder(smooth=7.0, target_type="continuous")
            .fit(fitted_on[["city"]], fitted_on.y)
            .transform(rows[["city"]])[:, 0]
        )

    np.testing.assert_allclose(encoded[~is_training], oracle(table[is_training], table[~is_training]))
    # A constant key gets the mean of the other folds, which tells the folds apart.
    folds = values("target_encode('all', skewed, folds => 4)")
    assert len(set(folds[is_training])) == 4
    for fold in set(folds[is_training]):
        np.testing.assert_allclose(
            encoded[folds == fold], oracle(table[is_training & (folds != fold)], table[folds == fold])
        )


def test_a_key_that_is_unique_to_each_row_carries_no_label(table):
    encoded = values("target_encode(id, y, smoothing => 0)")
    assert np.ptp(encoded) < 0.02 and abs(np.corrcoef(encoded, table.y)[0, 1]) < 0.02


@pytest.mark.parametrize("rows", ["'t', (VALUES (1), (2)) AS twice", "(FROM 't' UNION ALL FROM 't')"])
def test_fold_by_keeps_the_copies_of_a_row_in_one_fold(table, rows):
    sql = f"SELECT target_encode(id, city, y, smoothing => 0, fold_by => id) AS v FROM {rows}"
    assert np.ptp(np.stack(table_of(sql)["v"].to_numpy())[:, 0]) < 0.02


def test_a_saved_target_encoding_knows_its_table_and_warns_of_another(table):
    sql = "SELECT target_encode(id % 999, y) AS v, part AS split FROM t"
    rows = pa.Table.from_pandas(table)
    fit = colfeed.Loader(sql, {"t": rows}).fit
    rechunked = pa.Table.from_batches(rows.to_batches(1234))
    assert table_of(sql, {"t": rechunked}, fit=fit) == table_of(sql, {"t": rows})
    with pytest.warns(colfeed.ColfeedWarning, match="its own label"):
        table_of(sql, {"t": rows[1:]}, fit=fit)


def test_a_saved_target_encoding_warns_in_another_fold_only(table):
    sql = "SELECT target_encode(city, y) AS v, split(id, folds => 5, valid => $k) AS split FROM 't'"
    fit = colfeed.query(sql, params={"k": 0}).fit
    with warnings.catch_warnings(action="error"):
        table_of(sql, params={"k": 0}, fit=fit)
    with pytest.warns(colfeed.ColfeedWarning, match="its own label"):
        table_of(sql, params={"k": 1}, fit=fit)


def test_target_encoding_of_groups_needs_fold_by(table):
    sql = """SELECT target_encode(id, y{}) AS v, rank() OVER (ORDER BY x) AS place
        FROM (SELECT id, max(y) AS y, max(skewed) AS x FROM 't' GROUP BY id)"""
    with pytest.raises(colfeed.SqlError, match="Add fold_by"):
        table_of(sql.format(""))
    assert np.ptp(table_of(sql.format(", fold_by => id"))["v"].to_numpy()) < 0.02


@pytest.mark.parametrize(
    "rows",
    ["'t'", "(SELECT * FROM 't' ORDER BY skewed)", "'t' JOIN (SELECT DISTINCT city FROM 't') USING (city)"],
)
def test_a_window_beside_target_encoding_does_not_change_its_folds(table, rows):
    by = ", fold_by => id" if "JOIN" in rows else ""
    sql = f"SELECT target_encode(id, y{by}) AS v, rank() OVER (ORDER BY tied) AS place FROM {rows}"
    assert np.ptp(table_of(sql, memory_limit=32 << 20)["v"].to_numpy()) < 0.02


def test_small_classes_do_not_all_round_one_way(table):
    splits = table_of("SELECT split(id, stratify => id % 5000) AS split FROM 't'").to_pandas().split
    assert splits.value_counts(normalize=True).to_dict() == pytest.approx(
        {"train": 0.8, "valid": 0.1, "test": 0.1}, abs=0.002
    )


def test_the_leak_check_passes_target_encoding_and_not_the_label_as_its_key(table):
    def findings(key, status):
        sql = (
            f"SELECT tensor(skewed, target_encode({key}, y)) AS features, y AS label, part AS split FROM 't'"
        )
        return command("check", sql, "--json", status=status).stdout

    assert "label_in_features" not in findings("city", 0)
    assert "label_in_features" in findings("y", 1)


@pytest.mark.parametrize("options", ["", ", stratify => y"])
def test_each_key_is_in_one_fold(table, options):
    sql = f"SELECT split(id, folds => 5, valid => $k{options}) = 'valid' AS v FROM 't'"
    is_valid = np.array([table_of(sql, params={"k": k})["v"].to_numpy() for k in range(5)])
    assert (is_valid.sum(axis=0) == 1).all()
    for _, rows in table.groupby("y"):
        assert np.abs(is_valid[:, rows.index].sum(axis=1) - len(rows) / 5).max() <= (1 if options else 150)


def test_stratified_fractions_hold_in_each_class_and_decide_what_is_fitted(table):
    sql = (
        "SELECT standardize(skewed) AS v, split(id, train => 0.7, valid => 0.3, stratify => city) "
        "AS split FROM 't'"
    )
    result = table_of(sql).to_pandas()
    is_training = result.split == "train"
    assert (is_training.groupby(table.city).sum() - 0.7 * table.city.value_counts()).abs().max() <= 1
    np.testing.assert_allclose(
        result.v,
        (table.skewed - table.skewed[is_training].mean()) / table.skewed[is_training].std(ddof=0),
        atol=1e-9,
    )


def test_a_fit_is_the_same_at_any_thread_count_and_repeats_the_values(table):
    for threads in (1, 4):
        colfeed.Loader(EVERY_KIND, {"t": "t"}, threads=threads).fit.save(f"{threads}.json")
    with open("1.json") as one, open("4.json") as four:
        assert one.read() == four.read()
    fitted = table_of(EVERY_KIND, {"t": "t"}).to_pandas()
    assert table_of(EVERY_KIND, {"t": "t"}, fit="1.json").to_pandas().to_json() == fitted.to_json()
    # In another table no row is one of training, so each gets what a validation row of its city got.
    new = table_of(EVERY_KIND, {"t": "t/1.csv"}, fit="1.json").to_pandas()
    is_valid = fitted.split == "valid"
    assert (
        new.mean_y.tolist()
        == table.city[ROWS // 2 :].map(fitted.mean_y[is_valid].groupby(table.city).first()).tolist()
    )
    assert new.drop(columns="mean_y").to_json(orient="values") == fitted[ROWS // 2 :].drop(
        columns="mean_y"
    ).to_json(orient="values")


def test_a_stored_fit_of_version_3_opens(own_folder):
    """It was fitted on ids 0 to 11, with numbers equal to the id, cities a and b in turn, and y = id > 5."""
    write("t.csv", "id,skewed,tied,gaps,city,y\n0,0.0,5.0,11.0,a,0\n7,7.0,7.0,7.0,new,1\n")
    rows = table_of(EVERY_KIND, {"t": "t.csv"}, fit=ROOT / "tests/formats/fit-v3.json").to_pydict()
    assert (rows["bin"], rows["split"]) == ([0, 1], ["valid", "valid"])
    assert rows["q"][0] == pytest.approx([-5.1993376, -0.1800124, 5.1993376])
    assert rows["mean_y"] + rows["within"] == pytest.approx([0.52, 0.5, -2.1213203, 0.4146981])


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("quantile_transform(city)", "quantile_transform"),
        ("quantile_transform(skewed, knots => 1)", "from 2 to"),
        ("quantile_transform(1e308 * skewed)", "infinite"),
        ("bucketize(skewed, edges => [2, 1])", "rising numbers"),
        ("target_encode(id, city)", "must be a number or a boolean"),
        ("standardize(skewed) OVER (ORDER BY id)", "PARTITION BY"),
        ("one_hot(y)", "with no size"),
        ("split(id, folds => 5, valid => 5)", "from 0 to 4"),
        ("split(city, stratify => y)", "one key has both"),
        ("split(id, stratify => skewed)", "limit of 10000"),
    ],
)
def test_a_bad_call_names_its_cause(table, expression, cause):
    with pytest.raises(colfeed.Error, match=cause):
        table_of(f"SELECT {expression} AS v FROM 't'")


def test_the_place_for_unseen_text_is_not_named_like_a_category():
    write("t.csv", "floor,city\n1,Oslo\n2,Lima\n3,Oslo\n")
    loader = colfeed.Loader("SELECT one_hot(vocab(floor, city)) AS x FROM 't.csv'")
    floors = ["floor=1", "floor=2", "floor=3", "floor=<id 3>"]
    assert loader.schema["x"].sources == [*floors, "city=Lima", "city=Oslo", "city=2"]
