"""The examples for recommenders and forecasts on public data: their features and their results."""

import os
import re
from pathlib import Path

import colfeed
import numpy as np
import pandas as pd
import pytest
from support import ROOT, python, table_of

DATA = Path(os.environ.get("COLFEED_TEST_DATA", ROOT / "no-data"))
RATINGS, ENGINES = DATA / "ml-100k" / "u.data", DATA / "train_FD001.txt"

pytestmark = pytest.mark.skipif(
    not (RATINGS.exists() and ENGINES.exists()), reason="it needs the public data"
)


def query(name):
    sql = (ROOT / "sql" / name).read_text()
    assert len(sql.splitlines()) <= 12
    return sql


def whole(loader, name):
    return np.concatenate([batch[name] for batch in loader])


@pytest.mark.parametrize("split", ["train", "valid"])
def test_next_item_features_equal_pandas(split):
    table = pd.read_csv(RATINGS, sep="\t", names=["user", "film", "rating", "ts"]).sort_values(
        ["user", "ts"], kind="stable"
    )
    is_train = pd.to_datetime(table.ts, unit="s") < "1998-03-01"
    films = sorted(set(table.film[is_train].astype(str)))
    table["id"] = (
        table.film.astype(str).map({film: at + 1 for at, film in enumerate(films)}).fillna(len(films) + 1)
    )
    history = np.column_stack(
        [table.groupby("user").id.shift(back, fill_value=0) for back in range(20, 0, -1)]
    )
    loader = colfeed.Loader(
        query("next_item.sql"), {"data": RATINGS}, split=split, batch_size=1000, cache="disk"
    )
    rows = (is_train == (split == "train")).to_numpy()
    np.testing.assert_array_equal(whole(loader, "features"), history[rows])
    np.testing.assert_array_equal(whole(loader, "label"), table.id[rows])


def test_forecast_features_equal_pandas():
    table = pd.read_csv(ENGINES, sep=r"\s+", header=None)
    splits = table_of("SELECT split(Col1, train => 0.8, valid => 0.2) AS split FROM data", {"data": ENGINES})
    is_train = splits["split"].to_pandas() == "train"
    sensors = table.loc[:, 5:].loc[:, lambda own: own.nunique() > 2].astype(np.float32).astype(np.float64)
    scaled = (sensors - sensors[is_train].mean()) / sensors[is_train].std(ddof=0)
    windows = np.stack([scaled.groupby(table[0]).shift(-offset) for offset in range(-29, 6)], axis=1)
    windows = windows[~np.isnan(windows).any(axis=(1, 2)) & ~is_train]
    loader = colfeed.Loader(query("engine_forecast.sql"), {"data": ENGINES}, split="valid", cache="disk")
    np.testing.assert_allclose(whole(loader, "features"), windows[:, :30], atol=1e-5)
    np.testing.assert_allclose(whole(loader, "label"), windows[:, 30:], atol=1e-5)


def scores(example, data):
    return [float(score) for score in re.findall(r"\d\.\d+", python(ROOT / "examples" / example, data))]


def test_the_next_item_model_beats_the_most_popular_films():
    model, most_popular = scores("next_item.py", RATINGS)
    assert model > most_popular


def test_the_forecast_beats_the_last_value():
    model, last_value = scores("forecast.py", ENGINES)
    assert model < last_value
