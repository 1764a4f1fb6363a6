"""The example that goes from a raw train.csv to a submission and a served row, on public data."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, python

PENGUINS = Path(os.environ.get("COLFEED_TEST_DATA", ROOT / "no-data")) / "penguins_raw.csv"
MASS = "Body Mass (g)"


@pytest.mark.skipif(not PENGUINS.exists(), reason="it needs the public data")
def test_both_models_learn_and_the_submission_is_in_grams():
    texts = pd.read_csv(PENGUINS, dtype=str, keep_default_na=False)
    is_test = texts.index % 4 == 3
    texts[~is_test].to_csv("train.csv", index=False)
    texts[is_test].drop(columns=MASS).to_csv("test.csv", index=False)
    printed = python(ROOT / "examples/competition.py", "train.csv", "test.csv")

    table = pd.read_csv(PENGUINS)
    trees, network, served = map(float, re.findall(r"(\d+) g", printed))
    assert max(trees, network) < table[MASS].std() / 2
    submission, truth = pd.read_csv("submission.csv"), table[is_test].reset_index()
    assert list(submission.id) == list(truth["Individual ID"])
    assert np.sqrt(np.square(submission.grams - truth[MASS]).mean()) < table[MASS].std() / 2
    alike = table[MASS][table.Species.str.startswith("Gentoo") & (table.Sex == "MALE")]
    assert alike.min() < served < alike.max()
