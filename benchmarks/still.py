"""The VAEs of Qwen-Image and Wan 2.2 with random weights at 256 px: the fast form against `2d` and the library's."""

import functools
import os
import time
from typing import Any
from unittest import mock

import torch

from benchmarks.kit import Setup, alone, ceiling, line, plain_pixels, race, verdict
from benchmarks.launches import ARCHITECTURES
from wdsprep.recipe import Recipe
from wdsprep.run.device.hardware import DTYPES, Hardware
from wdsprep.run.device.model import Model
from wdsprep.run.options import Options

IMAGES = 4
TARGET = 1.8


def _bound(folder: str) -> Any:
    (encoder,) = Recipe.model_validate({"vae": {"model": folder, "latent": "mean", "normalize": False}}).bind()
    return encoder


def _automatic_choice(folder: str, device: str) -> tuple[str, str]:
    """The form and the precision that a job starts with."""
    encoder, hardware = _bound(folder), Hardware.detect(Options(device=device))
    precision = hardware.precisions[0]
    suited = (form for form in encoder.forms if not form.unsuited(encoder, hardware.device, DTYPES[precision]))
    return next(form.name for form in suited if hardware.device.type in form.automatic_on), precision


@functools.cache
def _model(folder: str, device: str, form: str, precision: str) -> Model:
    encoder, hardware = _bound(folder), Hardware.detect(Options(device=device))
    hardware.activate()
    return Model(encoder, next(x for x in encoder.forms if x.name == form), precision, hardware, IMAGES, print)


def _pixels(photos: list[bytes]) -> torch.Tensor:
    return ((torch.stack(list(map(plain_pixels, photos))) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).contiguous()


def _latents(folder: str, device: str, form: str, precision: str, pixels: Any) -> torch.Tensor:
    model = _model(folder, device, form, precision)
    return model.run({"pixels": torch.as_tensor(pixels).to(device)})["latent"].cpu().flatten(1)


def _rate(folder: str, device: str, form: str, precision: str, pixels: Any) -> float:
    _latents(folder, device, form, precision, pixels[:1] if device == "cpu" else pixels)
    start = time.perf_counter()
    _latents(folder, device, form, precision, pixels)
    return len(pixels) / (time.perf_counter() - start)


def _error(folder: str, device: str, form: str, precision: str, pixels: Any) -> float:
    ours, exact = _latents(folder, device, form, precision, pixels), _latents(folder, device, "library", "fp32", pixels)
    return float(((ours - exact).norm(dim=1) / exact.norm(dim=1)).max())


def _compare(name: str, setup: Setup) -> None:
    ARCHITECTURES[name]().save_pretrained(folder := str(setup.scratch / name))
    pixels, (fast, precision) = _pixels(setup.photos[:IMAGES]).numpy(), alone(_automatic_choice, folder, setup.device)
    forms = "library", "2d", fast
    contenders = {form: functools.partial(_rate, folder, setup.device, form, precision, pixels) for form in forms}
    rates = race(contenders, setup.rounds)
    line(f"{name} in {precision}, the library's form", f"{rates['library']:.2f} images/s")
    line("the 2d form", f"{rates['2d']:.2f} images/s", verdict(rates["2d"] / rates["library"], 2))
    line(f"the {fast} form, against 2d", f"{rates[fast]:.2f} images/s", verdict(rates[fast] / rates["2d"], TARGET))
    error = alone(_error, folder, setup.device, fast, precision, pixels)
    line("its largest distance from the library's fp32", f"{error:.1e}")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # which is slow, so it gets a corner of one photo
        error = alone(_error, folder, "cpu", "triton", "fp32", pixels[:1, :48, :80].copy())
    line("the same for the triton form, interpreted in fp32", f"{error:.1e}", ceiling(100 * error, 0.1, "%"))


def run(setup: Setup) -> None:
    for name in ("Qwen-Image", "Wan 2.2"):
        _compare(name, setup)
