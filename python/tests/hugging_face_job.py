"""Hands a loader to accelerate and to Trainer in each usual way, and logs what this rank gets from each."""

import json
import warnings
from pathlib import Path

import colfeed
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import torch

warnings.simplefilter("ignore", colfeed.ColfeedWarning)
SQL = "SELECT id, tensor(a, b) AS features, b AS labels FROM 't.csv'"


def loader(**settings):
    return colfeed.Loader(SQL, **{"batch_size": 4, "shuffle": True} | settings)


def prepared(data, **settings):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings))
    return [id for batch in accelerator.prepare(data) for id in batch["id"].flatten().tolist()]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.seen = torch.nn.Linear(2, 1), []

    def forward(self, id, features, labels):
        self.seen += id.flatten().tolist()
        predictions = self.net(features).squeeze(-1)
        return {"loss": (predictions - labels).square().mean(), "predictions": predictions}


class LoaderTrainer(Trainer):
    """The form that docs/recipes.md shows."""

    def get_train_dataloader(self):
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset=None):
        return self.eval_dataset


def trainer(kind, epochs=1, **data):
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", num_train_epochs=epochs, **quiet)
    return kind(Model(), arguments, **data)


def seen_in(step, own):
    step(own)
    return own.model.seen


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        for batch in loader():
            yield from ({"id": id} for id in batch["id"])


WAYS = {
    "prepare(loader)": lambda: prepared(loader()),
    "prepare(DataLoader)": lambda: prepared(DataLoader(loader(), batch_size=None)),
    "prepare(DataLoader with workers)": lambda: prepared(
        DataLoader(loader(), batch_size=None, num_workers=1)
    ),
    "prepare(DataLoader that batches)": lambda: prepared(DataLoader(loader(), batch_size=2)),
    "no dispatch": lambda: prepared(DataLoader(loader(), batch_size=1), dispatch_batches=False),
    "no dispatch, in a dataset": lambda: prepared(DataLoader(Rows(), batch_size=4), dispatch_batches=False),
    "world_size=1": lambda: prepared(DataLoader(loader(world_size=1), batch_size=None)),
    "train_dataset": lambda: seen_in(Trainer.train, trainer(Trainer, train_dataset=loader())),
    "eval_dataset": lambda: seen_in(Trainer.evaluate, trainer(Trainer, eval_dataset=loader())),
    "get_train_dataloader": lambda: seen_in(Trainer.train, trainer(LoaderTrainer, 2, train_dataset=loader())),
    "get_eval_dataloader": lambda: seen_in(
        Trainer.evaluate, trainer(LoaderTrainer, eval_dataset=loader(world_size=1))
    ),
}

rank, outcomes = Accelerator(cpu=True).process_index, {}
for name, way in WAYS.items():
    try:
        outcomes[name] = way()
    except colfeed.SettingError as error:
        outcomes[name] = str(error)
Path(f"rank-{rank}.json").write_text(json.dumps(outcomes))
torch.distributed.destroy_process_group()
