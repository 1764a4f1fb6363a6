"""`history` and `future` against pandas, on every way from a file to a batch."""

import json
from pathlib import Path

import colfeed
import numpy as np
import pandas as pd
import pytest
from support import ROOT, table_of, write

OVER = "OVER (PARTITION BY series ORDER BY t)"


@pytest.fixture(params=[7, 1 << 30], ids=["small-batches", "whole"])
def log(request, monkeypatch):
    """Series of very different lengths, in a shuffled order over three files. `x` is a row's id."""
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", request.param)
    lengths = {"a": 1, "b": 3, "c": 150, "d": 5, "e": 61, "f": 2}
    table = pd.DataFrame(
        [(name, t - 20) for name, n in lengths.items() for t in range(n)], columns=["series", "t"]
    )
    table = table.sample(frac=1, random_state=0).reset_index(drop=True)
    table["x"], table["y"] = table.index + 1, -0.5 * table.index
    for at, rows in enumerate(np.array_split(table.index, 3)):
        write(f"log/{at}.csv", table.loc[rows].to_csv(index=False))
    return table.sort_values(["series", "t"]).reset_index(drop=True)


def stacked(log, columns, offsets, pad=np.nan):
    """For each row, the columns at each offset within its series."""
    groups = log.groupby("series")[columns]
    return np.stack([groups.shift(-offset).fillna(pad).to_numpy() for offset in offsets], axis=1)


def by_id(loader):
    """The columns of one epoch, in the order of `x`."""
    batches = list(loader)
    whole = {name: np.concatenate([np.asarray(batch[name]) for batch in batches]) for name in batches[0]}
    order = np.argsort(whole["x"], kind="stable")
    return {name: column[order] for name, column in whole.items()}


