"""`Loader(map=...)`, and the example that fine-tunes a text model through it."""

import pickle
import random
import threading
import time
from pathlib import Path

import colfeed
import pytest
from safetensors.torch import load_file
from support import ROOT, batches, counter, python, write
from torchdata.stateful_dataloader import StatefulDataLoader

import torch


def unevenly(batch):
    time.sleep(random.random() / 300)
    return batch["id"].tolist()


@pytest.mark.parametrize(
    "settings", [{}, {"shuffle": True}, {"shuffle_window": 30, "rank": 1, "world_size": 2}]
)
def test_results_and_states_are_those_of_a_plain_loader(settings):
    plain, mapped = (counter(200, batch_size=7, threads=4, map=own, **settings) for own in (None, unevenly))
    for _ in range(2):
        for batch, result in zip(plain, mapped, strict=True):
            assert result == batch["id"].tolist()
            assert mapped.state_dict() == plain.state_dict()
            assert mapped.stats.rows == plain.stats.rows
        assert mapped.state_dict() == plain.state_dict()


def test_a_resumed_or_pickled_loader_goes_on_at_the_next_row():
    expected = batches(counter(100, batch_size=7, shuffle=True))
    loader, resumed = (counter(100, batch_size=7, shuffle=True, map=unevenly) for _ in range(2))
    for at, _ in enumerate(loader):
        if at == 12:
            break
    resumed.load_state_dict(loader.state_dict())
    assert list(pickle.loads(pickle.dumps(resumed))) == list(resumed) == expected[13:]


def test_it_runs_ahead_but_not_without_bound_or_after_the_loop():
    seen, is_ahead = [], threading.Event()

    def note(batch):
        seen.append(batch)
        if len(seen) == 3:
            is_ahead.set()

    results = iter(counter(1000, batch_size=5, threads=2, map=note))
    assert next(results) is None
    is_ahead.wait()
    results.close()
    assert len(seen) <= 4
    assert not [own for own in threading.enumerate() if own.name.startswith("colfeed-map")]


def test_errors_keep_their_type_and_their_place():
    def failing(batch):
        return batch["id"][0] if batch["id"][0] < 30 else {}["mine"]

    loader, got = counter(100, batch_size=10, map=failing), []
    with pytest.raises(KeyError, match="mine"):
        got.extend(loader)
    assert (got, loader.state_dict()["position"]) == ([0, 10, 20], 30)

    sql = "SELECT value AS id, 1 / (value - 20000) AS x FROM range(30000)"
    counts = []
    for function in (None, len):
        with pytest.raises(colfeed.Error, match="zero"):
            (got := []).extend(colfeed.Loader(sql, batch_size=1024, map=function))
        counts.append(len(got))
    assert min(counts) > 0


def test_another_pass_ends_one_that_is_ahead():
    loader = counter(100, batch_size=10, map=unevenly)
    first = iter(loader)
    next(first)
    loader.set_epoch(5)
    with pytest.raises(colfeed.SettingError, match="ended by"):
        next(first)
    assert len(list(loader)) == 10


def test_stateful_dataloader_works_alone_and_points_to_map_with_workers():
    def stateful(workers):
        return StatefulDataLoader(
            counter(50, batch_size=7, shuffle=True), batch_size=None, num_workers=workers
        )

    loader, resumed = stateful(0), stateful(0)
    rest = iter(loader)
    next(rest)
    resumed.load_state_dict(loader.state_dict())
    assert batches(resumed) == batches(rest)
    with pytest.raises(colfeed.SettingError, match=r"Loader\(map=...\)"):
        list(stateful(2))


def test_the_text_example_resumes_in_mid_epoch_to_the_same_weights(monkeypatch):
    import transformers

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *map(str, range(10))]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained("tiny")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("tiny")
    lines = (
        f'"{" ".join(str(id))}, {("good", "bad")[id % 2]}",{("yes", "no")[id % 2]}\n' for id in range(600)
    )
    write("reviews.csv", "text,label\n" + "".join(lines))

    example = [ROOT / "examples/finetune_text.py", "reviews.csv", "--model=tiny", "--save-steps=10"]
    python(*example, "--out=whole")
    for step in (10, 20):
        python(*example, f"--out=from{step}", f"--resume=whole/checkpoint-{step}")
        whole, resumed = (load_file(Path(own) / "model.safetensors") for own in ("whole", f"from{step}"))
        assert all(torch.equal(whole[name], resumed[name]) for name in whole)
