"""Runs the examples of each page of the manual, in order and in one folder.

A `text` block is what the block before it prints, with ... for anything. A `csv NAME` block is a table,
and a Python block whose first line names a file is saved under that name.
"""

import doctest
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import colfeed
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, free_ports, python, write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNABLE = [page for page in PAGES if re.search("```(python|sql|sh\ncolfeed (?!train))", page.read_text())]
# These install or build, or need a cloud's own tools. tests/all/manual.rs runs those that train.
NOT_RUN = ("pip install", "make ", "eval ", "colfeed train")
END = "--- the end of a block ---"


def blocks_of(page):
    return re.findall(r"^```(\w+) ?(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("samples")
    python(ROOT / "examples/make_tables.py", "--photos", cwd=folder)
    shutil.copytree(ROOT / "sql", folder / "sql")
    for name in ("train", "val"):
        shutil.copytree(folder / "photos", folder / name)
    (folder / "train.csv").write_text("file,breed\nsea/0.jpg,1\n")
    cells = [{"bytes": (folder / "photos/sea/0.jpg").read_bytes(), "path": "0.jpg"}]
    pq.write_table(pa.table({"image": cells, "label": [0]}), folder / "train.parquet")
    # A folder of the model's name is taken in place of a download.
    model, words = (
        folder / "distilbert/distilbert-base-uncased",
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dull"],
    )
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(model)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(model)
    return folder


def as_python(language, body, tables):
    """A program that does what the block does, or None if the block is not one to run."""
    if language == "python" and (file := re.match(r"# (\w+\.py)\n", body)):
        return f"open({file[1]!r}, 'w').write({body!r})"
    if language == "sh" and not body.startswith(NOT_RUN):
        return f"import subprocess; subprocess.run(['bash', '-ec', {body!r}], check=True)"
    if language == "sql":
        return f"import colfeed; assert len(colfeed.query({body!r}, {tables!r}).to_arrow()) > 0"
    return body if language == "python" else None


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_shows(page, samples, request, monkeypatch):
    shutil.copytree(samples, ".", dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    scheduler, master = free_ports(2)
    # Each service gets a free port on loopback.
    local = {
        "50050": str(scheduler),
        "torchrun": f"torchrun --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {master}",
    }
    if "s3://my-bucket" in page.read_text():
        local["s3://my-bucket"] = request.getfixturevalue("bucket").url
    programs, shown, tables, last_language = [], {}, {"data": "dataset.csv"}, None
    for language, name, body in blocks_of(page):
        for written, own in local.items():
            body = body.replace(written, own)
        if language == "csv" and name:
            tables[name] = write(f"{name}.csv", body)
        elif language == "csv":
            assert Path("customers.csv").read_text().startswith(body)
        elif language == "text" and last_language != "sql":
            shown[len(programs) - 1] = body
        elif program := as_python(language, body, tables):
            programs.append(program)
        last_language = language
    write("page.py", "".join(f"{program}\nprint({END!r})\n" for program in programs))
    with open("out", "w") as out, open("errors", "w") as errors:
        job = subprocess.Popen(
            [sys.executable, "-u", "page.py"], stdout=out, stderr=errors, start_new_session=True
        )
        try:
            job.wait()
        finally:
            # A page may have started services in the background.
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 0, Path("errors").read_text()
    assert not re.search(r"ColfeedWarning: (?!using )|^warning: ", Path("errors").read_text(), re.MULTILINE)
    printed = Path("out").read_text().split(END + "\n")
    for at, text in shown.items():
        assert doctest.OutputChecker().check_output(text, printed[at], doctest.ELLIPSIS), printed[at]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_table_of_settings_has_each_argument_and_flag():
    page = (ROOT / "docs/settings.md").read_text()
    for function in (colfeed.Loader.__init__, colfeed.export, colfeed.query):
        assert [name for name in function.__kwdefaults__ if f"{name}=" not in page] == []
    usage = python("-m", "colfeed", "bench", "--help") + python("-m", "colfeed", "export", "--help")
    flags = set(re.findall(r"^ +(--[a-z-]+)", usage, re.MULTILINE))
    assert flags - set(re.findall(r"--[a-z-]+", page)) == {"--epochs", "--checksum", "--json"}
