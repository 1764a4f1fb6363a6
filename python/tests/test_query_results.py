"""What a notebook does with a query: looks at it, and hands it to pandas, Polars and scikit-learn."""

import colfeed
import numpy as np
import pandas as pd
import pytest
from support import counting, write

ROWS = 40_000


@pytest.fixture(autouse=True)
def table(own_folder, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 997)
    for at in range(2):
        counting(ROWS // 2, f"t/{at}.csv", at * ROWS // 2)
    return pd.concat([pd.read_csv(f"t/{at}.csv") for at in range(2)], ignore_index=True)


def test_frames_and_the_head_have_the_rows_in_order(table):
    query = colfeed.query("SELECT * FROM 't'")
    assert query.to_pandas().equals(table)
    assert query.to_polars().to_dict(as_series=False) == table.to_dict("list")
    for rows in (0, 5, 25_000, ROWS + 1):
        assert query.head(rows).to_pandas().to_dict("list") == table.head(rows).to_dict("list")
    with pytest.raises(colfeed.SettingError, match="0 or more"):
        query.head(-1)


def test_pandas_gets_large_integers_exactly_beside_a_null():
    write("ids.csv", f"id,x\n{2**60 + 1},1\n,2\n")
    assert colfeed.query("FROM 'ids.csv'").to_pandas()["id"].tolist() == [2**60 + 1, pd.NA]


@pytest.mark.parametrize("in_memory", [False, True])
def test_arrays_have_one_split_with_the_querys_fit(table, in_memory):
    sql = """SELECT standardize(tensor(id, a, shape => [2, 1])) AS features, 'n' || id AS name,
        ragged(range(b)) AS items,
        target_encode(b, a) AS mean_a, CASE WHEN id % $n = 0 THEN 'valid' ELSE 'train' END AS split FROM t"""
    query = colfeed.query(sql, {"t": table if in_memory else "t"}, params={"n": 9})
    arrays, rows = query.to_numpy(split="train"), table[table.id % 9 > 0]
    numbers = rows[["id", "a"]].to_numpy()
    assert (arrays["features"].dtype, arrays["features"].shape) == (np.float32, (len(rows), 2, 1))
    np.testing.assert_allclose(
        arrays["features"][..., 0], (numbers - numbers.mean(0)) / numbers.std(0), atol=1e-5
    )
    assert arrays["name"].tolist() == [f"n{id}" for id in rows.id]
    assert arrays["items"].offsets.tolist() == [0, *rows.b.cumsum()]
    assert arrays["items"].values.tolist() == [item for length in rows.b for item in range(length)]
    assert arrays["mean_a"].tolist() == query.to_pandas().mean_a[rows.index].astype("float32").tolist()


def test_arrays_survive_a_late_fraction():
    write("late.csv", "x\n" + "1\n" * 600_000 + "1.5\n")
    assert colfeed.query("FROM 'late.csv'").to_numpy()["x"][-2:].tolist() == [1, 1.5]


def test_arrays_of_no_rows_keep_their_shape():
    assert colfeed.query("SELECT tensor(a, b) AS x FROM 't' WHERE id < 0").to_numpy()["x"].shape == (0, 2)


def test_a_query_shows_its_types_and_first_rows():
    query = colfeed.query("SELECT id, tensor(a, b, 1, 2, 3, shape => [5, 1]) / 3 AS x, '<b>' AS tag FROM 't'")
    assert repr(query.head(2)).splitlines() == [
        "id     x                                            tag",
        "int64  float32[5, 1]                                string",
        "0      [0, 0, 0.333333, 0.666667, …]                <b>",
        "1      [0.666667, 0.333333, 0.333333, 0.666667, …]  <b>",
        "2 rows, 3 columns",
    ]
    page = query._repr_html_()
    assert page.count("<tr>") == 12 and "&lt;b&gt;" in page and "the first 10 rows" in page


def test_a_loader_shows_its_columns_and_settings():
    loader = colfeed.Loader("SELECT tensor(a, b) AS x, id, 'a' AS tag FROM 't'", batch_size=8, shuffle=True)
    assert repr(loader) == "Loader(x: float32[8, 2], id: int64[8], tag: list; batch_size=8, shuffle=True)"
