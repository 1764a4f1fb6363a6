"""`pad`, `ragged` and `keyed_jagged`, and arithmetic between tensors of different shapes."""

import colfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, table_of, write

import torch

ROWS = 300
RAGGED = "SELECT x, ragged(items) AS items FROM 't.parquet'"


def items_of(x):
    """The first rows are all empty, so that a whole batch has no values."""
    return [] if x < 20 or x % 10 == 3 else [100 * x + at for at in range(x % 9)]


@pytest.fixture(autouse=True)
def lists(own_folder, monkeypatch):
    monkeypatch.setattr(colfeed._source, "MAX_BATCH_ROWS", 37)
    items = pa.array([None if x % 10 == 3 else items_of(x) for x in range(ROWS)], pa.list_(pa.int32()))
    pq.write_table(pa.table({"x": range(ROWS), "items": items}), "t.parquet", row_group_size=50)


def rows_in(loader):
    rows = {}
    for batch in loader:
        values, offsets = (np.asarray(part) for part in (batch["items"].values, batch["items"].offsets))
        assert (values.dtype, offsets.dtype, offsets[0], offsets[-1]) == (np.int64, np.int64, 0, len(values))
        lists = [part.tolist() for part in np.split(values, offsets[1:-1])]
        rows |= dict(zip(np.asarray(batch["x"]).tolist(), lists, strict=True))
    return rows


EXPECTED = {x: items_of(x) for x in range(ROWS)}


@pytest.mark.parametrize("format", ["torch", "numpy", "arrow"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shuffle_window": 64},
        {"shuffle_blocks": 100},
        {"shuffle": True, "cache": "disk"},
        {"shuffle": True, "cache": "memory"},
    ],
)
def test_ragged_in_every_format_and_order(format, settings):
    assert rows_in(colfeed.Loader(RAGGED, batch_size=16, format=format, **settings)) == EXPECTED


@pytest.mark.parametrize("transfer", ["mapped", "resident"])
def test_ragged_with_each_transfer_over_ranks(transfer):
    ranks = [
        colfeed.Loader(RAGGED, batch_size=10, shuffle=True, transfer=transfer, rank=rank, world_size=3)
        for rank in range(3)
    ]
    assert rows_in(ranks[0]) | rows_in(ranks[1]) | rows_in(ranks[2]) == EXPECTED


def test_ragged_passes_dataloader_workers_and_feeds_embedding_bag():
    loader = torch.utils.data.DataLoader(
        colfeed.Loader(RAGGED, batch_size=16), batch_size=None, num_workers=2
    )
    assert rows_in(loader) == EXPECTED
    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.arange(100.0 * ROWS)[:, None], mode="sum", include_last_offset=True
    )
    assert torch.cat([bag(*batch["items"]) for batch in loader])[:, 0].tolist() == [
        sum(items_of(x)) for x in range(ROWS)
    ]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_an_export_is_ragged_when_it_is_read_again(options):
    colfeed.export(RAGGED, "out.parquet", **options)
    assert {row["x"]: row["items"] for row in pq.read_table("out.parquet").to_pylist()} == EXPECTED
    loader = colfeed.Loader("SELECT * FROM 'out.parquet'", batch_size=16)
    assert (loader.schema["items"].ragged, loader.schema["items"].dtype) == (True, "int64")
    assert rows_in(loader) == EXPECTED


def test_ragged_stays_so_through_a_join_a_union_and_a_sort():
    sql = f"""WITH r AS ({RAGGED}), halves AS (SELECT * FROM r WHERE x < 100 UNION ALL SELECT *
        FROM r WHERE x >= 100)
        SELECT value AS x, items FROM generate_series(0, {ROWS}) LEFT JOIN halves
        ON value = x ORDER BY value DESC"""
    assert rows_in(colfeed.Loader(sql, batch_size=16)) == EXPECTED | {ROWS: []}


