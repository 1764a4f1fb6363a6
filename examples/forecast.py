"""Forecasts five cycles of a turbofan's sensors, on C-MAPSS. The features are in sql/engine_forecast.sql.

python examples/forecast.py train_FD001.txt
"""

import sys
from collections.abc import Callable
from pathlib import Path

import colfeed

import torch

SQL = (Path(__file__).parents[1] / "sql" / "engine_forecast.sql").read_text(encoding="utf-8")


@torch.no_grad()
def squared_error(loader: colfeed.Loader, forecast: Callable[[torch.Tensor], torch.Tensor]) -> float:
    errors = [(forecast(batch["features"]) - batch["label"]).square() for batch in loader]
    return float(torch.cat(errors).mean())


def main() -> None:
    torch.manual_seed(0)
    tables = {"data": sys.argv[1]}
    train = colfeed.Loader(SQL, tables, split="train", batch_size=128, shuffle=True)
    valid = colfeed.Loader(SQL, tables, split="valid", batch_size=4096, fit=train)
    (past, sensors), (ahead, _) = train.schema["features"].shape, train.schema["label"].shape
    net = torch.nn.Sequential(
        torch.nn.Flatten(),
        torch.nn.Linear(past * sensors, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, ahead * sensors),
        torch.nn.Unflatten(1, (ahead, sensors)),
    )
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(5):
        for batch in train:
            loss = torch.nn.functional.mse_loss(net(batch["features"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    last_value = squared_error(valid, lambda features: features[:, -1:])
    print(f"mean squared error: model {squared_error(valid, net):.4f}, last value {last_value:.4f}")


if __name__ == "__main__":
    main()
