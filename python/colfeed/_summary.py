"""What `Query.summarize` returns, and how it is shown."""

import html
from collections.abc import Iterator
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, NamedTuple

from ._display import aligned, cell, counted, html_row

# A longer summary shows only its start. `to_pandas` has all of it.
MAX_SHOWN = 200
HEADINGS = ("column", "type", "missing", "min", "max", "mean", "distinct", "histogram")
BAR_CHARACTERS = " ▁▂▃▄▅▆▇█"


class Histogram(NamedTuple):
    """Bin `i` has the values from `start + i * width` on, up to the start of the next."""

    start: float
    width: float
    counts: list[int]

    def heights(self, levels: int) -> list[int]:
        """It rounds up, so that a bin with a few outliers can still be seen."""
        return [-(-count * levels // max(self.counts)) for count in self.counts]

    def text(self) -> str:
        return "".join(BAR_CHARACTERS[height] for height in self.heights(len(BAR_CHARACTERS) - 1))

    def html(self) -> str:
        """The bars are styled boxes, because Jupyter strips SVG from a notebook that is not trusted."""
        width = min(12, 96 // len(self.counts))
        style = f"display:inline-block;vertical-align:bottom;background:#4c78a8;width:{width}px"
        bars = "".join(f'<span style="{style};height:{height}px"></span>' for height in self.heights(20))
        ends = f"{self.start:.6g} to {self.start + self.width * len(self.counts):.6g}"
        return f'<div title="{ends}" style="white-space:nowrap;text-align:left">{bars}</div>'


@dataclass(frozen=True)
class ColumnSummary:
    """One column, or one element of a tensor. For a column of lists it describes their items."""

    column: str
    element: int | None
    """For an element of a tensor, its position in a flattened row."""
    source: str
    """For an element, the name of what it comes from. Otherwise the column's name."""
    type: str
    count: int
    """How many values there are, not counting the missing ones."""
    missing: float
    """The share of nulls and NaN, from 0 to 1."""
    min: int | float | str | None
    max: int | float | str | None
    mean: float | None
    distinct: int
    distinct_is_exact: bool
    """False if there were too many different values to remember, so that `distinct` is an estimate."""
    histogram: Histogram | None

    def _cells(self) -> list[str]:
        name = self.column if self.element is None else f"{self.column}[{self.element}] {self.source}"
        numbers = ("" if value is None else cell(value) for value in (self.min, self.max, self.mean))
        distinct = f"{'' if self.distinct_is_exact else 'about '}{self.distinct:,}"
        return [cell(name), cell(self.type), f"{100 * self.missing:.3g}%", *numbers, distinct]


class Summary:
    """A `ColumnSummary` for each column and each element of a tensor, in their order."""

    def __init__(self, native: list[Any]) -> None:
        self._columns = []
        for *values, bins in native:
            values.append(bins and Histogram(*bins))
            self._columns.append(ColumnSummary(*values))

    def __len__(self) -> int:
        return len(self._columns)

    def __iter__(self) -> Iterator[ColumnSummary]:
        return iter(self._columns)

    def __getitem__(self, at: int) -> ColumnSummary:
        return self._columns[at]

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each."""
        columns = {own.name: [getattr(row, own.name) for row in self] for own in fields(ColumnSummary)}
        # Left to itself, pandas would make floats of these, and round large integers.
        exact = dict.fromkeys(("element", "min", "max", "histogram"), object)
        pandas = import_module("pandas")
        return pandas.DataFrame(
            {name: pandas.Series(own, dtype=exact.get(name)) for name, own in columns.items()}
        )

    def _footer(self) -> str:
        left_out = len(self) - MAX_SHOWN
        return f"and {counted(left_out, 'more row')}, which to_pandas() has" if left_out > 0 else ""

    def __repr__(self) -> str:
        shown = self._columns[:MAX_SHOWN]
        rows = [[*own._cells(), own.histogram.text() if own.histogram else ""] for own in shown]
        return "\n".join([*aligned([HEADINGS, *rows]), self._footer()]).rstrip()

    def _repr_html_(self) -> str:
        body = "".join(
            html_row("td", [*map(html.escape, own._cells()), own.histogram.html() if own.histogram else ""])
            for own in self._columns[:MAX_SHOWN]
        )
        head = html_row("th", HEADINGS)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><small>{self._footer()}</small>"
