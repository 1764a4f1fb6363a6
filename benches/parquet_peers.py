"""Times another library on reading one of our exports into a row-major float32 array.

parquet_peers.py PEER FILE

It prints the median of five passes, after one for the checksum.
"""

import json
import statistics
import sys
import timeit

import numpy as np
import polars as pl
import pyarrow.parquet as pq


def with_pyarrow(path: str) -> list[np.ndarray]:
    table = pq.read_table(path).drop_columns("label")
    if table.num_columns == 1:
        return [chunk.flatten().to_numpy().reshape(len(chunk), -1) for chunk in table[0].chunks]
    return [np.asarray(batch.to_tensor(row_major=True)) for batch in table.to_batches()]


def with_polars(path: str) -> list[np.ndarray]:
    frame = pl.read_parquet(path).drop("label")
    if frame.width == 1:
        return [chunk.to_numpy() for chunk in frame.to_series().get_chunks()]
    return [frame.to_numpy(order="c")]


def main() -> None:
    name, path = sys.argv[1:]
    read = {"pyarrow": with_pyarrow, "Polars": with_polars}[name]
    checksum = sum(float(block.sum(dtype=np.float64)) for block in read(path))
    seconds = statistics.median(timeit.repeat(lambda: read(path), number=1, repeat=5))
    print(json.dumps({"seconds": seconds, "checksum": checksum}))


if __name__ == "__main__":
    main()
