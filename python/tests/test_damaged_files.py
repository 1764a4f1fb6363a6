"""An Arrow or Parquet file with one byte changed never ends the process, and any error names the file."""

import io
import json
import subprocess
import sys
from pathlib import Path

import colfeed
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

TABLE = pa.table(
    {
        "id": range(9),
        "word": pa.array([f"w{id % 3}" for id in range(9)]).dictionary_encode(),
        "pair": [[id, None] for id in range(9)],
    }
)
# It runs in a process of its own, since an abort or a printed panic cannot be seen from inside.
TRY_EACH_BYTE = """
import colfeed, json, pathlib, sys

path = pathlib.Path(sys.argv[1])
whole, errors = path.read_bytes(), []
for at in range(len(whole)):
    for new in {whole[at] ^ 0xFF, 0x7F}:
        path.write_bytes(whole[:at] + bytes([new]) + whole[at + 1 :])
        try:
            colfeed.query("SELECT * FROM t", {"t": path}, threads=1).to_arrow()
        except colfeed.Error as error:
            errors.append(str(error))
print(json.dumps(errors))
"""


def arrow(open_writer, compression=None):
    sink = io.BytesIO()
    with open_writer(sink, TABLE.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write(TABLE)
    return sink.getvalue()


def parquet(**options):
    sink = io.BytesIO()
    pq.write_table(TABLE, sink, store_schema=False, **options)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lz4.arrow", arrow(pa.ipc.new_file, "lz4")),
        ("plain.arrows", arrow(pa.ipc.new_stream)),
        ("plain.parquet", parquet(compression="none")),
    ],
    ids=["file", "stream", "parquet"],
)
def test_no_changed_byte_aborts_panics_or_hides_the_file(name, content):
    Path(name).write_bytes(content)
    done = subprocess.run([sys.executable, "-c", TRY_EACH_BYTE, name], capture_output=True, text=True)
    assert (done.returncode, done.stderr[-2000:]) == (0, "")
    errors = json.loads(done.stdout)
    assert len(errors) > 200
    assert {error for error in errors if name not in error} == set()


def test_a_page_that_fails_its_checksum_is_an_error():
    whole = parquet(
        compression="none", use_dictionary=False, write_page_checksum=True, write_statistics=False
    )
    Path("t.parquet").write_bytes(whole.replace((7).to_bytes(8, "little"), (6).to_bytes(8, "little"), 1))
    with pytest.raises(colfeed.DataError, match="t.parquet: the file is damaged.*checksum"):
        colfeed.query("SELECT id FROM 't.parquet'").to_arrow()
