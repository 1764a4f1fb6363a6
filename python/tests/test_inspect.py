"""The query that `inspect` suggests has the usual label, and trains as it stands."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from support import ROOT, command, table_of

DATA = ROOT.parent / "shared" / "data"


def iris():
    data = load_iris(as_frame=True)
    data.data.assign(kind=data.target_names[data.target]).to_csv("t.csv", index=False, header=False)
    return "t.csv"


def passengers():
    """Made up, with the columns of Kaggle's Titanic table."""
    random, rows = np.random.default_rng(0), 891
    sex, gaps = random.choice(["male", "female"], rows), random.random(rows)
    columns = {
        "PassengerId": range(1, rows + 1),
        "Survived": ((sex == "female") ^ (random.random(rows) < 0.05)).astype(int),
        "Pclass": random.integers(1, 4, rows),
        "Name": [f"Passenger, number {n}" for n in range(rows)],
        "Sex": sex,
        "Age": np.where(gaps < 0.2, np.nan, random.integers(1, 80, rows)),
        "Ticket": [f"A/{n}" for n in random.integers(0, 2000, rows)],
        "Embarked": np.where(gaps > 0.99, None, random.choice(list("SCQ"), rows)),
    }
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    return "t.csv"


def digits():
    """As MNIST is usually saved: no header, the label first, and a last pixel that is nearly always dark."""
    data = load_digits()
    np.savetxt("t.csv", np.column_stack([data.target, data.data]), "%d", ",")
    return "t.csv"


def digits_as_json():
    data = load_digits()
    pd.DataFrame({"pixels": list(data.data), "digit": data.target}).to_json(
        "t.jsonl", orient="records", lines=True
    )
    return "t.jsonl"


def public(name):
    return lambda: DATA / name if (DATA / name).exists() else pytest.skip("needs the public data")


@pytest.mark.parametrize(
    ("make", "label", "used", "unused", "accuracy"),
    [
        (iris, "Col5", ["Col1 .. Col4"], [], 0.75),
        (
            passengers,
            "Survived",
            ["vocab(Sex)", "vocab(Embarked)", "Age"],
            ["PassengerId", "Name", "Ticket"],
            0.85,
        ),
        (digits, "Col1", ["Col2 .. Col65"], [], 0.9),
        (digits_as_json, "digit", ["pixels"], [], 0.9),
        (public("adult-test.csv"), "Col15", ["vocab(Col2)", "vocab(Col14)", "Col11 .. Col13"], [], 0.83),
        (public("penguins.csv"), "species", ["island", "sex", "bill_length_mm"], [], 0.95),
    ],
)
def test_the_suggested_query_trains(make, label, used, unused, accuracy):
    printed = command("inspect", make()).stdout
    sql = printed.splitlines()[-1]
    assert f"The label is a guess: {label}," in printed
    assert all(part in sql for part in used) and not any(part in sql for part in unused)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(feeds|NaN|vocab)")
        table = table_of(sql)
    assert set(table["split"].to_pylist()) == {"train", "valid"}
    features, labels = np.stack(table["features"].to_numpy()), table["label"].to_numpy()
    is_training = table["split"].to_numpy() == "train"
    model = LogisticRegression(max_iter=1000).fit(features[is_training], labels[is_training])
    assert model.score(features[~is_training], labels[~is_training]) >= accuracy


@pytest.mark.parametrize(("step", "label"), [(500, "CAST(last AS DOUBLE) AS label"), (1, " last AS label")])
def test_whole_amounts_are_not_taken_for_classes(step, label):
    pd.DataFrame({"x": np.arange(400) / 8, "last": np.arange(400) * 7 % 100 * step}).to_csv(
        "t.csv", index=False
    )
    assert label in command("inspect", "t.csv").stdout
