"""Seeded queries that colfeed and DuckDB must answer alike.

Each comes as two texts, because the two dialects differ in a few places: DuckDB writes integer
division as `//`, and has a list where colfeed has `tensor()`.
"""

import random
from dataclasses import dataclass

import pyarrow as pa

TEXTS = ["ant", "bee", "Cat", "dog", "eel"]


def tables():
    """`id` tells the rows apart. The other columns have few values and some nulls, so that joins match."""
    draw = random.Random(1623)

    def column(rows, values):
        return [None if draw.random() < 0.15 else draw.choice(values) for _ in range(rows)]

    def table(rows, quantity):
        return {
            "id": list(range(rows)),
            "k": column(rows, range(5)),
            quantity: column(rows, range(-9, 30)),
            "x": column(rows, [n / 4 for n in range(-20, 20)]),
            "s": column(rows, TEXTS),
        }

    return {"t": pa.table(table(60, "n")), "u": pa.table(table(23, "m"))}


@dataclass
class Columns:
    integers: list
    floats: list
    texts: list

    def all(self):
        return self.integers + self.floats + self.texts

    def of(self, alias):
        return Columns(*([f"{alias}.{name}" for name in names] for names in vars(self).values()))

    def __add__(self, other):
        return Columns(
            *(one + two for one, two in zip(vars(self).values(), vars(other).values(), strict=True))
        )


