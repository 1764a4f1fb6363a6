"""A table in which every value is a function of its row's id, so that a misplaced one shows."""

import datetime as dt
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

ROWS = 83
START = dt.datetime(2024, 2, 27, 22, 30)


@dataclass
class Kind:
    type: pa.DataType
    of: Any
    """The value in the row with this id."""
    numeric: bool = False
    """Whether `tensor()` takes it."""

    def array(self, ids):
        values = [self.of(id) for id in ids]
        if pa.types.is_dictionary(self.type):
            return pa.array(values, self.type.value_type).dictionary_encode()
        return pa.array(values, self.type)


def with_nulls(kind, every):
    return Kind(kind.type, lambda id: None if id % every == 1 else kind.of(id), kind.numeric)


def text(id):
    """Long enough in some rows that a view does not hold it inline."""
    return f"row {id} " + "é" * (id % 11) + "."


def pair(id):
    return [id, -id - 1]


def ragged(id):
    return [None if at == 2 else 100 * id + at for at in range(id % 5)]


INTEGERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()]
SCALARS = {
    **{str(type): Kind(type, lambda id: id + 7, True) for type in INTEGERS},
    **{
        f"f{type.bit_width}": Kind(type, lambda id: id + 0.5, True)
        for type in [pa.float16(), pa.float32(), pa.float64()]
    },
    "flag": Kind(pa.bool_(), lambda id: id % 3 == 0, True),
    "money": Kind(pa.decimal128(12, 2), lambda id: Decimal(4 * id + 1) / 4, True),
    "wide_money": Kind(pa.decimal256(50, 2), lambda id: Decimal(4 * id + 3) / 4, True),
    "coded_number": Kind(pa.dictionary(pa.int32(), pa.int64()), lambda id: 3 * id, True),
    "words": Kind(pa.string(), text),
    "large_words": Kind(pa.large_string(), text),
    "word_view": Kind(pa.string_view(), text),
    "coded_words": Kind(pa.dictionary(pa.int32(), pa.string()), text),
    "bytes": Kind(pa.binary(), lambda id: text(id).encode()),
    "large_bytes": Kind(pa.large_binary(), lambda id: text(id).encode()),
    "byte_view": Kind(pa.binary_view(), lambda id: text(id).encode()),
    "two_bytes": Kind(pa.binary(2), lambda id: bytes([id, 255 - id])),
    "day": Kind(pa.date32(), lambda id: START.date() + dt.timedelta(id)),
    "moment": Kind(pa.timestamp("us"), lambda id: START + dt.timedelta(minutes=id)),
    "zoned": Kind(
        pa.timestamp("ms", "UTC"), lambda id: (START + dt.timedelta(hours=id)).replace(tzinfo=dt.UTC)
    ),
    "clock": Kind(pa.time64("us"), lambda id: dt.time(id % 24, id % 60)),
    "span": Kind(pa.duration("us"), lambda id: dt.timedelta(seconds=id)),
}
LIST_TYPES = {
    "list": pa.list_,
    "large_list": pa.large_list,
    "list_view": pa.list_view,
    "large_list_view": pa.large_list_view,
}
NESTED = {
    **{f"{name}_pair": Kind(of(pa.int64()), pair, True) for name, of in LIST_TYPES.items()},
    **{f"{name}_ragged": Kind(of(pa.int64()), ragged) for name, of in LIST_TYPES.items()},
    "fixed_pair": Kind(pa.list_(pa.float32(), 2), pair, True),
    "lists_of_lists": Kind(
        pa.list_(pa.list_(pa.float64())), lambda id: [pair(id), pair(id + 1), [0, id]], True
    ),
    "fixed_of_lists": Kind(pa.list_(pa.large_list(pa.int32()), 2), lambda id: [pair(id), pair(2 * id)], True),
    "lists_of_fixed": Kind(pa.list_(pa.list_(pa.int32(), 2)), lambda id: [pair(id), pair(3 * id)], True),
    "tags": Kind(pa.list_(pa.string()), lambda id: [text(id + at) for at in range(id % 3)]),
    "coded_tags": Kind(pa.list_(pa.dictionary(pa.int32(), pa.string())), lambda id: [text(id), "all"]),
    "record": Kind(
        pa.struct([("n", pa.int64()), ("inner", pa.list_(pa.int64()))]),
        lambda id: {"n": id, "inner": pair(id)},
    ),
    "records": Kind(
        pa.list_(pa.struct([("n", pa.int64())])), lambda id: [{"n": id + at} for at in range(id % 3)]
    ),
    "lookup": Kind(
        pa.map_(pa.string(), pa.list_(pa.int64())), lambda id: [("a", pair(id)), (text(id), [id])]
    ),
}
KINDS = SCALARS | NESTED
KINDS |= {f"{name}_or_null": with_nulls(kind, 4 + at % 3) for at, (name, kind) in enumerate(KINDS.items())}


