"""Runs the tests of each earlier release against the last commit, to show that released programs still work.

release_check.py calls it. Each release has a patch in tests/released, which says why it is needed.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from set_up import libtorch, requirements_in, seaweedfs, site_packages, torch_environment

ROOT = Path(__file__).resolve().parents[1]
RELEASES = {"0.1.0": "7e21e05"}
# A release's tests, and the files that they read.
RELEASED_PATHS = ["tests", "python/tests", "examples", "sql", "docs"]


def with_tests_of(version: str, folder: Path) -> None:
    """Puts the last commit in `folder`, with the tests of that release in place of its own."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    for path in RELEASED_PATHS:
        shutil.rmtree(folder / path)
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASES[version], *RELEASED_PATHS])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    subprocess.run(["git", "apply", ROOT / f"tests/released/{version}.patch"], cwd=folder, check=True)


def python_with(wheel: Path) -> Path:
    """The Python of a new environment that has `wheel`, and borrows the packages that the tests need.

    The tests look for the `colfeed` command beside their interpreter. The environment of `make test` will not
    do, because it has either no such command or that of a development build.
    """
    lender = torch_environment(requirements_in(str(ROOT / "tests/requirements.txt")))
    python = Path("released-venv/bin/python").absolute()
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", wheel], check=True)
    (site_packages(python) / "borrowed.pth").write_text(f"{site_packages(lender)}\n", encoding="utf-8")
    return python


def check_released_tests(wheel: Path) -> None:
    """The Python tests get `wheel`, and the Rust tests and examples are compiled against today's crate."""
    python = python_with(wheel)
    variables = os.environ | {
        "LIBTORCH": str(libtorch()),
        "COLFEED_TEST_PYTHON": str(python),
        "COLFEED_TEST_WEED": seaweedfs(),
    }
    has_data = Path(os.environ.get("COLFEED_TEST_DATA", "absent"), "housing.data").exists()
    rust = ["cargo", "test", "--locked", "--features", "cluster", "--test", "all", "--examples", "--"]
    for version in RELEASES:
        folder = Path(f"released-{version}")
        with_tests_of(version, folder)
        subprocess.run([python, "-m", "pytest", "--quiet"], cwd=folder, env=variables, check=True)
        subprocess.run(rust + ["--include-ignored"] * has_data, cwd=folder, env=variables, check=True)
