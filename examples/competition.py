"""From a raw train.csv to five folds, a baseline, a network, a submission file and a served row.

It predicts a penguin's mass. All the preprocessing is in sql/penguins.sql. The two files have the columns of
the Palmer penguins' penguins_raw.csv, and test.csv needs no mass.

python examples/competition.py train.csv test.csv
"""

import sys
from pathlib import Path
from typing import Any

import colfeed
import lightgbm
import numpy as np
import pyarrow as pa

import torch

SQL = (Path(__file__).parents[1] / "sql" / "penguins.sql").read_text(encoding="utf-8")
FOLDS = 5
EMBEDDING = 4


class Network(torch.nn.Module):
    def __init__(self, schema: dict[str, colfeed.Column]) -> None:
        super().__init__()
        sizes = [vocabulary.size for vocabulary in schema["categories"].vocabularies]
        self.embeddings = torch.nn.ModuleList(torch.nn.Embedding(size, EMBEDDING) for size in sizes)
        width = schema["features"].shape[0] + EMBEDDING * len(sizes)
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, rows: dict[str, Any]) -> torch.Tensor:
        """`rows` is a loader's batch of tensors, or the arrays of a query or a transform."""
        features, ids = torch.as_tensor(rows["features"]), torch.as_tensor(rows["categories"])
        embedded = [embedding(ids[:, at]) for at, embedding in enumerate(self.embeddings)]
        return self.layers(torch.cat([features, *embedded], dim=1)).squeeze(1)


def trained_network(loader: colfeed.Loader) -> Network:
    network = Network(loader.schema)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.003)
    for _ in range(30):
        for batch in loader:
            loss = torch.nn.functional.mse_loss(network(batch), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return network


def as_matrix(rows: dict[str, Any]) -> np.ndarray:
    return np.hstack([rows["categories"], rows["features"]])


def trained_trees(rows: dict[str, Any]) -> lightgbm.Booster:
    categorical = list(range(rows["categories"].shape[1]))
    data = lightgbm.Dataset(as_matrix(rows), rows["label"], categorical_feature=categorical)
    return lightgbm.train({"objective": "regression", "learning_rate": 0.05, "verbose": -1}, data)


def main() -> None:
    torch.manual_seed(0)
    tables, test_file = {"data": sys.argv[1]}, sys.argv[2]
    errors: dict[str, list[float]] = {"LightGBM": [], "network": []}
    test_grams = []
    for fold in range(FOLDS):
        # Each fold fits its own statistics, on its own training rows.
        params = {"fold": fold}
        query = colfeed.query(SQL, tables, params=params)
        loader = colfeed.Loader(
            SQL, tables, params=params, fit=query, split="train", batch_size=32, shuffle=True
        )
        trees, network = trained_trees(query.to_numpy("train")), trained_network(loader)

        transform, valid = loader.transform(), query.to_numpy("valid")
        grams = transform.inverse("label", valid["label"])
        for name, prediction in [("LightGBM", trees.predict(as_matrix(valid))), ("network", network(valid))]:
            errors[name].extend(transform.inverse("label", prediction) - grams)

        test = transform(test_file)
        test_grams.append(transform.inverse("label", network(test)))
    for name, own in errors.items():
        print(f"{name}: root mean squared error {np.sqrt(np.mean(np.square(own))):.0f} g")

    submission = pa.table({"study": test["study"], "id": test["id"], "grams": np.mean(test_grams, axis=0)})
    colfeed.export("SELECT * FROM rows", "submission.csv", {"rows": submission}, overwrite=True)

    # A server needs only the saved transform and the model.
    transform.save("features.json")
    served = colfeed.Transform.load("features.json")
    row = dict.fromkeys(served.fields) | {"Species": "Gentoo penguin (Pygoscelis papua)", "Sex": "MALE"}
    row |= {
        "Island": "Biscoe",
        "Date Egg": "2009-11-20",
        "Flipper Length (mm)": 222,
        "Clutch Completion": "Yes",
    }
    print(f"a male Gentoo: {served.inverse('label', network(served(row)))[0]:.0f} g")


if __name__ == "__main__":
    main()