SETTINGS = {
    "streamed": {},
    "one-thread": {"threads": 1},
    "window": {"shuffle_window": 50},
    "disk": {"shuffle": True, "cache": "disk"},
    "memory": {"shuffle": True, "cache": "memory"},
    "resident": {"shuffle": True, "transfer": "resident"},
    "limit": {"memory_limit": 4 << 20},
    "limit-disk": {"memory_limit": 4 << 20, "shuffle": True, "cache": "disk"},
    "limit-memory": {"memory_limit": 4 << 20, "shuffle": True, "cache": "memory"},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_padded_windows_equal_pandas(log, settings):
    sql = f"""SELECT x, history(tensor(x, y), 20, pad => -1) {OVER} AS past,
        history(x, 4, pad => 0, lag => 2) {OVER} AS lagged,
        history(1, 20, pad => 0) {OVER} AS mask, future(tensor(x, y), 9, pad => 7) {OVER} AS ahead,
        history(tensor(x, y), 3, pad => 0) {OVER} - tensor(x, y) AS relative, lag(x, 10, -5) {OVER} AS before,
        lead(x, 30, 0) {OVER} AS after, row_number() {OVER} AS number, sum(x) {OVER} AS total FROM 'log'"""
    groups = log.groupby("series").x
    expected = {
        "past": stacked(log, ["x", "y"], range(-19, 1), -1),
        "lagged": stacked(log, "x", range(-5, -1), 0),
        "mask": stacked(log, "x", range(-19, 1), 0) > 0,
        "ahead": stacked(log, ["x", "y"], range(1, 10), 7),
        "relative": stacked(log, ["x", "y"], range(-2, 1), 0) - log[["x", "y"]].to_numpy()[:, None],
        "before": groups.shift(10).fillna(-5).to_numpy(),
        "after": groups.shift(-30).fillna(0).to_numpy(),
        "number": groups.cumcount().to_numpy() + 1,
        "total": groups.cumsum().to_numpy(),
    }
    # The second loader opens the first one's cache.
    for _ in range(2):
        got = by_id(colfeed.Loader(sql, batch_size=16, **settings))
        for name, values in expected.items():
            np.testing.assert_array_equal(got[name], values[np.argsort(log.x)], err_msg=name)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("split", ["train", "valid"])
def test_whole_windows_pass_qualify_ctes_and_a_split(log, settings, split):
    sql = f"""WITH cut AS (SELECT x, series, t, history(tensor(x, y), 4) {OVER} AS features,
        future(x, 2) {OVER} AS label
        FROM 'log' QUALIFY features IS NOT NULL), whole AS (SELECT * FROM cut WHERE label IS NOT NULL)
        SELECT x, features, label, CASE WHEN row_number()
        OVER (PARTITION BY series ORDER BY t DESC) > 10 THEN 'train'
        ELSE 'valid' END AS split FROM whole"""
    features, label = stacked(log, ["x", "y"], range(-3, 1)), stacked(log, "x", [1, 2])
    kept = log[~np.isnan(features).any(axis=(1, 2)) & ~np.isnan(label).any(axis=1)]
    is_train = kept.groupby("series").cumcount(ascending=False) >= 10
    rows = kept[is_train == (split == "train")].sort_values("x").index
    got = by_id(colfeed.Loader(sql, batch_size=16, split=split, **settings))
    np.testing.assert_array_equal(got["features"], features[rows])
    np.testing.assert_array_equal(got["label"], label[rows])


@pytest.mark.parametrize("memory_limit", [None, 4 << 20])
@pytest.mark.parametrize(
    "above",
    [
        "SELECT x, w FROM cut ORDER BY x",
        "SELECT x, w FROM cut JOIN (SELECT x FROM 'log') USING (x)",
        "SELECT x, w FROM cut WHERE w[1] >= 0",
        "SELECT x, first_value(w) AS w FROM cut GROUP BY x",
        "SELECT x, w FROM cut WHERE x < 50 UNION ALL SELECT x, w FROM cut WHERE x >= 50",
        "SELECT x, w FROM cut WHERE x >= (SELECT min(x) FROM cut) LIMIT 1000",
    ],
)
def test_operators_above_a_window_get_its_values(log, above, memory_limit):
    sql = f"WITH cut AS (SELECT x, history(x, 5, pad => 0) {OVER} AS w FROM 'log') {above}"
    expected = stacked(log, "x", range(-4, 1), 0)[np.argsort(log.x)]
    assert table_of(sql, memory_limit=memory_limit).sort_by("x")["w"].to_pylist() == expected.tolist()
    np.testing.assert_array_equal(
        by_id(colfeed.Loader(sql, shuffle=True, memory_limit=memory_limit))["w"], expected
    )


def test_a_window_of_windows_and_one_in_file_order(log):
    sql = f"""SELECT x, history(w, 2, pad => 0) {OVER} AS nested, next FROM
        (SELECT x, series, t, next, future(x, 3, pad => 0) {OVER} AS w
        FROM (SELECT *, future(x, 2, pad => 0) OVER () AS next FROM 'log'))"""
    inner = pd.DataFrame(stacked(log, "x", [1, 2, 3], 0)).assign(series=log.series)
    got = by_id(colfeed.Loader(sql, shuffle=True))
    np.testing.assert_array_equal(got["nested"], stacked(inner, [0, 1, 2], [-1, 0], 0)[np.argsort(log.x)])
    assert got["next"].tolist() == [[n if n <= len(log) else 0 for n in (x + 1, x + 2)] for x in got["x"]]


@pytest.mark.parametrize("memory_limit", [None, 4 << 20])
@pytest.mark.parametrize(
    ("keys", "ascending"),
    [
        ("k", [True]),
        ("f DESC, k", [False, True]),
        ("s, wide DESC", [True, False]),
        ("wide, f, k", [True] * 3),
        ("d, k DESC", [True, False]),
    ],
)
def test_any_keys_sort_as_pandas_does_with_ties_in_file_order(keys, ascending, memory_limit, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 300)
    rng, rows = np.random.default_rng(0), 5000
    table = pd.DataFrame(
        {
            "x": range(rows),
            "k": pd.array(rng.integers(-20, 20, rows), "Int16"),
            "f": rng.choice([-1e300, -2.5, 1e-9, 3.0, np.inf], rows),
            "s": rng.choice(["", "a", "ab", "é", "B"], rows),
            "wide": rng.choice([-(2**63), 2**63 - 1, 0, 5], rows),
        }
    )
    table.loc[::11, ["k", "s"]] = None
    table["d"] = table.x % 13
    nulls_last = ", ".join(f"{key} NULLS LAST" for key in keys.split(", "))
    sql = (
        f"SELECT x, history(x, 1, lag => 1, pad => -1) OVER (ORDER BY {nulls_last}) AS w "
        "FROM (SELECT * REPLACE (d::DECIMAL(20, 2) AS d) FROM t)"
    )
    order = table.sort_values(
        [key.split()[0] for key in keys.split(", ")], ascending=ascending, kind="stable"
    ).x.tolist()
    got = table_of(sql, {"t": table}, memory_limit=memory_limit)
    assert got["x"].to_pylist() == order
    assert got["w"].to_pylist() == [[x] for x in [-1, *order[:-1]]]


def test_a_plain_history_keeps_datafusions_order_of_ties():
    write("t.csv", "x,k\n" + "".join(f"{n},{n * 7919 % 13}\n" for n in range(3000)))
    order = table_of("SELECT x, lag(x) OVER (ORDER BY k) FROM 't.csv'")["x"].to_pylist()
    assert order != sorted(order, key=lambda x: (x * 7919 % 13, x))
    loader = colfeed.Loader(
        "SELECT history(x, 2) OVER (ORDER BY k) AS w FROM 't.csv' QUALIFY w IS NOT NULL", batch_size=3000
    )
    assert next(iter(loader))["w"].tolist() == [order[at : at + 2] for at in range(2999)]


@pytest.mark.parametrize("settings", [{}, {"cache": "disk"}, {"transfer": "resident", "cache": "memory"}])
def test_short_windows_and_null_values_become_nan_with_one_warning(settings):
    write("t.csv", "t,v\n1,1.5\n2,\n3,3.5\n4,4.5\n")
    sql = "SELECT history(v, 2) OVER (ORDER BY t) AS w FROM 't.csv'"
    advice = "4 missing cells became NaN.*QUALIFY.*pad => 0"
    with pytest.warns(colfeed.ColfeedWarning, match=advice) as caught:
        got = np.concatenate([batch["w"] for batch in colfeed.Loader(sql, batch_size=3, **settings)])
    assert len(caught) == 1
    np.testing.assert_array_equal(got, [[np.nan, np.nan], [1.5, np.nan], [np.nan, 3.5], [3.5, 4.5]])
    with pytest.raises(colfeed.DataError, match="missing.*QUALIFY"):
        list(colfeed.Loader("SELECT future(t, 2) OVER (ORDER BY t) AS w FROM 't.csv'", **settings))


def cache_bytes():
    return sum(path.stat().st_size for path in Path(".cache").glob("*.arrows"))


@pytest.mark.parametrize("memory_limit", [None, 16 << 20])
@pytest.mark.parametrize("steps", [64, 512])
@pytest.mark.parametrize("label", ["lead(a) OVER w", "future(tensor(a .. h), 8) OVER w"])
def test_the_cache_holds_the_base_rows_once(steps, label, memory_limit):
    rows = 20_000
    write(
        "t.csv", "k,t,a,b,c,d,e,f,g,h\n" + "".join(f"{n % 4},{n}" + f",{n}" * 8 + "\n" for n in range(rows))
    )
    sql = f"""WITH cut AS (SELECT standardize(history(tensor(a .. h), {steps}) OVER w) AS features,
        {label} AS label, t FROM 't.csv'
        WINDOW w AS (PARTITION BY k ORDER BY t) QUALIFY features IS NOT NULL AND label IS NOT NULL)
        SELECT features, label FROM cut"""
    next(iter(colfeed.Loader(sql, shuffle=True, memory_limit=memory_limit)))
    assert rows * 8 * 4 < cache_bytes() < 1.5 * rows * 8 * 4


@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle": True},
        {"shuffle_window": 99},
        {"shuffle_blocks": 500},
        {"shuffle": True, "transfer": "resident"},
    ],
)
def test_one_hot_is_stored_as_ids(settings):
    write("t.csv", "x,v\n" + "".join(f"{n},{n if n != 5 else ''}\n" for n in range(3000)))
    sql = (
        "SELECT x, one_hot(x % 500, 500) AS alone, tensor(v, one_hot(x % 300, 300), x) AS joined FROM 't.csv'"
    )
    with pytest.warns(colfeed.ColfeedWarning, match="1 missing cell became NaN, the first at t.csv, line 7"):
        got = by_id(colfeed.Loader(sql, **settings))
    x = np.arange(3000)
    np.testing.assert_array_equal(got["alone"], np.eye(500)[x % 500])
    np.testing.assert_array_equal(
        got["joined"], np.column_stack([np.where(x == 5, np.nan, x), np.eye(300)[x % 300], x])
    )
    assert cache_bytes() < 3000 * 50


