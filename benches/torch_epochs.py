"""Times PyTorch's shuffled epoch over tensors that are in RAM already.

torch_epochs.py ROWS FEATURES BATCH_SIZE RUNS

`index_select` does nothing but copy the rows, so it stands for the limit.
"""

import json
import statistics
import sys
import timeit

from torch.utils.data import DataLoader, TensorDataset

import torch


def main() -> None:
    rows, width, batch_size, runs = map(int, sys.argv[1:])
    features, labels = torch.rand(rows, width), torch.arange(rows)
    loader = DataLoader(TensorDataset(features, labels), batch_size, shuffle=True)

    def through_loader() -> None:
        for _ in loader:
            pass

    def bare() -> None:
        for chosen in torch.randperm(rows).split(batch_size):
            features.index_select(0, chosen)
            labels.index_select(0, chosen)

    seconds = {
        "DataLoader": statistics.median(timeit.repeat(through_loader, number=1, repeat=runs)),
        "index_select": statistics.median(timeit.repeat(bare, number=1, repeat=3 * runs)),
    }
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
