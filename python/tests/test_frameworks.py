"""torchrun, Lightning, and the examples."""

import json
import re
import subprocess
import sys
from pathlib import Path

import colfeed
import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from support import ROOT, counter, counting, ids, python, torchrun, wide_table

import torch

JOB = Path(__file__).with_name("distributed_job.py")


def logged(name):
    """The ids of each epoch, over all ranks."""
    lines = [
        json.loads(line) for log in Path().glob(f"{name}-*.jsonl") for line in log.read_text().splitlines()
    ]
    return [[id for own, batch in lines if own == epoch for id in batch] for epoch in range(2)]


def test_a_killed_torchrun_job_resumes_at_another_size_with_every_row_once():
    counting(85, "parts/a.csv")
    counting(2, "parts/b.csv", start=85)
    python(*torchrun(2, JOB, "whole", 0))
    assert [sorted(epoch) for epoch in logged("whole")] == [list(range(87))] * 2

    assert (
        subprocess.run([sys.executable, *torchrun(2, JOB, "killed", 3)], capture_output=True).returncode != 0
    )
    python(*torchrun(3, JOB, "resumed", 0))
    killed, resumed = logged("killed"), logged("resumed")
    assert (len(killed[0]), killed[1]) == (24, [])
    assert sorted(killed[0] + resumed[0]) == sorted(resumed[1]) == list(range(87))


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.trained, self.validated = torch.nn.Linear(2, 1), [], []

    def training_step(self, batch):
        self.trained += batch["id"].tolist()
        return self.net(batch["features"]).mean()

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def fitted(checkpoint=None):
    model = Recorder()
    every_step = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    every_epoch = ModelCheckpoint(".", "{epoch}", every_n_epochs=1, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        max_epochs=3,
        callbacks=[every_step, every_epoch],
    )
    train = counter(45, batch_size=10, shuffle=True)
    trainer.fit(model, train, colfeed.Loader("SELECT id FROM 't.csv'", batch_size=10), ckpt_path=checkpoint)
    return model


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_resumes():
    reference = counter(45, shuffle=True)
    expected = [id for _ in range(3) for id in ids(reference)]
    whole = fitted()
    assert whole.trained == expected
    assert whole.validated[-45:] == list(range(45))
    for checkpoint, rows in [
        ("epoch=0.ckpt", 45),
        ("step=2.ckpt", 20),
        ("step=5.ckpt", 45),
        ("step=7.ckpt", 65),
    ]:
        assert fitted(checkpoint).trained == expected[rows:], checkpoint


@pytest.mark.parametrize(
    "launch",
    [
        lambda: [ROOT / "examples/train_torch.py"],
        lambda: torchrun(2, ROOT / "examples/train_torch.py"),
        lambda: [ROOT / "examples/train_jax.py"],
    ],
    ids=["torch", "torchrun", "jax"],
)
def test_the_examples_learn(launch):
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", python(*launch(), wide_table(1200)))]
    assert len(losses) == 5 and losses[-1] < losses[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_script_fails_and_says_why_with_no_gpu():
    done = subprocess.run([sys.executable, ROOT / "benches/gpu/check.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "finds no CUDA GPU" in done.stderr
