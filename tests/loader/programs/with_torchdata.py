"""A short DDP run of two epochs behind torchdata's StatefulDataLoader. It resumes from each of its checkpoints."""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import wdsprep


def train(dataset, validation_set, checkpoint=None):
    """Gives its notes, and a checkpoint for each step and each epoch's end."""
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = StatefulDataLoader(wdsprep.Loader(dataset, 2, flip=True, workers=1), batch_size=None)
    validation = wdsprep.Loader(validation_set, 2, shuffle=False, every_sample=True, keep_place=False)
    notes, checkpoints = {"epoch": 0, "trained": [], "validated": []}, []
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        batches.load_state_dict(checkpoint["batches"])
        notes = checkpoint["notes"]

    def save():
        checkpoints.append(
            copy.deepcopy({"model": model.state_dict(), "batches": batches.state_dict(), "notes": notes})
        )

    while notes["epoch"] < 2:
        for batch in batches:
            optimizer.zero_grad()
            model(batch["png"] / 255).square().mean().backward()
            optimizer.step()
            notes["trained"].append(batch["txt"])
            save()
        with torch.no_grad():
            losses = [model(batch["png"][~batch["repeated"]] / 255).square().sum() for batch in validation]
        notes["validated"].append(float(sum(losses)))
        notes["epoch"] += 1
        save()
    return notes | {"weights": model.module.weight.tolist()}, checkpoints


if __name__ == "__main__":
    dataset, validation_set, folder = sys.argv[1:]
    dist.init_process_group("gloo")
    whole, checkpoints = train(dataset, validation_set)
    resumed = []
    for checkpoint in checkpoints:
        from_rank_0 = [checkpoint["batches"]]
        dist.broadcast_object_list(from_rank_0)
        resumed.append(train(dataset, validation_set, checkpoint | {"batches": from_rank_0[0]})[0])
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps({"whole": whole, "resumed": resumed}))
    dist.destroy_process_group()
