"""Runs the tests of each earlier release against the last commit, to show that released programs still work.

release_check.py calls it. A test may fail only if tests/released.txt says why that is no break.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from set_up import libtorch, requirements_in, seaweedfs, torch_environment

ROOT = Path(__file__).resolve().parents[1]
RELEASES = {"0.1.0": "7e21e05"}
# A release's tests, and the files that they read.
RELEASED_PATHS = ["tests", "python/tests", "examples", "sql", "docs"]


def with_tests_of(commit: str, folder: Path) -> None:
    """Puts the last commit in `folder`, with the tests of `commit` in place of its own."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    for path in RELEASED_PATHS:
        shutil.rmtree(folder / path)
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, *RELEASED_PATHS])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def outcomes(command: list[str | Path], pattern: str, folder: Path, **variables: str) -> dict[str, bool]:
    """Whether each test passed. `pattern` finds a test's name and outcome in the command's output."""
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    print(done.stdout, file=sys.stderr)
    found = re.finditer(pattern, done.stdout, re.MULTILINE)
    passed = {test["name"]: test["outcome"] in ("ok", "PASSED") for test in found}
    if not passed or (done.returncode != 0 and all(passed.values())):
        sys.exit(f"{command[0]} could not run the released tests")
    return passed


def check_released_tests(wheel: Path) -> None:
    python = torch_environment(requirements_in(str(ROOT / "tests/requirements.txt")))
    package = Path("wheel-alone").resolve()
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-deps", "--target", package, wheel], check=True
    )
    data = Path(os.environ.get("COLFEED_TEST_DATA", "absent"))
    for version, commit in RELEASES.items():
        folder = Path(f"released-{version}")
        with_tests_of(commit, folder)
        rust: list[str | Path] = [
            "cargo",
            "test",
            "--locked",
            "--features",
            "cluster",
            "--test",
            "all",
            "--examples",
        ]
        if (data / "housing.data").exists():
            rust += ["--", "--include-ignored"]
        in_rust = r"^test (?P<name>\S+) \.\.\. (?P<outcome>ok|FAILED)"
        passed = outcomes(rust, in_rust, folder, LIBTORCH=str(libtorch()), COLFEED_TEST_PYTHON=str(python))
        in_python = r"^(?P<outcome>PASSED|FAILED|ERROR) python/tests/(?P<name>.+?)( - .*)?$"
        pytest: list[str | Path] = [python, "-m", "pytest", "--quiet", "-rpfE"]
        passed |= outcomes(pytest, in_python, folder, PYTHONPATH=str(package), COLFEED_TEST_WEED=seaweedfs())
        lines = requirements_in(str(ROOT / "tests/released.txt"))
        excused = {line.removeprefix(f"{version} ") for line in lines if line.startswith(f"{version} ")}
        failed = {name for name, has_passed in passed.items() if not has_passed}
        print(f"{version}: {len(passed) - len(failed)} tests pass, and {len(failed & excused)} are excused")
        if unexpected := failed - excused:
            sys.exit(f"these tests of {version} fail: {', '.join(sorted(unexpected))}")
