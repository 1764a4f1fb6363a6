"""Installs colfeed in each way that the docs give, outside the checkout, and runs the README's jobs.

release_check.py [wheel] [source] [cargo] [released]

wheel      the wheel in dist/, which `make dist` builds: its tag, and the time to a first batch
source     the source distribution there, and pip's install from git
cargo      the crate, as a command and as a dependency
released   the tests of earlier releases

It checks the last commit. CARGO_TARGET_DIR, if it is set, saves building DataFusion again and again.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from released_tests import check_released_tests
from set_up import CACHE, TORCH_VERSION, environment, libtorch, requirements_in

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
SQL = "sql/wide_no_leak.sql"
INNER_CRATES = ("colfeed-common", "colfeed-tensor", "colfeed-csv", "colfeed-image")
PARTS = ("wheel", "source", "cargo", "released")
MAX_SECONDS_TO_FIRST_BATCH = 60
FIRST_BATCH = f"""import colfeed
batch = next(iter(colfeed.Loader(open("{SQL}").read(), {{"data": "dataset.csv"}}, format="numpy")))
print(batch["features"].shape)"""


def run(*command: str | Path, **variables: str) -> str:
    print("+", *command, file=sys.stderr, flush=True)
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ).stdout


def examples(language: str, page: str = README) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def built(pattern: str) -> Path:
    return next((ROOT / "dist").glob(pattern), None) or sys.exit(f"dist/ has no {pattern}. Run make dist")


def learns(output: str) -> None:
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    if len(losses) < 2 or losses[-1] >= losses[0]:
        sys.exit(f"the loss did not fall:\n{output}")


def exports(colfeed: Path) -> None:
    run(colfeed, "export", SQL, "--table", "data=dataset.csv", "-o", "out.parquet", "--overwrite")
    if run(colfeed, "query", "SELECT count(*) AS n FROM 'out.parquet'", "--format", "csv") != "n\n2000\n":
        sys.exit(f"{colfeed} exported another number of rows")


def works_in_python(*packages: str | Path) -> None:
    """Installs `packages` in the environment `venv`, and runs the README's programs there."""
    run("venv/bin/pip", "install", "--quiet", *packages)
    for program in examples("python"):
        Path("example.py").write_text(program, encoding="utf-8")
        learns(run("venv/bin/python", "example.py"))
    exports(Path("venv/bin/colfeed"))
    print(packages[-1], "works with", run("venv/bin/python", "-c", "import torch; print(torch.__version__)"))
    run("venv/bin/pip", "uninstall", "--quiet", "--yes", "colfeed")


def check_wheel() -> None:
    wheel, tools = (
        built("*.whl"),
        environment(CACHE / "tools", requirements_in(str(ROOT / "scripts/requirements.txt"))),
    )
    report = " ".join(run(tools, "-m", "auditwheel", "show", wheel).split())
    needed = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', report)
    if "manylinux_2_28" not in wheel.name or not needed or int(needed[1]) > 28:
        sys.exit(f"the wheel is not one for manylinux_2_28: {report}")
    start = time.monotonic()
    run(sys.executable, "-m", "venv", "--clear", "venv")
    # With this PATH there is no compiler to fall back on.
    run("venv/bin/pip", "install", "--quiet", "--no-cache-dir", wheel, PATH="venv/bin")
    if (shape := run("venv/bin/python", "-c", FIRST_BATCH, PATH="venv/bin")) != "(100, 1616)\n":
        sys.exit(f"the first batch has the shape {shape}")
    seconds = time.monotonic() - start
    print(f"{seconds:.1f} s from a new environment to a first batch")
    if seconds > MAX_SECONDS_TO_FIRST_BATCH:
        sys.exit(f"that is over {MAX_SECONDS_TO_FIRST_BATCH} s")
    works_in_python(f"torch=={TORCH_VERSION}", wheel)
    works_in_python("--upgrade", "torch", wheel)


