"""Installs colfeed in each way that the docs give, outside the checkout, and runs the README's jobs.

release_check.py [python] [cargo]

It checks the last commit. CARGO_TARGET_DIR, if it is set, saves building DataFusion again and again.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from set_up import TORCH_VERSION, libtorch

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
SQL = "sql/wide_no_leak.sql"
INNER_CRATES = ("colfeed-common", "colfeed-tensor", "colfeed-csv", "colfeed-image")


def run(*command: str | Path, **variables: str) -> str:
    print("+", *command, file=sys.stderr, flush=True)
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ).stdout


def example(language: str, page: str = README) -> str:
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)[0]


def learns(output: str) -> None:
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    if len(losses) < 2 or losses[-1] >= losses[0]:
        sys.exit(f"the loss did not fall:\n{output}")


def exports(colfeed: Path) -> None:
    run(colfeed, "export", SQL, "--table", "data=dataset.csv", "-o", "out.parquet", "--overwrite")
    if run(colfeed, "query", "SELECT count(*) AS n FROM 'out.parquet'", "--format", "csv") != "n\n2000\n":
        sys.exit(f"{colfeed} exported another number of rows")


def check_python(url: str, commit: str) -> None:
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "wheels", "./checkout")
    Path("example.py").write_text(example("python"), encoding="utf-8")
    for torch in (f"torch=={TORCH_VERSION}", "torch"):
        run(sys.executable, "-m", "venv", "--clear", "venv")
        for package in (next(Path("wheels").glob("*-abi3-*.whl")), f"git+{url}@{commit}"):
            run("venv/bin/pip", "install", "--quiet", torch, package)
            learns(run("venv/bin/python", "example.py"))
            exports(Path("venv/bin/colfeed"))
            print(
                package, "works with", run("venv/bin/python", "-c", "import torch; print(torch.__version__)")
            )
            run("venv/bin/pip", "uninstall", "--quiet", "--yes", "colfeed")
    shutil.rmtree("venv")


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
    needs = example("toml", (ROOT / "docs/loader.md").read_text(encoding="utf-8")).replace("URL", url)
    # With the same profiles and versions, the dependencies need not be built again.
    profiles = "[profile" + (ROOT / "Cargo.toml").read_text(encoding="utf-8").split("[profile", 1)[1]
    manifest = f'[package]\nname = "dependent"\nedition = "2024"\n\n{needs}\n{profiles}'
    Path("dependent/Cargo.toml").write_text(manifest, encoding="utf-8")
    shutil.copy(ROOT / "Cargo.lock", "dependent")
    shutil.copy(ROOT / "examples/train.rs", "dependent/src/main.rs")
    command = ["cargo", "run", "--release", "--manifest-path", "dependent/Cargo.toml", "dataset.csv"]
    learns(run(*command, **with_torch, LD_LIBRARY_PATH=str(libtorch() / "lib")))


def write_dataset() -> None:
    """Col29 is a class from 0 to 3, which lifts a quarter of the other columns."""
    lines = [[f"Col{column}" for column in range(1, 1624)]]
    for row in range(2000):
        lines.append(
            [str(row * column % 7 / 100 + (column % 4 == row % 4) / 10)[:5] for column in range(1, 1624)]
        )
        lines[-1][28] = str(row % 4)
    Path("dataset.csv").write_text("".join(",".join(line) + "\n" for line in lines), encoding="utf-8")


def main() -> None:
    parts = sys.argv[1:] or ["python", "cargo"]
    if not set(parts) <= {"python", "cargo"}:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        target = os.path.abspath(os.environ.get("CARGO_TARGET_DIR") or Path(folder, "target"))
        os.environ.update(CARGO_TARGET_DIR=target, COLFEED_CACHE_DIR=f"{folder}/cache")
        os.chdir(folder)
        run("git", "clone", "--quiet", ROOT, "checkout")
        shutil.copytree("checkout/sql", "sql")
        write_dataset()
        url = Path(folder, "checkout").as_uri()
        if "python" in parts:
            check_python(url, run("git", "-C", "checkout", "rev-parse", "HEAD").strip())
        if "cargo" in parts:
            check_cargo(url)
    print("every install works")


if __name__ == "__main__":
    main()
