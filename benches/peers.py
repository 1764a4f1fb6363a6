"""Times another library on colfeed's job: a CSV file to row-major float32 batches.

peers.py PEER FILE RUNS

It prints one JSON line. Each peer is told the column types, may end a chunk with a short batch,
and has been imported before its clock starts. With 0 runs, it makes one pass for the checksum.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from workloads import BUCKETS, Workload

# Features and labels, for any number of rows.
Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


def arrow_blocks(batches: Iterable[Any], job: Workload) -> Blocks:
    features = job.feature_names
    return (
        (np.asarray(batch.select(features).to_tensor(row_major=True)), batch[job.label].to_numpy())
        for batch in batches
    )


def with_polars(polars: Any, job: Workload) -> Blocks:
    # Its streaming engine is faster on these files than read_csv.
    scan = polars.scan_csv(job.path, schema={name: polars.Float32 for name in job.names})
    features = job.feature_names
    for frame in scan.select(job.used_names).collect_batches():
        yield frame.select(features).to_numpy(order="c"), frame.get_column(job.label).to_numpy()


def with_pyarrow(csv: Any, job: Workload) -> Blocks:
    types = csv.ConvertOptions(
        include_columns=job.used_names, column_types={name: "float32" for name in job.used_names}
    )
    # With the default block of 1 MB, wide rows make its chunks too short.
    return arrow_blocks(
        csv.read_csv(job.path, csv.ReadOptions(block_size=2**24), None, types).to_batches(), job
    )


def with_duckdb(duckdb: Any, job: Workload) -> Blocks:
    table = duckdb.read_csv(
        str(job.path), header=True, auto_detect=False, columns={name: "FLOAT" for name in job.names}
    )
    return arrow_blocks(table.select(*job.used_names).to_arrow_reader(2048), job)


def with_datafusion(datafusion: Any, job: Workload) -> Blocks:
    import pyarrow

    schema = pyarrow.schema({name: pyarrow.float32() for name in job.names})
    frame = datafusion.SessionContext().read_csv(job.path, schema=schema)
    stream = frame.select(*(f'"{name}"' for name in job.used_names)).execute_stream()
    return arrow_blocks((batch.to_pyarrow() for batch in stream), job)


def with_pandas(pandas: Any, job: Workload) -> Blocks:
    frame = pandas.read_csv(job.path, dtype="float32", usecols=job.used_names)
    yield frame[job.feature_names].to_numpy(), frame[job.label].to_numpy()


def with_numpy(numpy: Any, job: Workload) -> Blocks:
    cells = numpy.loadtxt(job.path, "float32", delimiter=",", skiprows=1)
    yield cells[:, job.features], cells[:, job.names.index(job.label)]


def with_tensorflow(tf: Any, job: Workload) -> Blocks:
    def parse(lines: Any) -> tuple[Any, Any]:
        cells = tf.io.decode_csv(lines, [0.0 for _ in job.names])
        return tf.stack(cells[job.features], 1), cells[job.names.index(job.label)]

    # Lines are batched before they are parsed, which is tf.data's fast way.
    batched = tf.data.TextLineDataset(str(job.path)).skip(1).batch(job.batch_size)
    return batched.map(parse, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


# Each with the module that it is given.
PEERS: dict[str, tuple[str, Callable[[Any, Workload], Blocks]]] = {
    "Polars": ("polars", with_polars),
    "pyarrow": ("pyarrow.csv", with_pyarrow),
    "DuckDB": ("duckdb", with_duckdb),
    "DataFusion": ("datafusion", with_datafusion),
    "pandas": ("pandas", with_pandas),
    "numpy": ("numpy", with_numpy),
    "tf.data": ("tensorflow", with_tensorflow),
}


def hashing_with_polars(polars: Any, job: Workload) -> Blocks:
    texts = job.names[job.texts]
    schema = {name: polars.String if name in texts else polars.Float32 for name in job.names}
    scan = polars.scan_csv(job.path, schema=schema).with_columns(polars.col(texts).hash() % BUCKETS)
    for frame in scan.collect_batches():
        frame.select(texts).to_numpy(order="c")
        yield frame.select(job.feature_names).to_numpy(order="c"), frame.get_column(job.label).to_numpy()


def hashing_with_duckdb(duckdb: Any, job: Workload) -> Blocks:
    texts = job.names[job.texts]
    columns = {name: "VARCHAR" if name in texts else "FLOAT" for name in job.names}
    table = duckdb.read_csv(str(job.path), header=True, auto_detect=False, columns=columns)
    hashed = [f"hash({name}) % {BUCKETS} AS {name}" for name in texts]
    for batch in table.select(", ".join(job.used_names + hashed)).to_arrow_reader(32_768):
        batch.select(texts).to_tensor(row_major=True)
        yield from arrow_blocks([batch], job)


def not_hashing_with_pyarrow(csv: Any, job: Workload) -> Blocks:
    """It has no function to hash text, so it only reads it."""
    types = {name: "string" if name in job.names[job.texts] else "float32" for name in job.names}
    table = csv.read_csv(job.path, convert_options=csv.ConvertOptions(column_types=types))
    return arrow_blocks(table.to_batches(), job)


def peers_for(job: Workload) -> dict[str, tuple[str, Callable[[Any, Workload], Blocks]]]:
    if not job.names[job.texts]:
        return PEERS
    return {
        "Polars": ("polars", hashing_with_polars),
        "pyarrow": ("pyarrow.csv", not_hashing_with_pyarrow),
        "DuckDB": ("duckdb", hashing_with_duckdb),
    }


def one_pass(blocks: Callable[[], Blocks], batch_size: int, add_up: bool) -> dict[str, float]:
    start = time.perf_counter()
    first, rows, checksum, adding = 0.0, 0, 0.0, 0.0
    for features, labels in blocks():
        for at in range(0, len(labels), batch_size):
            batch = np.ascontiguousarray(features[at : at + batch_size])
            ready = time.perf_counter()
            first, rows = first or ready - start, rows + len(batch)
            if add_up:
                checksum += float(np.sum(batch, dtype=np.float64))
                adding += time.perf_counter() - ready
    return {
        "seconds": time.perf_counter() - start - adding,
        "first_batch_seconds": first,
        "rows": rows,
        "checksum": checksum,
    }


def main() -> None:
    name, path, runs = sys.argv[1:]
    job = Workload.at(Path(path))
    module_name, peer = peers_for(job)[name]
    module = importlib.import_module(module_name)
    print(
        json.dumps(
            [
                one_pass(lambda: peer(module, job), job.batch_size, runs == "0")
                for _ in range(max(int(runs), 1))
            ]
        )
    )


if __name__ == "__main__":
    main()
