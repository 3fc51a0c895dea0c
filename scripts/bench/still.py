"""Qwen-Image's VAE with random weights at 256 px: the 2-D form against the library's."""

import functools
import time
from typing import Any

import torch

from scripts.bench.kit import Setup, alone, line, plain_pixels, race, verdict
from wdsprep.recipe import Recipe
from wdsprep.run.device.hardware import Hardware
from wdsprep.run.device.model import Model
from wdsprep.run.options import Options

IMAGES = 4


@functools.cache
def _model(folder: str, device: str, form: str) -> Model:
    (encoder,) = Recipe.model_validate({"vae": {"model": folder, "latent": "mean"}}).bind()
    hardware = Hardware.detect(Options(device=device))
    hardware.activate()
    return Model(encoder, next(x for x in encoder.forms if x.name == form), "fp32", hardware, IMAGES, print)


def _latents(folder: str, device: str, form: str, photos: list[bytes]) -> Any:
    pixels = ((torch.stack(list(map(plain_pixels, photos))) + 1) * 127.5).round().byte().permute(0, 2, 3, 1)
    return _model(folder, device, form).run({"pixels": pixels.contiguous().to(device)})["latent"].cpu().numpy()


def _rate(folder: str, device: str, form: str, photos: list[bytes]) -> float:
    _latents(folder, device, form, photos[:1] if device == "cpu" else photos)
    start = time.perf_counter()
    _latents(folder, device, form, photos)
    return len(photos) / (time.perf_counter() - start)


def run(setup: Setup) -> None:
    import diffusers

    torch.manual_seed(0)
    diffusers.AutoencoderKLQwenImage().save_pretrained(folder := str(setup.scratch / "qwen"))
    photos, forms = setup.photos[:IMAGES], ("library", "2d")
    rates = race({x: functools.partial(_rate, folder, setup.device, x, photos) for x in forms}, setup.rounds)
    exact, ours = (torch.from_numpy(alone(_latents, folder, setup.device, x, photos)).flatten(1) for x in forms)
    line("the library's form, fp32", f"{rates['library']:.2f} images/s")
    line("the 2-D form, fp32", f"{rates['2d']:.2f} images/s", verdict(rates["2d"] / rates["library"], 2))
    line("the largest distance between their latents", f"{((ours - exact).norm(dim=1) / exact.norm(dim=1)).max():.1e}")
