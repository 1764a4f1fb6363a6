"""The records that `Loader.schema`, `Loader.stats` and `check` return."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Vocabulary:
    """The ids of one call of `vocab`, `hash_bucket` or `bucketize`."""

    elements: range
    """The elements of a flattened row that hold these ids."""
    size: int
    """One more than the largest id, which is the number of rows that an embedding needs."""
    values: list[str] = field(repr=False)
    """The text of each id, which is empty for a reserved one. There are none for `hash_bucket`."""
    name: str | None = None
    """The name under which several calls share the vocabulary."""
    reserved: int = 0
    """How many ids come before that of the first text."""
    edges: list[float] | None = None
    """For `bucketize`, the edges between the bins. A value equal to an edge is in the bin above it."""


@dataclass(frozen=True)
class Column:
    """One column of a loader's batches."""

    name: str
    dtype: str | None
    """The elements' type, as numpy and torch name it. None for text and dates, which come as lists."""
    shape: tuple[int, ...]
    """The shape of one row, or of one item if the column is ragged. It is empty for plain numbers."""
    sources: list[str] = field(repr=False)
    """For each element of a row, the column that it comes from."""
    vocabularies: list[Vocabulary]
    ragged: bool = False
    """Whether a batch has a `Ragged` for it."""


@dataclass(frozen=True)
class Stats:
    """Counts and seconds of one epoch. `str` gives a summary that names the slowest stage."""

    rows: int
    batches: int
    skipped_rows: int
    """Rows dropped by `on_bad_row => 'skip'`."""
    left_out_rows: int
    """Rows given to no rank, through `drop_last` or to keep ranks even."""
    waited: float
    """Seconds that the training loop spent waiting for a batch."""
    worked: float
    """Seconds that the training loop spent between batches."""
    read: float
    parse: float
    gather: float
    transfer: float
    _summary: str = field(repr=False)
    query: float = 0.0
    """Seconds in the SQL after the scan, added up over threads as those of the other stages are."""
    serial: float = 0.0
    """CPU seconds of the work that only one thread could do."""
    blank_images: int = 0
    """Images that `on_bad_image => 'blank'` has replaced."""

    def __str__(self) -> str:
        return self._summary


@dataclass(frozen=True)
class Finding:
    """One thing that `check` found. `str` gives it as the command prints it."""

    severity: Literal["leak", "warning", "note"]
    kind: str
    """A fixed name for what was found, such as `label_in_features`."""
    columns: list[str]
    """The source columns that it is about."""
    problem: str
    fix: str
    """It is empty for a note."""

    def __str__(self) -> str:
        return f"{self.severity}: {self.problem}" + (f"\n  {self.fix}" if self.fix else "")
