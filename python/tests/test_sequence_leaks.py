"""What `colfeed check` makes of windows, `known`, `negatives` and `ASOF JOIN`."""

import json

import pytest
from support import command, write

FROM = "FROM 's.csv' WINDOW w AS (ORDER BY t)"
PAST, NEXT = "history(v, 4, pad => 0) OVER w AS features", "future(v, 3, pad => 0) OVER w AS label"
JOIN = "FROM 's.csv' a ASOF JOIN 'q.csv' b MATCH_CONDITION"

CASES = {
    f"{PAST}, {NEXT} {FROM}": set(),
    f"history(v, 4, pad => 0, lag => 1) OVER w AS features, v AS label {FROM}": set(),
    f"{PAST}, v AS label {FROM}": {("label_in_features", "v")},
    f"future(dow, 3, pad => 0) OVER w AS features, {NEXT} {FROM}": {("looks_ahead", "dow")},
    "future(dow, 3, pad => 0) OVER () AS features, v AS label FROM 's.csv'": {("looks_ahead", "dow")},
    f"history(dow, 3, pad => 0, lag => 1) OVER (ORDER BY t DESC) AS features, v AS label {FROM}": {
        ("looks_ahead", "dow")
    },
    f"known(future(dow, 3, pad => 0) OVER w) AS features, {NEXT} {FROM}": set(),
    f"future(known(dow), 3, pad => 0) OVER w AS features, {NEXT} {FROM}": set(),
    f"future(tensor(known(dow), v), 3, pad => 0) OVER w AS features, {NEXT} {FROM}": {
        ("label_in_features", "v")
    },
    "tensor(dow) AS features, negatives(id, 5) AS others, id AS label "
    "FROM (SELECT dow, vocab(v) AS id FROM 's.csv')": set(),
    f"tensor(price) AS features, v AS label {JOIN} (a.t >= b.t)": set(),
    f"tensor(price) AS features, v AS label {JOIN} (a.t <= b.t)": {("looks_ahead", "price")},
    f"tensor(price) AS features, v AS label {JOIN} (b.t > a.t)": {("looks_ahead", "price")},
    f"tensor(price) AS features, v AS label {JOIN} (a.t + 7 > b.t)": {("looks_ahead", "price")},
    f"tensor(price) AS features, v AS label {JOIN} (a.t - 7 >= b.t)": set(),
    f"tensor(known(price)) AS features, v AS label {JOIN} (a.t < b.t)": set(),
    f"tensor(v) AS features, price AS label {JOIN} (a.t < b.t)": set(),
    "tensor(b.v) AS features, a.v AS label FROM 's.csv' a "
    "ASOF JOIN 's.csv' b MATCH_CONDITION (a.t > b.t)": set(),
    "tensor(b.v) AS features, a.v AS label FROM 's.csv' a ASOF JOIN 's.csv' b MATCH_CONDITION (a.t >= b.t)": {
        ("label_in_features", "v")
    },
}


@pytest.fixture(autouse=True)
def tables(own_folder):
    write("s.csv", "t,v,dow\n" + "".join(f"{n},{n * n * 7919 % 1009},{n * n % 7}\n" for n in range(200)))
    write("q.csv", "t,price\n" + "".join(f"{n},{n * n * 31 % 97}\n" for n in range(0, 210, 3)))


def findings(select, status):
    return list(
        map(json.loads, command("check", f"SELECT {select}", "--json", status=status).stdout.splitlines())
    )


@pytest.mark.parametrize("select", CASES)
def test_leaks(select):
    found = findings(select, status=int(bool(CASES[select])))
    assert {(own["kind"], *own["columns"]) for own in found if own["severity"] == "leak"} == CASES[select]


@pytest.mark.parametrize(("train_ends", "rows"), [(150, 3), (149, 2), (147, 0)])
def test_a_label_window_that_reaches_into_another_split(train_ends, rows):
    split = f"CASE WHEN t < {train_ends} THEN 'train' WHEN t >= 150 THEN 'valid' END AS split"
    problems = [
        own["problem"]
        for own in findings(f"{PAST}, {NEXT}, {split} {FROM}", 0)
        if own["kind"] == "label_from_another_split"
    ]
    assert problems == [f"in {rows} training rows, the label takes v from a validation or test row"] * bool(
        rows
    )
