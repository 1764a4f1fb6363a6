"""Trains on the wide table. Under torchrun, each process takes its share of every step.

python examples/train_torch.py dataset.csv
torchrun --standalone --nproc-per-node 2 examples/train_torch.py dataset.csv
"""

import os
import sys

import colfeed
import torch.distributed as dist

import torch

SQL = """
SELECT standardize(tensor(Col4 .. Col1620 EXCLUDE (Col29))) AS features, tensor(Col29) AS label
FROM data
"""


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    # It finds the rank and the world size by itself.
    loader = colfeed.Loader(SQL, {"data": sys.argv[1]}, batch_size=100, shuffle=True, device=device)
    net: torch.nn.Module = torch.nn.Linear(loader.schema["features"].shape[0], 1).to(device)
    if dist.is_initialized():
        net = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters())

    for epoch in range(5):
        total = torch.zeros((), device=device)
        for batch in loader:
            loss = torch.nn.functional.mse_loss(net(batch["features"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {total.item() / len(loader):.4f}; {loader.stats}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
