"""Shared and reserved vocabularies, and `negatives`."""

import colfeed
import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare
from support import ROOT, table_of, write

ITEM = "name => 'item', reserved => 2"


@pytest.fixture(autouse=True)
def clicks(own_folder, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 37)
    x = np.arange(600)
    table = pd.DataFrame(
        {"x": x, "seen": [f"i{n}" for n in x * 7 % 20], "bought": [f"i{n}" for n in 10 + x // 30]}
    )
    table["split"] = np.where(x < 450, "train", "valid")
    for at in range(2):
        write(f"clicks/{at}.csv", table[300 * at : 300 * (at + 1)].to_csv(index=False))
    write("catalog.csv", "item,split\ni0,train\nnew,train\nlater,valid\n")
    return table


def column(loader, name):
    """One epoch's values, in the order of `x`."""
    rows = {
        x: value
        for batch in loader
        for x, value in zip(batch["x"].tolist(), batch[name].tolist(), strict=True)
    }
    return [rows[x] for x in sorted(rows)]


def test_calls_with_one_name_share_ids_across_tables_and_a_saved_fit(clicks):
    sql = f"""WITH first AS (SELECT vocab(item, {ITEM}) AS listed FROM 'catalog.csv' LIMIT 1)
        SELECT x, listed, vocab(seen, {ITEM}) AS features, vocab(bought, {ITEM}) AS label, split
        FROM clicks, first"""
    train = clicks[clicks.split == "train"]
    texts = sorted({*train.seen, *train.bought, "i0", "new"})

    def ids_of(values):
        return [2 + (texts.index(text) if text in texts else len(texts)) for text in values]

    loader = colfeed.Loader(sql, {"clicks": "clicks"})
    assert (column(loader, "features"), column(loader, "label")) == (
        ids_of(clicks.seen),
        ids_of(clicks.bought),
    )
    for name in ("listed", "features", "label"):
        assert loader.schema[name].vocabularies == [
            colfeed.Vocabulary(range(1), len(texts) + 3, ["", "", *texts], "item", 2)
        ]
    loader.fit.save("fit.json")
    again = colfeed.Loader(sql, {"clicks": clicks[-50:]}, fit="fit.json")
    assert column(again, "label") == ids_of(clicks.bought[-50:])


def test_the_schema_keeps_a_vocabulary_through_windows_and_lists():
    sql = f"""WITH ids AS (SELECT x, seen, split, vocab(seen, {ITEM}) AS id FROM 'clicks')
        SELECT history(id, 3, pad => 0) OVER w AS past, future(id, 2, pad => 1) OVER w AS label,
        lag(id, 1, 0) OVER w AS before,
        pad(vocab([seen, seen], {ITEM}), 4) AS padded, ragged(array_agg(id) OVER w) AS so_far,
        negatives(id, 5) AS others
        FROM ids WINDOW w AS (ORDER BY x)"""
    schema = colfeed.Loader(sql).schema
    got = {
        name: [(len(own.elements), own.size, own.name) for own in schema[name].vocabularies]
        for name in schema
    }
    widths = {"past": 3, "label": 2, "before": 1, "padded": 4, "so_far": 1, "others": 5}
    assert got == {name: [(width, 23, "item")] for name, width in widths.items()}


def test_reserved_ids_without_a_name():
    sql = (
        "SELECT vocab(seen, bought, reserved => 1) AS both, "
        "vocab(seen, values => ['i7'], reserved => 3) AS given FROM 'clicks' LIMIT 2"
    )
    assert table_of(sql).to_pydict() == {"both": [[1, 1], [18, 1]], "given": [4, 3]}
    with pytest.raises(colfeed.DataError, match="the label 'i25' is not in its vocabulary"):
        table_of("SELECT vocab(bought, reserved => 1) AS label, split FROM 'clicks'")


def test_padding_that_is_a_real_id_gets_a_warning():
    with pytest.warns(
        colfeed.ColfeedWarning, match=r"the padding 0 is also the id of a value of seen.*reserved => 1"
    ):
        colfeed.query("SELECT history(vocab(seen), 3, pad => 0) OVER () FROM 'clicks'")


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("vocab(seen, name => 'i'), vocab(bought, name => 'i', reserved => 1)", "need the same options"),
        ("vocab(vocab(seen, name => 'i'), name => 'i')", "the vocabulary 'i' cannot be fitted"),
        ("negatives(x, 3)", "give it size => n"),
        ("negatives(seen, 3)", "Make ids with vocab"),
    ],
)
def test_refusals(select, message):
    with pytest.raises(colfeed.SqlError, match=message):
        colfeed.query(f"SELECT {select} FROM 'clicks'")


