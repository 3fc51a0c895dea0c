"""A rank of a DDP run that notes its batches. It stops after so many steps, or goes on from the checkpoint."""

import itertools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import wdsprep

dataset, folder, steps, options = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4])
dist.init_process_group("gloo")
loader, checkpoint = wdsprep.Loader(dataset, **options), folder / "checkpoint.pt"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(4, 4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])

notes = {"leftovers": loader.leftovers, "batches": []}
for batch in itertools.islice(loader, steps):
    model(batch["latent"].float()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    fillers = batch["repeated"].tolist() if "repeated" in batch else [False] * len(batch["key"])
    tensors = [name for name, value in batch.items() if torch.is_tensor(value)]
    notes["batches"].append({"keys": batch["key"], "fillers": fillers, "tensors": tensors})

dist.barrier()
if dist.get_rank() == 0:
    torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, checkpoint)
(folder / f"{dist.get_world_size()}-{dist.get_rank()}.json").write_text(json.dumps(notes))
dist.destroy_process_group()
