"""Times the Python package as `colfeed bench` times the library: one JSON line for each epoch.

python_epochs.py SQL FILE EPOCHS [shuffle]
"""

import json
import sys
import time

import colfeed

import torch  # noqa: F401  Imported before the clock starts, as libtorch is loaded for the command.


def main() -> None:
    sql, path, epochs, *shuffle = sys.argv[1:]
    start = time.perf_counter()
    loader = colfeed.Loader(sql, {"data": path}, batch_size=100, shuffle=bool(shuffle))
    for _ in range(int(epochs)):
        rows = sum(len(batch["features"]) for batch in loader)
        print(json.dumps({"seconds": time.perf_counter() - start, "rows": rows}))
        start = time.perf_counter()


if __name__ == "__main__":
    main()
