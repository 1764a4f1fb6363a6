"""Fetches what the Makefile needs into the user's cache folder.

set_up.py libtorch              finds or installs libtorch, and tells cargo where it is
set_up.py python REQUIREMENTS   installs a requirements file beside torch, and prints the Python that has it
set_up.py tools REQUIREMENTS    the same, in an environment that has no torch
set_up.py seaweedfs             prints the path of an S3 server for the tests, or nothing if there is none
"""

import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

# The one release that the tch in Cargo.lock builds against.
TORCH_VERSION = "2.11.0"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colfeed-build"
CARGO_CONFIG = Path(__file__).resolve().parents[1] / ".cargo" / "config.toml"
# A requirement that ends with this is installed without those of its own.
NO_DEPENDENCIES = "  # no-deps"
HEADING = "# Written by scripts/set_up.py, so that cargo finds libtorch.\n"


def environment(folder: Path, requirements: list[str]) -> Path:
    """The Python of a virtual environment in `folder` that has `requirements`."""
    python = folder / "bin" / "python"
    installed = folder / ("installed-" + hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:16])
    if not installed.exists():
        print(f"Installing {', '.join(requirements)} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True, stdout=sys.stderr)
        alone = [
            line.removesuffix(NO_DEPENDENCIES) for line in requirements if line.endswith(NO_DEPENDENCIES)
        ]
        others = [line for line in requirements if not line.endswith(NO_DEPENDENCIES)]
        for arguments in [others, ["--no-deps", *alone]] if alone else [others]:
            subprocess.run(
                [python, "-m", "pip", "install", "--quiet", *arguments], check=True, stdout=sys.stderr
            )
        installed.touch()
    return python


def torch_environment(requirements: list[str]) -> Path:
    return environment(CACHE / f"torch-{TORCH_VERSION}", [f"torch=={TORCH_VERSION}", *requirements])


def site_packages(python: Path) -> Path:
    return next(python.parents[1].glob("lib/python*/site-packages"))


def requirements_in(file: str) -> list[str]:
    lines = Path(file).read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def own_torch() -> Path | None:
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    folder = Path(str(torch.locate_file("torch")))
    fits = torch.version.split("+")[0] == TORCH_VERSION and (folder / "include" / "ATen").is_dir()
    return folder if fits else None


def libtorch() -> Path:
    given = Path(os.environ["LIBTORCH"]).resolve() if "LIBTORCH" in os.environ else None
    found = given or own_torch()
    return found or site_packages(torch_environment([])) / "torch"


def set_up_libtorch() -> None:
    folder = libtorch()
    setting = f"[env]\nLIBTORCH = {json.dumps(str(folder), ensure_ascii=False)}\n"
    old = CARGO_CONFIG.read_text(encoding="utf-8") if CARGO_CONFIG.exists() else HEADING
    if old.startswith(HEADING):
        CARGO_CONFIG.parent.mkdir(exist_ok=True)
        CARGO_CONFIG.write_text(HEADING + setting, encoding="utf-8")
    elif "LIBTORCH" not in old:
        sys.exit(f"{CARGO_CONFIG} is your own, so it was left alone. Add this to it:\n{setting}")


def seaweedfs() -> str:
    own = CACHE / "seaweedfs" / "bin" / "weed"
    if not own.exists() and not shutil.which("weed") and shutil.which("micromamba"):
        install = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(own.parents[1])]
        subprocess.run([*install, "--channel", "conda-forge", "seaweedfs"], check=True, stdout=sys.stderr)
    return str(own) if own.exists() else shutil.which("weed") or ""


def main() -> None:
    match sys.argv[1:]:
        case ["libtorch"]:
            set_up_libtorch()
        case ["seaweedfs"]:
            print(seaweedfs())
        case ["python", requirements]:
            print(torch_environment(requirements_in(requirements)))
        case ["tools", requirements]:
            print(environment(CACHE / "tools", requirements_in(requirements)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