def table(ids, names):
    return pa.table({"id": pa.array(ids, pa.int64()), **{name: KINDS[name].array(ids) for name in names}})


def kinds_without(*words):
    return [name for name in KINDS if not any(word in name for word in words)]


def pieces(whole, random):
    """Slices of odd lengths, which keep the whole table's buffers and start in the middle of them."""
    start = 0
    while start < len(whole):
        length = random.choice([1, 2, 5, 11, 17])
        yield whole[start : start + length]
        start += length


def padded(names):
    """The rows, after five and before three that a slice is to leave out."""
    return table([*range(100, 105), *range(ROWS), *range(105, 108)], names)


def in_csv(random):
    names = [
        name
        for name in KINDS
        if name.split("_or_null")[0] in ["int64", "f64", "flag", "words", "day", "moment"]
    ]
    Path("parts").mkdir()
    whole = table(range(ROWS), names)
    for at, part in enumerate([whole[:30], whole[30:]]):
        pyarrow.csv.write_csv(part, f"parts/{at}.csv")
    return "parts", names


def in_parquet(random):
    names = kinds_without("fixed_pair_or", "fixed_of_lists_or", "list_view")
    Path("parts").mkdir()
    for at, ids in enumerate([range(30), range(30, ROWS)]):
        pq.write_table(table(ids, names), f"parts/{at}.parquet", row_group_size=random.choice([7, 40]))
    return "parts", names


def in_arrow(open_writer, **options):
    def write(random):
        whole = table(range(ROWS), KINDS)
        with open_writer("t.arrow", whole.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            for piece in pieces(whole, random):
                writer.write(piece)
        return "t.arrow", list(KINDS)

    return write


def in_memory(convert, names, cut):
    def build(random):
        rows = convert(padded(names))[5 : 5 + ROWS] if cut else convert(table(range(ROWS), names))
        if cut == "chunks":
            join = {pa.Table: pa.concat_tables, pd.DataFrame: pd.concat}.get(type(rows))
            parts = list(pieces(rows, random))
            rows = join(parts) if join else pl.concat(parts, rechunk=False)
        return rows, names

    return build


def as_pandas(rows):
    """Scalars stay Arrow arrays, and plain lists become Python's, as in a column of embeddings."""
    frame = rows.to_pandas(types_mapper=pd.ArrowDtype)
    return frame.assign(list_pair=rows["list_pair"].to_pylist())


IN_MEMORY = {
    "pyarrow": (lambda rows: rows, list(KINDS)),
    "pandas": (as_pandas, kinds_without("view", "coded")),
    "polars": (pl.from_arrow, kinds_without("list_view", "wide_money", "lookup")),
}
SOURCES = {
    "csv": in_csv,
    "parquet": in_parquet,
    "arrow file": in_arrow(pa.ipc.new_file, compression="lz4"),
    "arrow stream": in_arrow(pa.ipc.new_stream),
    **{
        f"{library} {cut or 'whole'}": in_memory(convert, names, cut)
        for library, (convert, names) in IN_MEMORY.items()
        for cut in [None, "slice", "chunks"]
    },
}
