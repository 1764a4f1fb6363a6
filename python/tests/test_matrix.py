"""Every value stays with its row: for each source, type, plan and consumer, across every kind of boundary.

Batches, chunks, cache blocks and row groups are cut at a few rows, so 83 rows cross all of them.
"""

import math
import random as randomness

import colfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from identified import KINDS, ROWS, SOURCES, pair, text

pytestmark = pytest.mark.filterwarnings("ignore::colfeed.ColfeedWarning")

TYPES_A_CASE = 14
IDS = list(range(ROWS))
# Each gives the rows of `t` with these ids. A set stands for an order that the plan does not promise.
PLANS = {
    "scan": ("SELECT * FROM t", IDS),
    "filter": ("SELECT * FROM t WHERE id % 3 <> 1", [id for id in IDS if id % 3 != 1]),
    "limit": ("SELECT * FROM t LIMIT 50 OFFSET 9", IDS[9:59]),
    "sort": ("SELECT * FROM t ORDER BY id * 37 % 83", sorted(IDS, key=lambda id: id * 37 % 83)),
    "top": ("SELECT * FROM t ORDER BY id DESC LIMIT 40 OFFSET 3", IDS[::-1][3:43]),
    "join, held": ("SELECT t.* FROM t JOIN range(5, 70) k ON id = k.value", set(IDS[5:70])),
    "join, streamed": ("SELECT t.* FROM (SELECT id AS k FROM t WHERE id > 8) JOIN t ON id = k", set(IDS[9:])),
    "union": (
        "SELECT * FROM (SELECT * FROM t OFFSET 41) UNION ALL SELECT * FROM t WHERE id < 41",
        IDS[41:] + IDS[:41],
    ),
    "group": ("SELECT id, {firsts} FROM t GROUP BY id", set(IDS)),
    "window": ("SELECT lag(id) OVER w AS id, {lags} FROM t WINDOW w AS (ORDER BY id) OFFSET 1", IDS[:-1]),
}

LOADERS = [
    {**order, "cache": cache}
    for order in [{}, {"shuffle_window": 19}, {"shuffle": True}]
    for cache in ["off", "memory", "disk"]
    if not (cache == "off" and "shuffle" in order)
] + [{"transfer": "resident", "shuffle": True, "format": "torch"}, {"format": "numpy"}]
EXPORTS = [{}, {"shards": 3}, {"shuffle": True}]


def flat(value):
    return [number for item in value for number in flat(item)] if isinstance(value, list) else [value]


def elements(kind):
    """What `tensor()` makes of a value of this kind."""
    width = len(flat(kind.of(0)))
    return lambda id: [-0.25] * width if kind.of(id) is None else [float(n) for n in flat(kind.of(id))]


def outputs(names):
    """Each output's SQL, and its value as a function of the id."""
    found = {name: (name, KINDS[name].of) for name in names}
    for name in names:
        if KINDS[name].numeric:
            found[f"tensor_{name}"] = (f"tensor({name}, fill => -0.25)", elements(KINDS[name]))
    computed = {
        "list_pair": [
            ("CAST(list_pair AS BIGINT[2])", pair),
            ("TRY_CAST(list_pair AS DOUBLE[2])", pair),
            ("tensor(list_pair, id, dtype => 'int64') * 2", lambda id: [2 * n for n in [*pair(id), id]]),
            ("array_reverse(list_pair)", lambda id: pair(id)[::-1]),
            ("array_sort(list_pair)", lambda id: sorted(pair(id))),
            ("array_concat(list_pair, [id])", lambda id: [*pair(id), id]),
            ("ngrams(list_pair, 2)", lambda id: [pair(id)]),
            ("one_hot(list_pair[1:1], 90)", lambda id: [float(at == id) for at in range(90)]),
        ],
        "lists_of_lists": [
            ("flatten(lists_of_lists)", lambda id: flat(KINDS["lists_of_lists"].of(id))),
            ("CAST(lists_of_lists AS DOUBLE[2][3])", KINDS["lists_of_lists"].of),
        ],
        "record": [("CAST(record.inner AS BIGINT[2])", pair), ("tensor(record.inner)", pair)],
        "lookup": [("tensor(lookup['a'])", pair)],
        "tags": [
            (
                "vocab(tags, values => [" + ", ".join(f"'{text(id)}'" for id in range(ROWS + 2)) + "])",
                lambda id: [id + at for at in range(id % 3)],
            )
        ],
        "words": [("string_to_array(words, ' ')[2]", str)],
    }
    for name in set(computed) & set(names):
        found |= {f"from_{name}_{at}": output for at, output in enumerate(computed[name])}
    return found


