"""Checks that colfeed, with no options, reads public files as pandas and pyarrow do.

compare_real_files.py COLFEED FOLDER
"""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from through_colfeed import FOLDER, result

DIALECTS = {
    "housing.data": {"sep": r"\s+", "header": None},
    "arcene_train.data": {"sep": r"\s+", "header": None},
    "adult-test.csv": {"skipinitialspace": True, "header": None},
    "winequality-red.csv": {"sep": ";"},
    "penguins.csv": {},
    "penguins_raw.csv": {},
    "vix-daily.csv": {},
}


def read(source):
    return result(f"SELECT * FROM {source}")


def plain(values):
    return [None if value != value else value for value in values]


def check_csv(name, dialect):
    found = read(f"'{name}'")
    expected = pd.read_csv(FOLDER / name, float_precision="round_trip", **dialect)
    if "header" not in dialect:
        assert found.column_names == list(expected.columns), name
    for column, (title, series) in zip(found.columns, expected.items(), strict=True):
        if pa.types.is_string(column.type):
            # In text, pandas takes NA for missing, and colfeed keeps it.
            values = [None if value == "NA" else value for value in column.to_pylist()]
        else:
            values = (column.cast(pa.string()) if pa.types.is_date(column.type) else column).to_pylist()
        assert values == plain(series.tolist()), (name, title)


def check_parquet(path):
    found, expected = read(f"'{path.relative_to(FOLDER)}'"), pq.read_table(path)
    assert found.column_names == expected.column_names, path
    for ours, theirs in zip(found.columns, expected.columns, strict=True):
        assert plain(ours.to_pylist()) == plain(theirs.to_pylist()), path


def check_spectrum(path):
    expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_text())
    assert read(f"read_csv('{path.relative_to(FOLDER)}', all_text => true)").to_pylist() == expected, path


def check_text(path):
    assert read(f"read_text('{path.name}')")["line"].to_pylist() == path.read_text().splitlines(), path


for name, dialect in DIALECTS.items():
    check_csv(name, dialect)
for check, pattern in [
    (check_parquet, "parquet-testing/*.parquet"),
    (check_spectrum, "csv-spectrum/csvs/*.csv"),
    (check_text, "ptb.*.txt"),
]:
    paths = sorted(FOLDER.glob(pattern))
    assert paths, pattern
    for path in paths:
        check(path)