T, U = Columns(["id", "k", "n"], ["x"], ["s"]), Columns(["id", "k", "m"], ["x"], ["s"])
# The text of a query has these where the dialects differ.
WHOLE_DIVISION, TENSOR = "÷", "TENSOR"


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.aliases = 0

    def one_of(self, *makers):
        return self.pick(makers)()

    def alias(self):
        self.aliases += 1
        return f"q{self.aliases}"

    def integer(self, columns, depth=2, divides=True):
        """Without `divides` it has no `/`, which means something else in a tensor."""
        if depth == 0 or self.random.random() < 0.3:
            return self.pick([*columns.integers, *columns.integers, str(self.random.randint(1, 6))])

        divisions = [WHOLE_DIVISION, "%"] if divides else ["%"]

        def inner():
            return self.integer(columns, depth - 1, divides)

        return self.one_of(
            lambda: f"({inner()} {self.pick('+-*')} {inner()})",
            lambda: f"({inner()} {self.pick(divisions)} {self.random.randint(2, 7)})",
            lambda: f"{self.pick(['coalesce', 'nullif', 'least', 'greatest'])}({inner()}, {inner()})",
            lambda: f"{self.pick(['abs', '-'])}({inner()})",
            lambda: (
                f"CASE WHEN {self.condition(columns, depth - 1, divides)} THEN {inner()} ELSE {inner()} END"
            ),
            lambda: f"length({self.pick(columns.texts)})",
        )

    def number(self, columns, divides=True):
        return self.one_of(
            lambda: self.integer(columns, 2, divides),
            lambda: self.pick(columns.floats),
            lambda: f"({self.pick(columns.floats)} {self.pick('+-')} {self.integer(columns, 1, divides)})",
        )

    def condition(self, columns, depth=2, divides=True):
        def value():
            return self.integer(columns, min(depth, 1), divides)

        simple = [
            lambda: f"{value()} {self.pick(['=', '<>', '<', '>=', 'IS DISTINCT FROM'])} {value()}",
            lambda: f"{self.pick(columns.all())} IS {self.pick(['', 'NOT '])}NULL",
            lambda: f"{value()} {self.pick(['', 'NOT '])}IN (1, 2, {self.pick(['4', '4', 'NULL', value()])})",
            lambda: f"{value()} {self.pick(['', 'NOT '])}BETWEEN {value()} AND 20",
            lambda: (
                f"{self.pick(columns.texts)} {self.pick(['=', '>', 'LIKE'])} '{self.pick([*TEXTS, '%e%'])}'"
            ),
            lambda: f"{self.pick(columns.floats)} > {self.pick(['-1.25', '0', '2.5'])}",
        ]
        simple.append(lambda: self.two_lists(self.pick(columns.integers), value))
        if depth == 0 or self.random.random() < 0.5:
            return f"({self.one_of(*simple)})"
        one, other = (self.condition(columns, depth - 1, divides) for _ in range(2))
        return self.pick([f"({one} AND {other})", f"({one} OR {other})", f"(NOT {one})"])

    def two_lists(self, column, value):
        """An optimizer is tempted to merge them."""

        def test():
            items = [self.pick(["1", "2", "3", "4", "NULL", value()]) for _ in range(self.pick([2, 4]))]
            either = " OR ".join(f"{column} = {item}" for item in items)
            return self.pick(
                [f"({either})", *(f"{column} {word} ({', '.join(items)})" for word in ["IN", "NOT IN"])]
            )

        return f"{test()} {self.pick(['AND', 'OR'])} {test()}"

    def subquery_test(self, columns):
        alias = self.alias()
        own = U.of(alias)
        filters = [self.condition(own, 0), f"{alias}.id < 0", f"{alias}.m IS NOT NULL", "true"]
        related = f"{alias}.k = {self.pick(columns.integers)}"
        rows = f"FROM u {alias} WHERE {self.pick(filters)}{self.pick(['', '', f' AND {related}'])}"
        negated, value = self.pick(["", "NOT "]), self.pick(columns.integers)
        test = self.pick(
            [
                f"{value} {negated}IN (SELECT {alias}.m {rows})",
                f"{value} NOT IN (SELECT {alias}.{self.pick(['m', 'k', 'id'])} {rows})",
                f"{negated}EXISTS (SELECT 1 FROM u {alias} WHERE {related})",
                f"{value} > (SELECT {self.pick(['max', 'min', 'count', 'sum'])}({alias}.m) {rows})",
            ]
        )
        other = self.condition(columns, 0)
        return self.pick(
            [test, f"{test} OR {other}", f"{test} AND {other}", f"NOT ({test})", f"({test}) IS NULL"]
        )

    def source(self):
        """A FROM clause, its columns, and a key that orders its rows fully."""
        a, b = self.alias(), self.alias()
        join = self.pick(["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
        both, keys = T.of(a) + U.of(b), f"{a}.id, {b}.id"
        derived = f"{self.integer(T)} AS n, x, id, s, k FROM t WHERE {self.condition(T, 1)}"
        return self.pick(
            [
                (f"t {a}", T.of(a), f"{a}.id"),
                (f"t {a}", T.of(a), f"{a}.id"),
                (f"(SELECT {derived}) {a}", T.of(a), f"{a}.id"),
                (
                    f"(SELECT * EXCLUDE (n), k * 2 AS n FROM t ORDER BY id LIMIT 31 OFFSET 4) {a}",
                    T.of(a),
                    f"{a}.id",
                ),
                (
                    f"(WITH c AS (SELECT * REPLACE (x + 1 AS x) FROM t) SELECT * FROM c) {a}",
                    T.of(a),
                    f"{a}.id",
                ),
                (f"t {a} {join} u {b} ON {a}.k = {b}.k", both, keys),
                (f"t {a} {join} u {b} ON {a}.n = {b}.m AND {self.condition(both, 0)}", both, keys),
                (f"t {a} {join} u {b} USING (k)", both + Columns(["k", "k"], [], []), keys),
            ]
        )

    def where(self, columns):
        return self.one_of(lambda: "", lambda: f" WHERE {self.condition(columns)}")

    def tensor(self, *values):
        return f"{TENSOR}[{', '.join(values)}]"

    def plain(self):
        source, columns, key = self.source()
        items = [self.number(columns), self.condition(columns, 1), self.pick(columns.texts)]
        if self.random.random() < 0.6:
            cells = self.random.sample(columns.integers + columns.floats, 3)
            items.append(self.tensor(*cells, self.number(columns, divides=False)))
        limit = self.pick(["", " LIMIT 9", " LIMIT 20 OFFSET 7"])
        order = (
            f"{self.pick(columns.floats)} {self.pick(['ASC', 'DESC'])} NULLS {self.pick(['FIRST', 'LAST'])}"
        )
        return f"SELECT {self.named(items)} FROM {source}{self.where(columns)} ORDER BY {order}, {key}{limit}"

    def with_subquery(self):
        a = self.alias()
        item = self.pick([f"{a}.n", self.tensor(f"{a}.n", f"{a}.x")])
        return f"SELECT {a}.id, {item} AS c FROM t {a} WHERE {self.subquery_test(T.of(a))}"

    def grouped(self):
        source, columns, _ = self.source()
        key = self.pick([self.pick(columns.integers), f"({self.pick(columns.integers)} {WHOLE_DIVISION} 4)"])

        def aggregate():
            function = self.pick(["sum(", "min(", "max(", "count(", "count(DISTINCT ", "sum(DISTINCT "])
            only = self.pick(["", "", f" FILTER (WHERE {self.condition(columns, 0)})"])
            return f"{function}{self.integer(columns)}){only}"

        items = [key, aggregate(), f"avg({self.number(columns)})"]
        items += self.pick([[], [self.tensor(key, aggregate(), "count(*)")]])
        group = self.pick([key, "1", "c0"])
        having = self.pick(["", f" HAVING {aggregate()} > 2"])
        return f"SELECT {self.named(items)} FROM {source}{self.where(columns)} GROUP BY {group}{having}"

    def windowed(self):
        source, columns, key = self.source()
        window = f"{self.pick(['', f'PARTITION BY {self.pick(columns.integers)} '])}ORDER BY {key}"
        frame = self.pick(["", " ROWS 2 PRECEDING", " ROWS BETWEEN 1 PRECEDING AND 2 FOLLOWING"])
        calls = [
            f"{self.pick(['sum', 'max', 'count'])}({self.integer(columns)}) OVER ({window}{frame})",
            f"{self.pick(['lag', 'lead'])}({self.number(columns, divides=False)}, 2) OVER ({window})",
            f"rank() OVER (ORDER BY {self.pick(columns.integers)} NULLS LAST)",
        ]
        items = self.pick([calls, [self.tensor(*calls, self.pick(columns.floats))]])
        qualify = self.pick(["", f" QUALIFY row_number() OVER ({window}) < 4"])
        return f"SELECT {key}, {self.named(items)} FROM {source}{self.where(columns)}{qualify}"

    def set_operation(self):
        operator = self.pick(["UNION", "INTERSECT", "EXCEPT"]) + self.pick(["", " ALL", " ALL"])
        more = self.pick(["", ", s"])
        sides = [
            f"SELECT {self.pick(['', '', 'DISTINCT '])}{self.pick(['k', 'k % 2', 'length(s)'])} AS v"
            f"{more} FROM {table}{self.where(columns)}"
            for table, columns in self.random.choices([("t", T), ("u", U)], k=2)
        ]
        rows = f" {operator} ".join(sides)
        return self.pick([rows, f"SELECT {self.tensor('v', 'v + 1')} AS c{more} FROM ({rows})"])

    def named(self, items):
        return ", ".join(f"{item} AS c{at}" for at, item in enumerate(items))


def query(seed):
    """The text for colfeed, the text for DuckDB, and whether the order of the rows is fixed."""
    generator = Generator(seed)
    kinds = [
        generator.plain,
        generator.with_subquery,
        generator.grouped,
        generator.windowed,
        generator.set_operation,
    ]
    kind = kinds[seed % len(kinds)]
    text = kind()
    ours = text.replace(WHOLE_DIVISION, "/").replace(f"{TENSOR}[", "tensor(")
    theirs = text.replace(WHOLE_DIVISION, "//").replace(TENSOR, "")
    return (
        ours.replace("]", ", dtype => 'float64')"),
        theirs.replace("]", "]::DOUBLE[]"),
        kind == generator.plain,
    )
