"""A short accelerate run of two epochs, which saves its state at step 3 and notes each batch's captions."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration

import wdsprep


def refusals(dataset):
    """What comes of each way in which accelerate shares out a DataLoader."""
    for dispatch in (True, False):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        wrapped = torch.utils.data.DataLoader(wdsprep.Loader(dataset, 2), batch_size=1)
        try:
            yield f"it gave {list(next(iter(accelerator.prepare(wrapped))))}"
        except wdsprep.UsageError as error:
            yield str(error)


def train(dataset, validation_set, checkpoint, resume):
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model = torch.nn.Conv2d(3, 1, 1)
    loader = wdsprep.Loader(dataset, 2, flip=True)
    validation = wdsprep.Loader(validation_set, 2, shuffle=False, every_sample=True, keep_place=False)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(checkpoint)
    trained, validated = [], []
    while loader.epoch < 2:
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch["png"].to(accelerator.device) / 255).square().mean())
            optimizer.step()
            trained.append(batch["txt"])
            if len(trained) == 3 and not resume:
                accelerator.save_state(checkpoint)
        validated.append(0)
        for batch in validation:
            with torch.no_grad():
                losses = accelerator.gather(model(batch["png"] / 255).square().mean((1, 2, 3)))
            validated[-1] += len(losses[~accelerator.gather(batch["repeated"])])
    return {"trained": trained, "validated": validated, "weights": accelerator.unwrap_model(model).weight.tolist()}


if __name__ == "__main__":
    dataset, validation_set, folder = sys.argv[1:]
    notes = {
        name: train(dataset, validation_set, Path(folder, "state"), name == "resumed") for name in ("whole", "resumed")
    }
    notes["refusals"] = list(refusals(dataset))
    Path(folder, f"{torch.distributed.get_rank()}.json").write_text(json.dumps(notes))
    torch.distributed.destroy_process_group()
