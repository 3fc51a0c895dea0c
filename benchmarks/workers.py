"""One worker alone, on one core, against stock webdataset with torchvision's transforms."""

import functools
import io
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image

from benchmarks.kit import Setup, line, plain_pixels, race, verdict
from wdsprep.dataset.columns import CAPTION, MEASURES, RECORD, Column, Role
from wdsprep.encoders.base import Encoder
from wdsprep.pipeline.unit import run_unit
from wdsprep.pipeline.work import Work
from wdsprep.recipe import Recipe
from wdsprep.records import Batch, Task, Unit
from wdsprep.run.device.hardware import keep_large_blocks
from wdsprep.sources.base import Context
from wdsprep.sources.selection.join import Join
from wdsprep.storage.files import File


class WantsPixels(Encoder):
    name = section = "pixels"

    def columns(self) -> list[Column]:
        return []

    def load(self, device: Any, dtype: Any) -> Any:
        return torch.nn.Identity()

    def encode(self, net: Any, tensors: Any) -> Any:
        return {}


def batches(
    tar: str, join: Join | None = None, color: str = "srgb", sizes: Sequence[int] = (256,), measure: bool = False
) -> Iterator[Batch]:
    views = {f"size{size}": {"size": size} for size in sizes[1:]}
    recipe, encoders = Recipe.model_validate({"image": {"color": color, "size": sizes[0]}, "views": views}), []
    for view in recipe.all_views().values():
        encoders.append(WantsPixels())
        encoders[-1].view = view
    columns = [Column.array(name, Role.LATENT, "float16", (), encoder="pixels", view=name) for name in views]
    if measure:
        columns.append(MEASURES)
    work = Work(recipe, encoders, [*columns, CAPTION, RECORD], Context(recipe.source, recipe.limits), 32, join=join)
    events = run_unit(Task(Unit("tar", tar, index=0, access=File.local(tar))), work)
    return (event for event in events if isinstance(event, Batch))


def run_worker(tar: str, join: Join | None = None, color: str = "srgb") -> float:
    torch.set_num_threads(1)
    keep_large_blocks()
    start = time.perf_counter()
    return sum(len(batch.keys) for batch in batches(tar, join, color)) / (time.perf_counter() - start)


def _stock(tar: str) -> float:
    from torchvision import transforms

    torch.set_num_threads(1)
    resize = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)
    steps = [resize, transforms.CenterCrop(256), transforms.ToTensor(), transforms.Normalize([0.5], [0.5])]
    dataset = webdataset.WebDataset(tar, shardshuffle=False).decode("pil").to_tuple("jpg", "txt")
    start = time.perf_counter()
    count = sum(len(pixels) for pixels, _ in dataset.map_tuple(transforms.Compose(steps), None).batched(32))
    return count / (time.perf_counter() - start)


def run(setup: Setup) -> None:
    side = np.median([max(Image.open(io.BytesIO(photo)).size) for photo in setup.photos])
    target, (tar,) = 3 if side > 1000 else 2.2, setup.tars("workers", 1, 192 if side > 1000 else 800)
    contenders = {color: functools.partial(run_worker, tar, None, color) for color in ("srgb", "ignore")}
    rates = race({"stock": functools.partial(_stock, tar), **contenders}, setup.rounds)
    line(f"stock webdataset, photos of {side:.0f} px", f"{rates['stock']:.0f} images/s")
    for color, what in (("srgb", "wdsprep"), ("ignore", "wdsprep, ignoring colour profiles as the baseline does")):
        line(what, f"{rates[color]:.0f} images/s", verdict(rates[color] / rates["stock"], target))
    ours = [pixels for batch in batches(tar) for pixels in batch.tensors["pixels"]][: len(setup.photos)]
    exact = [(plain_pixels(photo, True).permute(1, 2, 0).numpy() + 1) * 127.5 for photo in setup.photos]
    worst = max(np.mean((a - b) ** 2) for a, b in zip(ours, exact, strict=False))
    decibels = 10 * np.log10(255**2 / max(worst, 1e-10))
    line(
        "worst image against Pillow's pixels",
        f"{decibels:.1f} dB",
        f"target 60 dB {'met' if decibels >= 60 else 'MISSED'}",
    )
