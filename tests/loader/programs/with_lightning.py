"""A short Lightning run that notes each batch's captions. As a script, it trains on two processes."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import lightning
import torch

import wdsprep


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 1, 1)
        self.trained, self.validated = defaultdict(list), []  # batches by epoch, and by validation loop

    def loss(self, batch):
        return self.layer(batch["png"] / 255).square().mean()

    def training_step(self, batch, _):
        self.trained[self.current_epoch].append(batch["txt"])
        return self.loss(batch)

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, _):
        fresh = [caption for caption, repeated in zip(batch["txt"], batch["repeated"], strict=True) if not repeated]
        self.validated[-1] += fresh
        self.log("loss", self.loss(batch), batch_size=len(batch["txt"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def loaders(train, validation, keep_place=False):
    return (
        wdsprep.Loader(train, 2, flip=True),
        wdsprep.Loader(validation, 2, shuffle=False, every_sample=True, keep_place=keep_place),
    )


def fit(data, folder, resume=None, saving=None, **options):
    """The Loaders in `data` are made before Lightning starts any process."""
    lightning.seed_everything(0, verbose=False)
    checkpoints = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step:02d}", save_top_k=-1, **(saving or {}))
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "max_epochs": 3} | options
    model = Model()
    lightning.Trainer(callbacks=checkpoints, enable_model_summary=False, **options).fit(model, *data, ckpt_path=resume)
    return model


if __name__ == "__main__":
    train, validation, folder, resume = sys.argv[1:]
    options = {"devices": 2, "strategy": "ddp", "saving": {"every_n_train_steps": 1}}
    model = fit(loaders(train, validation), folder, resume or None, **options)
    notes = {"trained": model.trained, "validated": model.validated, "weights": model.layer.weight.tolist()}
    Path(folder, f"{model.global_rank}.json").write_text(json.dumps(notes))
    torch.distributed.barrier()