def check_source(url: str, commit: str) -> None:
    run(sys.executable, "-m", "venv", "venv")
    for package in (built("colfeed-*.tar.gz"), f"git+{url}@{commit}"):
        works_in_python("--no-cache-dir", "torch", package)


def packaged_crate() -> Path:
    """Packs the crates as for a registry, and unpacks them. Returns the folder of the main one."""
    packages = [argument for name in ("colfeed", *INNER_CRATES) for argument in ("--package", name)]
    run("cargo", "package", "--locked", "--no-verify", "--manifest-path", "checkout/Cargo.toml", *packages)
    folders = {}
    for name in ("colfeed", *INNER_CRATES):
        archives = Path(os.environ["CARGO_TARGET_DIR"], "package").glob(f"{name}-[0-9]*.crate")
        archive = max(archives, key=os.path.getmtime)
        with tarfile.open(archive) as crate:
            crate.extractall("packaged", filter="data")
        folders[name] = Path("packaged", archive.stem).resolve()
    # No registry has this commit's inner crates, so the unpacked ones stand in for them.
    patches = "".join(f'{name}.path = "{folders[name]}"\n' for name in INNER_CRATES)
    manifest = folders["colfeed"] / "Cargo.toml"
    with manifest.open("a", encoding="utf-8") as file:
        file.write(f"\n[patch.crates-io]\n{patches}")
    run("cargo", "update", "--workspace", "--manifest-path", manifest)
    return folders["colfeed"]


def check_cargo(url: str) -> None:
    packaged = packaged_crate()
    install = ["cargo", "install", "--locked", "--force", "--root", "installed"]
    colfeed, with_torch = Path("installed/bin/colfeed"), {"LIBTORCH": str(libtorch())}

    run(*install, "--path", packaged, "--no-default-features")
    if "libtorch" in run("ldd", colfeed):
        sys.exit("the build without the torch feature links libtorch")
    exports(colfeed)
    train = next(line for line in README.splitlines() if line.startswith("colfeed train")).split()[1:]
    for source in (["--path", str(packaged)], ["--git", url, "colfeed"]):
        run(*install, *source, **with_torch)
        learns(run(colfeed, *train))

    Path("dependent/src").mkdir(parents=True)
    needs = examples("toml", (ROOT / "docs/rust.md").read_text(encoding="utf-8"))[0].replace("URL", url)
    # With the same profiles and versions, the dependencies need not be built again.
    profiles = "[profile" + (ROOT / "Cargo.toml").read_text(encoding="utf-8").split("[profile", 1)[1]
    manifest = f'[package]\nname = "dependent"\nedition = "2024"\n\n{needs}\n{profiles}'
    Path("dependent/Cargo.toml").write_text(manifest, encoding="utf-8")
    shutil.copy(ROOT / "Cargo.lock", "dependent")
    shutil.copy(ROOT / "examples/train.rs", "dependent/src/main.rs")
    command = ["cargo", "run", "--release", "--manifest-path", "dependent/Cargo.toml", "dataset.csv"]
    learns(run(*command, **with_torch, LD_LIBRARY_PATH=str(libtorch() / "lib")))


def main() -> None:
    parts = sys.argv[1:] or PARTS
    if not set(parts) <= set(PARTS):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        target = os.path.abspath(os.environ.get("CARGO_TARGET_DIR") or Path(folder, "target"))
        os.environ.update(CARGO_TARGET_DIR=target, COLFEED_CACHE_DIR=f"{folder}/cache")
        os.chdir(folder)
        run("git", "clone", "--quiet", ROOT, "checkout")
        shutil.copytree("checkout/sql", "sql")
        run(sys.executable, "checkout/examples/make_tables.py")
        url = Path(folder, "checkout").as_uri()
        if "wheel" in parts:
            check_wheel()
        if "source" in parts:
            check_source(url, run("git", "-C", "checkout", "rev-parse", "HEAD").strip())
        if "cargo" in parts:
            check_cargo(url)
        if "released" in parts:
            check_released_tests(built("*.whl"))
    print("passed:", *parts)


if __name__ == "__main__":
    main()
