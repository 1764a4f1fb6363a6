"""How colfeed's threads end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import counting

# Each program ends one kind of thread as soon as it can. Planning fails at once with `threads=0`.
PROGRAMS = {
    "planning": "with contextlib.suppress(colfeed.SettingError): colfeed.query('SELECT 1', threads=0)",
    "collecting": "colfeed.query('SELECT 1').to_arrow()",
    "streaming": "pyarrow.table(colfeed.query('SELECT 1'))",
    "spilling": """
        query = colfeed.query("SELECT id FROM 't.csv' ORDER BY b", memory_limit=100_000)
        query.to_arrow()
        assert os.listdir("spills"), "the sort did not spill"
    """,
}


@pytest.fixture(scope="module")
def watched_detach(tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / "watched_detach.so"
    source = Path(__file__).with_name("watched_detach.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl", "-pthread"], check=True)
    return library


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_no_thread_ends_while_it_is_being_detached(program, watched_detach):
    counting(8000)
    os.mkdir("spills")
    script = f"""
import colfeed, contextlib, os, pyarrow
colfeed._source.MAX_BATCH_ROWS = 500
for _ in range(5):
    {program}
"""
    environment = os.environ | {"LD_PRELOAD": str(watched_detach), "TMPDIR": os.path.abspath("spills")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stderr.splitlines()) == {"thread stayed"}
