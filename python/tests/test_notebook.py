"""`summarize`, `check`, and what a notebook shows."""

import json
import os
import pty
import subprocess
import warnings

import colfeed
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from support import COLFEED, ROOT, command, counting, write

ROWS = 5000
SQL = "SELECT id, tensor(a, b, dtype => 'float64') AS x, city, a > 0 AS flag FROM t"

pytestmark = pytest.mark.filterwarnings("ignore:.*missing:colfeed.ColfeedWarning")


@pytest.fixture
def table(own_folder, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 333)
    random, ids = np.random.default_rng(0), np.arange(ROWS)
    # `b` grows, so its histogram has to widen its bins many times.
    table = pd.DataFrame({"id": ids + 2**60, "a": random.normal(size=ROWS).round(2), "b": ids**2 / 8})
    table.loc[ids % 5 == 0, "b"] = np.nan
    table["city"] = [None if id % 4 == 0 else f"<b>{id % 7}" for id in ids]
    write("t.csv", table.to_csv(index=False))
    return table.assign(flag=table.a > 0)


def test_a_summary_equals_pandas(table):
    summary = colfeed.query(SQL, {"t": "t.csv"}).summarize()
    assert [(own.column, own.element) for own in summary][:3] == [("id", None), ("x", 0), ("x", 1)]
    for own, (name, column) in zip(summary, table.items(), strict=True):
        present = column.dropna()
        assert (own.source, own.count, own.distinct) == (name, len(present), present.nunique())
        assert (own.missing, own.min, own.max) == (column.isna().mean(), present.min(), present.max())
        assert own.mean == (None if name == "city" else pytest.approx(present.astype(float).mean()))
        if name in "ab":
            start, width, counts = own.histogram
            assert counts == list(np.histogram(present, start + width * np.arange(len(counts) + 1))[0])
    assert summary.to_pandas()["max"][0] == 2**60 + ROWS - 1
    assert "x[1] b" in repr(summary)
    assert "<b>" not in summary._repr_html_()
    printed = command("summarize", SQL, "--table", "t=t.csv", "--json").stdout.splitlines()
    assert [json.loads(line)["distinct"] for line in printed] == [own.distinct for own in summary]


def test_very_many_values_are_estimated():
    columns = ", ".join(f"value + {at}" for at in range(2))
    sql = f"SELECT tensor({columns}, dtype => 'int64') AS x FROM range(3000000)"
    for own in colfeed.query(sql).summarize():
        assert not own.distinct_is_exact
        assert own.distinct == pytest.approx(3_000_000, rel=0.02)


def test_check_gives_the_findings_of_the_command():
    sql, path = "SELECT tensor(a, b) AS features, b AS label FROM t", counting(500)
    with warnings.catch_warnings(action="error"):
        findings = colfeed.check(sql, {"t": path})
    printed = command("check", sql, "--table", f"t={path}", "--json", status=1).stdout.splitlines()
    assert [vars(finding) for finding in findings] == [json.loads(line) for line in printed]
    assert (findings[0].severity, findings[0].kind, findings[0].columns) == (
        "leak",
        "label_in_features",
        ["b"],
    )


def test_every_public_class_has_its_own_repr():
    classes = [own for name in colfeed.__all__ if isinstance(own := getattr(colfeed, name), type)]
    assert [own for own in classes if own.__repr__ is object.__repr__] == []
    assert "12000-01-01" in repr(colfeed.query("SELECT CAST('+12000-01-01' AS DATE) AS day"))


def run(notebook):
    """Returns every message that shows something, since the notebook keeps only a bar's last state."""
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *others):
            shown.append(message["content"].get("data", {}).get("text/html"))
            return super().process_message(message, *others)

    Client(notebook, kernel_name="python3").execute()
    return [own for own in shown if own is not None]


def test_the_example_notebook_runs_and_shows_tables():
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    tables = [own for own in run(notebook) if own.startswith("<table>")]
    assert len(tables) == 2
    assert "histogram" in tables[1]
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [own for own in outputs if " at 0x" in str(own) or own.get("name") == "stderr"] == []


@pytest.mark.parametrize(
    ("activity", "call"),
    [
        ("fitting", "colfeed.query('SELECT standardize(value) FROM range(9000000)');"),
        ("exporting", "colfeed.export('SELECT * FROM range(9000000)', 'out.parquet')"),
        (
            "caching",
            "next(iter(colfeed.Loader('SELECT * FROM range(9000000)', shuffle=True, format='numpy')))",
        ),
    ],
)
def test_a_notebook_shows_a_bar_and_takes_it_away(activity, call):
    source = f"import colfeed\ncolfeed._progress.SECONDS_BEFORE_FIRST = 0\n{call}"
    bars = run(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]))
    assert any(own.startswith("<progress") and activity in own for own in bars)
    assert bars[-1] == ""


def test_a_terminal_shows_a_bar():
    screen, terminal = pty.openpty()
    arguments = [
        COLFEED,
        "export",
        "SELECT standardize(a) FROM t",
        "--table",
        f"t={counting(50_000)}",
        "-o",
        "o.csv",
    ]
    subprocess.run(arguments, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert "fitting" in shown
    assert "exporting" in shown


def test_the_place_for_unseen_text_is_no_constant_feature():
    path = write("t.csv", "g,y\n" + "".join(f"k{n % 3},{n % 2}\n" for n in range(100)))
    findings = colfeed.check("SELECT one_hot(vocab(g)) AS features, y AS label FROM t", {"t": path})
    assert "constant" not in [finding.kind for finding in findings]
