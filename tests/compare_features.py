"""Checks the feature functions and the ready queries against scikit-learn, numpy and plain Python.

compare_features.py COLFEED FOLDER
"""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MinMaxScaler, OrdinalEncoder, StandardScaler
from through_colfeed import FOLDER, result

SQL = Path(__file__).resolve().parents[1] / "sql"


def matrix(table, name):
    return np.array(table[name].to_pylist())


def is_train(table):
    return np.array([split == "train" for split in table["split"].to_pylist()])


def check_scalers():
    columns = "tensor(bill_length_mm .. body_mass_g, year, dtype => 'float64')"
    found = result(
        f"SELECT standardize({columns}) AS s, minmax({columns}) AS m, impute({columns}) AS i, "
        "split(_line) AS split FROM 'penguins.csv'"
    )
    raw = pd.read_csv(FOLDER / "penguins.csv").select_dtypes("number").to_numpy()
    assert np.isnan(raw).any()
    for name, scaler in [("s", StandardScaler()), ("m", MinMaxScaler()), ("i", SimpleImputer())]:
        np.testing.assert_allclose(
            matrix(found, name), scaler.fit(raw[is_train(found)]).transform(raw), atol=1e-10
        )


def check_housing():
    raw = np.loadtxt(FOLDER / "housing.data")[:, :13]
    expected = (raw - raw[:404].mean(axis=0)) / np.ptp(raw[:404], axis=0)
    np.testing.assert_allclose(
        matrix(result(SQL / "housing.sql", data="housing.data"), "features"), expected, atol=1e-6
    )


def check_adult():
    found = result(SQL / "adult.sql", data="adult-test.csv")
    raw, train = pd.read_csv(FOLDER / "adult-test.csv", header=None, skipinitialspace=True), is_train(found)
    numbers, texts = raw[[0, 2, 4, 10, 11, 12]], raw[[1, 3, 5, 6, 7, 8, 9, 13]]
    np.testing.assert_allclose(
        matrix(found, "features"), StandardScaler().fit(numbers[train]).transform(numbers), atol=1e-5
    )
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(texts[train])
    ids = encoder.transform(texts)
    assert (
        matrix(found, "categories") == np.where(ids < 0, [len(known) for known in encoder.categories_], ids)
    ).all()
    assert (matrix(found, "label") == raw[14].str.startswith(">")).all()


def check_windows():
    found = result(SQL / "daily_prices.sql", data="vix-daily.csv")
    raw = pd.read_csv(FOLDER / "vix-daily.csv")
    prices = raw.iloc[:, 1:].to_numpy()
    scaled = StandardScaler().fit(prices[raw["DATE"].shift(-1) < "2020-01-01"]).transform(prices)
    windows = np.lib.stride_tricks.sliding_window_view(scaled[:-1], 30, axis=0).transpose(0, 2, 1)
    np.testing.assert_allclose(matrix(found, "features").reshape(-1, 30, 4), windows, atol=1e-5)
    np.testing.assert_allclose(matrix(found, "label"), prices[30:, 3])


def check_words():
    train, valid = (
        [line.split() for line in (FOLDER / name).read_text().splitlines()]
        for name in ("ptb.valid.txt", "ptb.test.txt")
    )
    counts = Counter(word for line in train for word in line)
    ids = {word: at for at, word in enumerate(sorted(counts))}
    expected = [
        [ids.get(word, len(ids)) for word in line[at : at + 5]]
        for line in train + valid
        for at in range(len(line) - 4)
    ]
    found = result(SQL / "word_ngrams.sql", train="ptb.valid.txt", valid="ptb.test.txt")
    assert np.column_stack([matrix(found, "features"), matrix(found, "label")]).tolist() == expected

    words = "unnest(vocab(string_to_array(trim(line), ' '), min_count => 5))"
    ids = f"SELECT {words} AS id FROM read_text('ptb.valid.txt')"
    found = result(f"SELECT id, count(*) AS n FROM ({ids}) GROUP BY id ORDER BY id")
    common = [count for _, count in sorted(counts.items()) if count >= 5]
    assert found["n"].to_pylist() == [*common, counts.total() - sum(common)]


for check in (check_scalers, check_housing, check_adult, check_windows, check_words):
    check()
