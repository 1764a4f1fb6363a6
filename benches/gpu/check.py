"""Checks and times the CUDA paths. `make gpu-kit` packs it with all that it needs but PyTorch 2.11 and numpy.

PyPI's PyTorch 2.11 is built for CUDA 13, which needs NVIDIA's driver 580 or later.

Each probe is a process that gets FILE DEVICE TRANSFER BATCHES, and prints JSON lines. At a "pause" it
waits for a line, while its memory is measured. Its last line says whether "kept" and "dropped" batches
equalled the CPU's, and has the seconds of a shuffled, cached epoch: "read" with a step that only adds
up the batch, "fed" with a training step, and "alone" with that step on a batch that is there already.

After those, each case of cases.py is run in a process of its own.
"""

import argparse
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
TRANSFERS = ["copy", "mapped", "resident"]
# Pools and allocators move by a few buffers. A leak of one batch in a hundred is more than this.
MOST_GROWTH_MB = 64


def write_table(path: Path, rows: int) -> None:
    """Integers of one to six digits. Each row has its number in its first four columns."""
    draw = random.Random(7)
    tails = [",".join(str(int(10 ** draw.uniform(0, 6))) for _ in range(1619)) for _ in range(997)]
    with path.open("w") as out:
        print(*(f"Col{column}" for column in range(1, 1624)), sep=",", file=out)
        for row in range(rows):
            print(*[row] * 4, tails[row % len(tails)], sep=",", file=out)


def megabytes(process: int, device: str) -> tuple[float, float]:
    """On the device, and in the process. Pinned memory is always resident, so the second has it."""
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info(device)
    resident_pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    return (total - free) / 1e6, resident_pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def probe(command: list[Any], device: str) -> dict[str, Any]:
    result, sizes = {}, []
    with subprocess.Popen(list(map(str, command)), stdin=PIPE, stdout=PIPE, text=True) as child:
        for line in child.stdout or ():
            if "pause" in (result := json.loads(line)):
                sizes.append(megabytes(child.pid, device))
                print(file=child.stdin, flush=True)
    if child.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed")
    for at, name in enumerate(["device", "host"] if sizes else []):
        result[name] = max(
            after[at] - before[at] for before, after in zip(sizes[::2], sizes[1::2], strict=True)
        )
    return result


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def transfers(rust: Path, path: Path, device: str, batches: int) -> bool:
    """Returns whether every check passed."""
    python: list[Any] = [sys.executable, HERE / "probe.py"]
    cases = [
        (name, start, how) for name, start in [("Rust", [rust]), ("Python", python)] for how in TRANSFERS
    ]
    row(
        "From",
        "Transfer",
        "Kept",
        "Dropped",
        "Growth on device, host, MB",
        "Epoch, s",
        "Training, s",
        "Waiting",
    )
    row(*["---"] * 8)
    passed = True
    for name, start, how in [*cases, ("Python", python, "DataLoader")]:
        found, checks = probe([*start, path, device, how, batches], device), ["", "", ""]
        if how in TRANSFERS:
            passed &= (
                found["kept"] and found["dropped"] and max(found["device"], found["host"]) < MOST_GROWTH_MB
            )
            checks = ["equal" if found[check] else "WRONG" for check in ("kept", "dropped")]
            checks.append(f"{found['device']:.0f}, {found['host']:.0f}")
        waiting = max(0, 1 - found["alone"] / found["fed"])
        row(name, how, *checks, f"{found['read']:.4f}", f"{found['fed']:.3f}", f"{waiting:.1%}")
    return passed


def cases(rust: Path, path: Path, device: str) -> bool:
    """Returns whether none failed. A case exits with 77 if this machine cannot run it."""
    python: list[Any] = [sys.executable, HERE / "cases.py"]
    names = subprocess.run(python, stdout=PIPE, text=True, check=True).stdout.split()
    commands = {name: [*python, name, path, device] for name in names}
    commands["rust_seeds_first"] = [rust, path, "seeded", device]
    if device != "cpu" and torch.cuda.device_count() > 1:
        commands["rust_on_a_second_gpu"] = [rust, path, "alone-on", "cuda:1"]
    print("\n| Case | Result |\n|---|---|")
    statuses = []
    for name, command in commands.items():
        statuses.append(subprocess.run(command).returncode)
        row(name.replace("_", " "), {0: "passed", 77: "cannot run here"}.get(statuses[-1], "FAILED"))
    return set(statuses) <= {0, 77}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--probe", type=Path, default=HERE / "gpu_probe", help="probe.rs, built")
    parser.add_argument("--rehearse", action="store_true", help="a small run on the CPU, to try the script")
    args = parser.parse_args()
    device, rows, batches = ("cpu", 200, 8) if args.rehearse else ("cuda:0", 30_000, 10_000)
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(
            f"nothing was checked: torch {torch.__version__} finds no CUDA GPU. CUDA 13 needs driver 580"
        )
    if not importlib.util.find_spec("numpy"):
        sys.exit("nothing was checked: colfeed needs numpy. Run pip install numpy")
    print(f"{'the CPU' if args.rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    libraries = [str(Path(torch.__file__).with_name("lib")), os.environ.get("LD_LIBRARY_PATH", "")]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(COLFEED_CACHE_DIR=folder, LD_LIBRARY_PATH=":".join(filter(None, libraries)))
        path = Path(folder, "wide.csv")
        write_table(path, rows)
        passed = transfers(args.probe, path, device, batches)
        passed &= cases(args.probe, path, device)
        print("\n| Threads | Scan, s |\n|---|---|")
        for threads in (1, 2, 4, 8, 16):
            row(threads, f"{probe([args.probe, path, threads], 'cpu')['scan']:.3f}")
    sys.exit(None if passed else "a check failed")


if __name__ == "__main__":
    main()