class Case:
    def __init__(self, source, plan, consumer, monkeypatch):
        self.random = randomness.Random(f"{source} {plan} {consumer}")
        monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", self.random.choice([3, 7, 13]))
        data, self.names = SOURCES[source](self.random)
        if consumer != "query":
            # Planning two hundred columns takes seconds in a debug build, so only `query` gets them all.
            self.names = sorted(
                {"list_pair", *self.random.sample(self.names, min(TYPES_A_CASE, len(self.names)))}
                & {*self.names}
            )
        self.tables, (self.plan, self.ids) = {"t": data}, PLANS[plan]
        self.outputs = outputs(self.names)

    def keep(self, is_kept):
        self.outputs = {name: output for name, output in self.outputs.items() if is_kept(name)}

    @property
    def sql(self):
        rows = self.plan.format(
            firsts=", ".join(f"first_value({name}) AS {name}" for name in self.names),
            lags=", ".join(f"lag({name}) OVER w AS {name}" for name in self.names),
        )
        columns = ", ".join(f"{sql} AS {name}" for name, (sql, _) in self.outputs.items())
        return f"SELECT id, {columns} FROM ({rows})"

    def check(self, columns, shuffled=False, as_tensors=False):
        ids = columns["id"]
        assert sorted(ids) == sorted(self.ids)
        assert shuffled or isinstance(self.ids, set) or ids == self.ids
        for name, (sql, of) in self.outputs.items():
            found, expected = columns[name], [of(id) for id in ids]
            if as_tensors and name in KINDS and KINDS[name].numeric or as_tensors and is_numbers(found[0]):
                found, expected = (
                    [as_floats(row, len(flat(found[0]))) for row in rows] for rows in [found, expected]
                )
            assert found == expected, sql


def is_numbers(value):
    return isinstance(value, list) and len(value) > 0 and all(isinstance(n, int | float) for n in flat(value))


def as_floats(value, width):
    """A loader flattens nested lists, and makes NaN of a missing float."""
    numbers = [None] * width if value is None else flat(value)
    return [None if n is None or math.isnan(n) else float(n) for n in numbers]


def by_query(case, _):
    case.check(pa.table(colfeed.query(case.sql, case.tables)).to_pydict())


def by_loader(case, settings):
    def has_one_shape(name):
        """A loader makes a tensor of every list of numbers, and an integer there cannot be missing."""
        is_whole = name in KINDS and KINDS[name].numeric and not isinstance(flat(KINDS[name].of(0))[0], float)
        return not (
            "ragged" in name or name.startswith("from_tags") or is_whole and name.endswith("_or_null")
        )

    case.keep(has_one_shape)
    settings = {"format": "arrow", "batch_size": case.random.choice([1, 4, 10, 31])} | settings
    loader = colfeed.Loader(case.sql, case.tables, **settings)
    for _ in range(2):
        columns = {}
        for batch in loader:
            for name, column in (batch.to_pydict() if settings["format"] == "arrow" else batch).items():
                columns.setdefault(name, []).extend(
                    column if isinstance(column, list) else np.asarray(column).tolist()
                )
        case.check(columns, shuffled=bool({"shuffle", "shuffle_window"} & set(settings)), as_tensors=True)


def by_export(case, settings):
    colfeed.export(case.sql, "out.parquet", case.tables, **settings)
    case.check(colfeed.query("SELECT * FROM 'out.parquet'").to_arrow().to_pydict(), "shuffle" in settings)
    case.check(pq.read_table("out.parquet").to_pydict(), "shuffle" in settings)


CONSUMERS = {
    "query": (by_query, None),
    **{f"loader {settings}": (by_loader, settings) for settings in LOADERS},
    **{f"export {settings}": (by_export, settings) for settings in EXPORTS},
}


def cases():
    """Every pair of a source, a plan and a consumer comes together at least once."""
    sources, consumers = list(SOURCES), list(CONSUMERS)
    for shift, plan in enumerate(PLANS):
        for at in range(max(len(sources), len(consumers))):
            yield sources[at % len(sources)], plan, consumers[(at + shift) % len(consumers)]
    for shift in range(len(PLANS), len(consumers)):
        for at, source in enumerate(sources):
            yield source, list(PLANS)[(at + shift) % len(PLANS)], consumers[(at + shift) % len(consumers)]


@pytest.mark.parametrize(("source", "plan", "consumer"), list(cases()))
def test_every_value_stays_with_its_row(source, plan, consumer, monkeypatch):
    consume, settings = CONSUMERS[consumer]
    consume(Case(source, plan, consumer, monkeypatch), settings)


def test_the_batches_are_really_cut_small(monkeypatch):
    monkeypatch.setattr("colfeed._source.MAX_BATCH_ROWS", 7)
    tables = {"t": SOURCES["csv"](None)[0]}
    for sql in ["SELECT id FROM t", "SELECT id FROM t ORDER BY -id"]:
        assert max(map(len, colfeed.query(sql, tables).to_arrow().to_batches())) == 7
    colfeed.export("SELECT id FROM t", "out.parquet", tables)
    assert pq.ParquetFile("out.parquet").num_row_groups == math.ceil(ROWS / 7)
