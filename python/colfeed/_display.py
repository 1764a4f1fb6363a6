"""A query's first rows as text for a terminal, and as HTML for a notebook."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

ROWS = 10
COLUMNS = 20
LIST_ITEMS = 4
CELL_CHARACTERS = 48


class Preview(NamedTuple):
    """The cells to show. Each column has its name, its type and then its values."""

    columns: list[list[str]]
    footer: str

    @staticmethod
    def of(table: Any) -> "Preview":
        """`table` is a pyarrow table. It has one row more than is shown, if the result has."""
        shown = table.select(range(min(table.num_columns, COLUMNS))).slice(0, ROWS)
        columns = [
            [_shortened(field.name), _shortened(_type_name(field.type)), *map(cell, _values(column))]
            for field, column in zip(shown.schema, shown.columns, strict=True)
        ]
        rows = f"the first {ROWS} rows" if len(table) > ROWS else counted(len(table), "row")
        of_columns = f"{COLUMNS} of " if table.num_columns > COLUMNS else ""
        return Preview(columns, f"{rows}, {of_columns}{counted(table.num_columns, 'column')}")

    def text(self) -> str:
        return "\n".join([*aligned(zip(*self.columns, strict=True)), self.footer])

    def html(self) -> str:
        names, types, *rows = zip(*(map(html.escape, column) for column in self.columns), strict=True)
        head = html_row("th", names) + html_row("td", types)
        body = "".join(html_row("td", row) for row in rows)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><small>{self.footer}</small>"


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """A line for each row, with the cells of a column under each other."""
    padded = [[own.ljust(max(map(len, column))) for own in column] for column in zip(*rows, strict=True)]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def html_row(tag: str, cells: Iterable[str]) -> str:
    """The cells must be HTML already."""
    return "<tr>" + "".join(f"<{tag}>{own}</{tag}>" for own in cells) + "</tr>"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _values(column: Any) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except (OverflowError, ValueError):
        # Python's dates end with the year 9999, and Arrow's go on.
        values = column.cast("string").to_pylist()
    return values


def _type_name(arrow_type: Any) -> str:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if hasattr(arrow_type, "value_field"):
        flat = f"[{getattr(arrow_type, 'list_size', '')}]".encode()
        shape = (arrow_type.value_field.metadata or {}).get(b"colfeed.shape", flat)
        return _type_name(arrow_type.value_type) + str(shape.decode())
    names = {"halffloat": "float16", "float": "float32", "double": "float64", "string_view": "string"}
    return names.get(str(arrow_type), str(arrow_type))


def cell(value: object) -> str:
    match value:
        case None:
            return "NULL"
        case float():
            return f"{value:.6g}"
        case list():
            more = ["…"] if len(value) > LIST_ITEMS else []
            return f"[{', '.join([*map(cell, value[:LIST_ITEMS]), *more])}]"
    return _shortened(str(value))


def _shortened(text: str) -> str:
    text = text.replace("\n", "\\n")
    return text if len(text) <= CELL_CHARACTERS else text[: CELL_CHARACTERS - 1] + "…"
