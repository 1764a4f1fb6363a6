"""Predicts the film that a user rates next, on MovieLens 100K. The features are in sql/next_item.sql.

python examples/next_item.py ml-100k/u.data
"""

import sys
from collections.abc import Callable
from pathlib import Path

import colfeed

import torch

SQL = (Path(__file__).parents[1] / "sql" / "next_item.sql").read_text(encoding="utf-8")
DIMENSIONS = 64


class NextFilm(torch.nn.Module):
    """Scores a film by its likeness to a weighted sum of the user's recent ones."""

    def __init__(self, films: int, steps: int) -> None:
        super().__init__()
        self.seen = torch.nn.Embedding(films, DIMENSIONS, padding_idx=0)
        self.weights = torch.nn.Parameter(torch.linspace(0.02, 0.3, steps))
        # The last element of each film's row meets a constant, and so is its popularity.
        self.films = torch.nn.Parameter(torch.zeros(films, DIMENSIONS + 1))

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        taste = torch.nn.functional.dropout(self.weights @ self.seen(history), 0.3, self.training)
        return torch.nn.functional.pad(taste, (0, 1), value=1.0) @ self.films.T


@torch.no_grad()
def hit_rate(loader: colfeed.Loader, scores_of: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """How often the next film is among the 10 best. A film that training has not seen is a miss."""
    hits = 0
    for batch in loader:
        # The first id is padding, and the last is that of unseen films.
        best = scores_of(batch["features"])[..., 1:-1].topk(10).indices + 1
        hits += int((best == batch["label"][:, None]).sum())
    return hits / loader.rows


def main() -> None:
    torch.manual_seed(0)
    tables = {"data": sys.argv[1]}
    train = colfeed.Loader(SQL, tables, split="train", batch_size=512, shuffle=True)
    valid = colfeed.Loader(SQL, tables, split="valid", batch_size=4096, fit=train)
    films = train.schema["label"].vocabularies[0].size
    net = NextFilm(films, train.schema["features"].shape[0])
    optimizer = torch.optim.Adam(net.parameters(), lr=0.003)
    for _ in range(5):
        for batch in train:
            # The loss is a softmax over the next film, which stands first, and that epoch's negatives.
            candidates = torch.cat([batch["label"][:, None], batch["negatives"]], dim=1)
            loss = -net(batch["features"]).gather(1, candidates).log_softmax(1)[:, 0].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    counts = torch.bincount(torch.cat([batch["label"] for batch in train]), minlength=films)
    print(
        f"hit rate at 10: model {hit_rate(valid, net.eval()):.4f}, "
        f"most popular {hit_rate(valid, lambda _: counts):.4f}"
    )


if __name__ == "__main__":
    main()