def test_balanced_sampling_sees_a_one_hot_label():
    write("t.csv", "y\n" + "0\n" * 990 + "9\n" * 10)
    loader = colfeed.Loader("SELECT one_hot(y, 10) AS label FROM 't.csv'", sample="balanced", batch_size=1000)
    assert 400 < next(iter(loader))["label"][:, 9].sum() < 600


def test_another_loader_opens_a_cache_whose_run_widened_a_type():
    write("t.csv", "x,v\n" + "".join(f"{n},{n}\n" for n in range(200_000)) + "200000,0.5\n")
    sql = "SELECT x, history(v + 0, 2, pad => 0) OVER () AS w FROM 't.csv'"
    for _ in range(2):
        got = by_id(colfeed.Loader(sql, shuffle=True, batch_size=50_000))
        assert got["w"][-2:].tolist() == [[199_998, 199_999], [199_999, 0.5]]


def test_ranks_and_a_resumed_loader_get_the_same_windows(log):
    sql = f"SELECT x, history(x, 6, pad => 0) {OVER} AS w FROM 'log'"
    whole = [batch["w"].tolist() for batch in colfeed.Loader(sql, shuffle=True, batch_size=20)]
    ranks = [colfeed.Loader(sql, shuffle=True, batch_size=10, rank=rank, world_size=2) for rank in range(2)]
    assert [one["w"].tolist() + other["w"].tolist() for one, other in zip(*ranks, strict=True)] == whole
    stopped = colfeed.Loader(sql, shuffle=True, batch_size=20)
    next(iter(stopped))
    resumed = colfeed.Loader(sql, shuffle=True, batch_size=20, cache="memory")
    resumed.load_state_dict(stopped.state_dict())
    assert [batch["w"].tolist() for batch in resumed] == whole[1:]


def test_a_state_from_before_late_columns_keeps_its_place_among_tied_rows():
    saved = json.loads((ROOT / "tests/formats/state-v3-history.json").read_text())
    write("t.csv", "x,k,t\n" + "".join(f"{n},{n % 3},{n * 7919 % 1009}\n" for n in range(100_000)))
    loader = colfeed.Loader(saved["sql"], shuffle=True, batch_size=5)
    loader.load_state_dict(saved["state"])
    assert next(iter(loader))["w"].tolist() == saved["next_batch"]


def test_a_plain_history_computes_few_rows_past_its_limit():
    write("t.csv", "x\n" + "".join(f"{n}\n" for n in range(30_000)))
    cut = "SELECT x, history(x, 2) OVER (ORDER BY x) AS w FROM 't.csv'"
    sql = f"SELECT w FROM ({cut}) WHERE w IS NOT NULL AND 10 / (x - 20000) < 5 LIMIT 2"
    assert table_of(sql)["w"].to_pylist() == [[0, 1], [1, 2]]
