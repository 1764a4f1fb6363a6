"""Logs the ids that this rank trains on, and saves a checkpoint after every step."""

import json
import os
import signal
import sys
from pathlib import Path

import colfeed
import torch.distributed as dist

import torch

name, killed_after = sys.argv[1], int(sys.argv[2])
# Made before the process group, as frameworks do.
loader = colfeed.Loader("SELECT id, tensor(a, b) AS features FROM 'parts'", batch_size=4, shuffle=True)
dist.init_process_group("gloo")
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
checkpoint, steps = Path("checkpoint.json"), 0
if checkpoint.exists():
    loader.load_state_dict(json.loads(checkpoint.read_text()))
dist.barrier()

with open(f"{name}-{dist.get_rank()}.jsonl", "w", buffering=1) as log:
    for epoch in range(loader.state_dict()["epoch"], 2):
        loader.set_epoch(epoch)
        for batch in loader:
            net(batch["features"]).sum().backward()
            print(json.dumps([epoch, batch["id"].tolist()]), file=log)
            if killed_after and dist.get_rank() == 0:
                checkpoint.write_text(json.dumps(loader.state_dict()))
            dist.barrier()
            if (steps := steps + 1) == killed_after:
                os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
