"""The benchmark's section on one row through a `Transform`, beside scikit-learn's `ColumnTransformer`."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from measure import ROUNDS, Bench, output_of, table

# The number of columns, and the number of different texts in the first categorical one.
CASES = [(10, 20), (100, 20), (10, 500_000)]
SECONDS_A_TURN = 0.3


def serving(_: Bench) -> None:
    results = json.loads(output_of([sys.executable, __file__]))
    rows = (
        [columns, f"{texts:,}", f"{ours * 1e6:.0f}", f"{theirs * 1e6:,.0f}", f"**{theirs / ours:.0f}x**"]
        for (columns, texts), (ours, theirs) in zip(CASES, results, strict=True)
    )
    table("One row", ["Columns", "Largest vocabulary", "colfeed, µs", "scikit-learn, µs", "Ratio"], rows)


def seconds_a_call(function: Callable[[Any], object], rows: list[Any]) -> float:
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS_A_TURN:
        function(rows[calls % len(rows)])
        calls += 1
    return (time.perf_counter() - start) / calls


def both_sides(columns: int, texts: int) -> list[tuple[Callable[[Any], object], list[Any]]]:
    """For each side, a fitted function and rows for it. A fifth of the columns are text."""
    import colfeed
    import numpy as np
    import pandas as pd
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OrdinalEncoder, StandardScaler

    random, count = np.random.default_rng(0), max(texts, 10_000)
    numbers, kinds = [f"n{at}" for at in range(columns * 4 // 5)], [f"k{at}" for at in range(columns // 5)]
    data = {name: np.where(random.random(count) < 0.1, np.nan, random.normal(size=count)) for name in numbers}
    for name in kinds:
        data[name] = np.char.add(
            "text ", (random.permutation(count) % (texts if name == "k0" else 20)).astype(str)
        )
    frame = pd.DataFrame(data)
    scaled = f"standardize(impute(tensor(n0 .. {numbers[-1]})))"
    sql = f"SELECT {scaled} AS x, vocab(k0 .. {kinds[-1]}) AS ids FROM t"
    ours = colfeed.query(sql, {"t": frame}).transform()
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    scaler = make_pipeline(SimpleImputer(), StandardScaler())
    theirs = ColumnTransformer([("x", scaler, numbers), ("ids", encoder, kinds)]).fit(frame)

    dicts = frame[:1000].to_dict("records")
    got = ours(dicts)
    np.testing.assert_allclose(np.hstack([got["x"], got["ids"]]), theirs.transform(frame[:1000]), atol=1e-5)
    # scikit-learn gets its frames ready made, while colfeed's time includes reading the dict.
    return [(ours, dicts), (theirs.transform, [frame[at : at + 1] for at in range(1000)])]


def main() -> None:
    sides = [both_sides(*case) for case in CASES]
    rounds = [[[seconds_a_call(*side) for side in case] for case in sides] for _ in range(ROUNDS)]
    by_case = zip(*rounds, strict=True)
    print(json.dumps([[statistics.median(side) for side in zip(*case, strict=True)] for case in by_case]))


if __name__ == "__main__":
    main()