IDS = f"WITH ids AS (SELECT x, split, vocab(seen, {ITEM}) AS id FROM 'clicks')"
NEGATIVES = f"{IDS} SELECT x, id, negatives(id, 50) AS others, split FROM ids"


def test_negatives_are_uniform_over_the_other_real_ids():
    table = table_of(NEGATIVES)
    own, others = np.array(table["id"]), np.array(table["others"].to_pylist())
    assert set(others.flat) == set(range(2, 22))
    steps = (others - own[:, None]) % 20
    assert steps.min() == 1
    assert chisquare(np.bincount(steps.flat)[1:]).pvalue > 0.001
    assert len({tuple(row) for row in others}) == len(others)


@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 1},
        {"shuffle": True},
        {"shuffle": True, "cache": "memory"},
        {"shuffle_window": 50},
        {"shuffle_blocks": 200},
        {"shuffle": True, "transfer": "resident"},
    ],
)
@pytest.mark.parametrize(
    "above", ["{}", "SELECT * FROM ({}) JOIN (SELECT x FROM 'clicks') USING (x)"], ids=["late", "early"]
)
def test_negatives_depend_on_the_seed_the_epoch_and_the_row_alone(settings, above):
    plain = colfeed.Loader(NEGATIVES)
    first, second = column(plain, "others"), column(plain, "others")
    assert first == table_of(NEGATIVES)["others"].to_pylist()
    assert all(one != other for one, other in zip(first, second, strict=True))
    assert column(colfeed.Loader(NEGATIVES, seed=1), "others") not in (first, second)
    loader = colfeed.Loader(above.format(NEGATIVES), split="valid", batch_size=16, **settings)
    assert [column(loader, "others") for _ in range(2)] == [first[450:], second[450:]]


@pytest.mark.parametrize(
    "sql",
    [
        NEGATIVES,
        f"{IDS} SELECT negatives(future(id, 2, pad => 0) OVER (ORDER BY x), 3) AS others "
        "FROM ids ORDER BY x % 7",
        "SELECT negatives(x, 20, size => 999) AS others FROM (SELECT x FROM 'clicks', 'catalog.csv')",
        "SELECT negatives(value % 3, 20, size => 9) AS others FROM generate_series(1, 600)",
        "SELECT negatives(id, 20) AS others FROM (SELECT unnest(hash_bucket([seen, seen], 50)) "
        "AS id FROM 'clicks')",
    ],
)
def test_negatives_are_exact_after_a_resume_on_other_ranks(sql):
    stopped = colfeed.Loader(sql, shuffle=True, batch_size=20, seed=5)
    stopped.set_epoch(3)
    batches = iter(stopped)
    next(batches)
    state, rest = stopped.state_dict(), [batch["others"].tolist() for batch in batches]
    assert len({str(row) for batch in rest for row in batch}) == 20 * len(rest)
    ranks = [
        colfeed.Loader(sql, shuffle=True, batch_size=10, seed=5, rank=rank, world_size=2) for rank in range(2)
    ]
    for loader in ranks:
        loader.load_state_dict(state)
    assert [
        one["others"].tolist() + other["others"].tolist() for one, other in zip(*ranks, strict=True)
    ] == rest


def test_a_stored_fit_with_a_shared_vocabulary_opens():
    sql = f"SELECT vocab(a, {ITEM}) AS a, vocab(b, {ITEM}) AS b FROM t"
    write("t.csv", "a,b\ny,x\nz,new\n")
    assert table_of(sql, {"t": "t.csv"}, fit=ROOT / "tests/formats/fit-v2-shared.json").to_pydict() == {
        "a": [3, 4],
        "b": [2, 5],
    }


def test_negatives_never_change():
    """A resumed job must draw what the stopped one would have, also after an upgrade."""
    assert table_of("SELECT negatives(x, 4, size => 1000) AS n FROM 'clicks' LIMIT 2")["n"].to_pylist() == [
        [861, 439, 841, 484],
        [399, 671, 171, 759],
    ]


def test_a_column_that_two_calls_read_counts_once():
    write("t.csv", "item\ntea\noil\ntea\n")
    call = "vocab(item, name => 'item', min_count => 2)"
    sql = f"SELECT a, {call} AS b FROM (SELECT item, {call} AS a FROM 't.csv')"
    assert table_of(sql).to_pydict() == {"a": [0, 1, 0], "b": [0, 1, 0]}


def test_each_element_of_an_item_keeps_its_own_vocabulary():
    pairs = "array_agg(vocab(seen, bought))"
    schema = colfeed.Loader(
        f"SELECT pad({pairs}, 2, value => -1) AS p, ragged({pairs}) AS r FROM 'clicks'"
    ).schema
    assert [[own.size for own in schema[name].vocabularies] for name in "pr"] == [[21, 16] * 2, [21, 16]]
