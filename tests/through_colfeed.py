"""For scripts whose arguments are the colfeed binary and the folder of public data sets."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

COLFEED, FOLDER = sys.argv[1], Path(sys.argv[2])


def result(query, **tables):
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "out.parquet"
        bindings = [f"--table={name}={path}" for name, path in tables.items()]
        subprocess.run([COLFEED, "export", query, "-o", out, *bindings], check=True, cwd=FOLDER)
        return pq.read_table(out)
