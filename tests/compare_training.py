"""Checks that TensorBoard and safetensors read what a run on the housing data writes.

compare_training.py COLFEED FOLDER
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from through_colfeed import COLFEED, FOLDER, result

QUERY = Path(__file__).resolve().parents[1] / "sql" / "housing.sql"

with tempfile.TemporaryDirectory() as out:
    flags = (
        "--table data=housing.data --model linear --optimizer sgd --lr 0.002 --batch-size 2 --epochs 3 --json"
    )
    printed = subprocess.check_output([COLFEED, "train", QUERY, *flags.split(), "--out", out], cwd=FOLDER)
    epochs = [json.loads(line) for line in printed.splitlines()]
    events = EventAccumulator(out).Reload()
    for figure in ("train_loss", "valid_loss"):
        expected = [(epoch["epoch"], np.float32(epoch[figure])) for epoch in epochs]
        assert [(event.step, event.value) for event in events.Scalars(figure)] == expected

    weights = load_file(Path(out) / "checkpoint.safetensors")
    valid = result(QUERY, data="housing.data").slice(404)
    predicted = np.array(valid["features"].to_pylist()) @ weights["output.weight"][0] + weights["output.bias"]
    np.testing.assert_allclose(
        np.mean((predicted - valid["label"].to_numpy()) ** 2), epochs[-1]["valid_loss"], rtol=1e-5
    )
