"""What a loader says of itself."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Vocabulary:
    """The ids of one call of `vocab` or `hash_bucket`."""

    elements: range
    """Where they are in a flattened row."""
    size: int
    """One more than the largest id, so the rows of an embedding."""
    values: list[str] = field(repr=False)
    """The text of each id. It is empty for `hash_bucket`."""


@dataclass(frozen=True)
class Column:
    """One column of a loader's batches."""

    name: str
    dtype: str | None
    """As numpy and torch name it. None for text and dates, which come as lists."""
    shape: tuple[int, ...]
    """Of one row. It is empty for a plain column."""
    sources: list[str] = field(repr=False)
    """For each element of a row, the column that it comes from."""
    vocabularies: list[Vocabulary]


@dataclass(frozen=True)
class Stats:
    """Counts and seconds of one epoch. `str` gives a summary that names the slowest stage."""

    rows: int
    batches: int
    skipped_rows: int
    """Dropped by `on_bad_row => 'skip'`."""
    left_out_rows: int
    """Given to no rank, through `drop_last` or to keep ranks even."""
    waited: float
    """Spent waiting for a batch."""
    worked: float
    """Spent between batches."""
    read: float
    parse: float
    gather: float
    transfer: float
    _summary: str = field(repr=False)

    def __str__(self) -> str:
        return self._summary
