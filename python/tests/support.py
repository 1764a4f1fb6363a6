import socket
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path

import colfeed

ROOT = Path(__file__).parents[2]
COLFEED = Path(sys.executable).with_name("colfeed")


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    # A loader refuses a file that is written again under it.
    if not Path(name).exists() or Path(name).read_text() != text:
        Path(name).write_text(text)
    return name


def counting(rows, name="t.csv", start=0):
    return write(name, "id,a,b\n" + "".join(f"{n},{2 * n},{n % 7}\n" for n in range(start, start + rows)))


def counter(rows, **settings):
    return colfeed.Loader("SELECT id, tensor(a, b) AS features FROM t", {"t": counting(rows)}, **settings)


def batches(loader):
    return [batch["id"].tolist() for batch in loader]


def ids(loader):
    return [id for batch in batches(loader) for id in batch]


def wide_table(rows):
    lines = [[f"Col{column}" for column in range(1, 1624)]]
    lines += [[str((row * column + row // 3) % 11 % 2) for column in range(1, 1624)] for row in range(rows)]
    return write("dataset.csv", "".join(",".join(line) + "\n" for line in lines))


def python(*args, **options):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in sockets]


def command(*args, status=0, **options):
    done = subprocess.run([COLFEED, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


@contextmanager
def running(*args, **options):
    with subprocess.Popen(list(map(str, args)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    """The test's own time limit ends it."""
    while not (found := condition()):
        time.sleep(0.01)
    return found


def rows_of(sql, tables=None):
    return colfeed.query(sql, tables).to_arrow().to_pylist()


def torchrun(processes, *args):
    """The arguments for Python."""
    (port,) = free_ports(1)
    flags = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", *flags, "--local-addr=127.0.0.1", *map(str, args)]


def table_of(sql, tables=None, **options):
    return colfeed.query(sql, tables, **options).to_arrow()


def bytes_read(work):
    """How many bytes the process reads from files while `work` runs."""

    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    work()
    return so_far() - before


def read_with_warnings(sql):
    """The rows as tuples, and the text of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = [tuple(row.values()) for row in rows_of(sql)]
    return rows, [str(warning.message) for warning in caught]


def as_windows_saves_it(text, encoding="utf-8-sig"):
    return text.replace("\n", "\r\n").encode(encoding)