def test_lists_of_tensors():
    lists = (
        "(SELECT array_agg(tensor(x, -x) ORDER BY x) AS own FROM 't.parquet' "
        "WHERE x IN (1, 2, 5) GROUP BY x > 3 ORDER BY min(x))"
    )
    (batch,) = colfeed.Loader(f"SELECT ragged(own) AS r, pad(own, 2, value => 9) AS p FROM {lists}")
    assert (batch["r"].values.tolist(), batch["r"].offsets.tolist()) == (
        [[1, -1], [2, -2], [5, -5]],
        [0, 2, 3],
    )
    assert batch["p"].tolist() == [[[1, -1], [2, -2]], [[5, -5], [9, 9]]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("keep", ["first", "last"])
@pytest.mark.parametrize("items", ["items", "CAST(items AS BIGINT[])", "CAST(items AS DOUBLE[])"])
def test_pad_equals_numpy(side, keep, items):
    def padded(own):
        own = own[:5] if keep == "first" else own[-5:]
        return np.pad(
            own, (5 - len(own), 0) if side == "left" else (0, 5 - len(own)), constant_values=-1
        ).tolist()

    sql = f"SELECT pad({items}, 5, value => -1, side => '{side}', keep => '{keep}') AS p FROM 't.parquet'"
    assert [row for batch in colfeed.Loader(sql) for row in batch["p"].tolist()] == [
        padded(items_of(x)) for x in range(ROWS)
    ]


def test_a_missing_item():
    assert table_of("SELECT pad([1, 2, NULL], 2) AS p")["p"].to_pylist() == [[1, 2]]
    with pytest.raises(colfeed.DataError, match=r"a list of integers in ragged\(\) has a missing item"):
        table_of("SELECT ragged([1, NULL])")
    assert table_of("SELECT ragged(array_compact([1, NULL])) AS r")["r"].to_pylist() == [[1]]
    write("f.csv", "a,b\n1.5,\n2.5,3.5\n")
    with pytest.warns(colfeed.ColfeedWarning, match="1 missing cell became NaN"):
        np.testing.assert_array_equal(
            table_of("SELECT pad([a, b], 3) AS p FROM 'f.csv'")["p"][0].as_py(), [1.5, np.nan, 0]
        )


def test_keyed_jagged_feeds_torchrec():
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    keys = ["tags", "x", "pair"]
    tables = [
        EmbeddingBagConfig(name=key, embedding_dim=1, num_embeddings=100 * ROWS, feature_names=[key])
        for key in keys
    ]
    bags = EmbeddingBagCollection(tables)
    for weights in bags.parameters():
        weights.data = torch.arange(100.0 * ROWS)[:, None]
    sql = "SELECT x, ragged(items) AS tags, tensor(x, 7, dtype => 'int32') AS pair FROM 't.parquet'"
    for format in ("torch", "numpy"):
        for batch in colfeed.Loader(sql, batch_size=16, shuffle_window=20, format=format):
            pooled = bags(colfeed.keyed_jagged(batch, keys))
            expected = [[sum(items_of(x)), x, x + 7] for x in batch["x"].tolist()]
            assert torch.cat([pooled[key] for key in keys], dim=1).tolist() == expected
    with pytest.raises(colfeed.SettingError, match="f must hold ids"):
        colfeed.keyed_jagged({"f": torch.zeros(3)}, ["f"])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([4, 3], [3]),
        ([4, 3], [4, 1]),
        ([3, 1, 1], [3, 2, 4]),
        ([2, 1, 3], [4, 1]),
        ([1], [2, 2]),
        ([3], [1, 3]),
        ([2, 3, 2, 2], [2, 1, 2, 1]),
    ],
)
def test_arithmetic_broadcasts_as_numpy_does(one, other):
    def tensor(shape, factor):
        steps = np.arange(1, np.prod(shape) + 1)
        sql = f"tensor({', '.join(f'{factor} * {step}' for step in steps)}, shape => {shape})"
        return sql, steps.reshape(shape)

    (by_row, left), (constant, right) = tensor(one, "x"), tensor(other, 3)
    sql = (
        f"SELECT {by_row} - {constant} AS a, greatest({constant}, {by_row}, 5) / {constant} AS b "
        "FROM 't.parquet'"
    )
    (batch,) = colfeed.Loader(sql, batch_size=ROWS, format="numpy")
    np.testing.assert_array_equal(batch["a"], [x * left - 3 * right for x in range(ROWS)], strict=False)
    np.testing.assert_allclose(
        batch["b"],
        [np.maximum(np.maximum(3 * right, x * left), 5) / (3 * right) for x in range(ROWS)],
        rtol=1e-6,
    )
    assert batch["a"].shape[1:] == np.broadcast_shapes(tuple(one), tuple(other))


@pytest.mark.parametrize("memory_limit", [None, 8 << 20])
@pytest.mark.parametrize("other", ["count(*)", "first_value(x ORDER BY x)"])
def test_lists_of_groups_in_order_equal_pandas(memory_limit, other):
    table = pa.table(
        {
            "x": range(5000),
            "k": [n * n % 37 or None for n in range(5000)],
            "t": [n * 7919 % 5003 for n in range(5000)],
        }
    )
    sql = f"""SELECT k, pad(array_agg(x ORDER BY t DESC) FILTER (WHERE x % 3 > 0), 9,
        keep => 'last') AS p, {other} AS other
        FROM t GROUP BY k ORDER BY k"""
    frame = table.to_pandas()
    kept = frame[frame.x % 3 > 0].sort_values("t", ascending=False).groupby("k", dropna=False).x
    got = table_of(sql, {"t": table}, memory_limit=memory_limit)
    assert got["p"].to_pylist() == [own.tolist()[-9:] for _, own in kept]
    assert got["other"].to_pylist() == frame.groupby("k", dropna=False).x.agg(other[:5]).tolist()


def test_a_stored_export_with_a_ragged_column_opens():
    loader = colfeed.Loader("SELECT * FROM t", {"t": ROOT / "tests/formats/export-v1-ragged.parquet"})
    assert rows_in(loader) == {0: [], 1: [0], 2: [0, 1]}


@pytest.mark.parametrize("other", ["count(*)", "array_agg(x ORDER BY x % 3 DESC)"])
def test_ties_keep_their_order_in_aggregates_and_under_a_limit(other):
    in_order = sorted(range(ROWS), key=lambda x: x % 3)
    sql = (
        f"SELECT pad(array_agg(x ORDER BY x % 3), 9) AS p, last_value(x ORDER BY x % 3) AS last, "
        f"{other} FROM 't.parquet'"
    )
    assert table_of(sql).select(["p", "last"]).to_pylist() == [{"p": in_order[:9], "last": in_order[-1]}]
    assert (
        table_of("SELECT x, pad(items, 1) FROM 't.parquet' ORDER BY x % 3 LIMIT 40")["x"].to_pylist()
        == in_order[:40]
    )
