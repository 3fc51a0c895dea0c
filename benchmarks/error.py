"""Relative L2 distance to fp32, over up to 50 photos."""

import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

import wdsprep
from benchmarks.kit import Setup, alone, line, plain_pixels
from benchmarks.text import captions
from benchmarks.workers import batches
from wdsprep.run.device.hardware import DTYPES, cpu_has_bf16

_VISION = ("facebook/dinov2-base", "facebook/vit-mae-base", "google/siglip-base-patch16-224")
_TEXT = ("google-t5/t5-small", "google/siglip-base-patch16-224")


def report(what: str, ours: Iterable[Any], exact: Iterable[Any]) -> None:
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(ours, exact, strict=True))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
    line(what, f"{np.median(errors):.2%} median", f"{max(errors):.2%} worst")


def stored(setup: Setup, tars: list[str], column: str, fields: dict[str, Any], precision: str = "auto") -> list[Any]:
    out = tempfile.mkdtemp(dir=setup.scratch)
    wdsprep.prepare(tars, out, set=fields, device=setup.device, precision=precision, quiet=True)
    dataset = wdsprep.Dataset(out)
    return [dataset[number][column].numpy() for number in range(len(dataset))]


def means(setup: Setup, tars: list[str], precision: str = "auto", store: str = "float16") -> list[Any]:
    return stored(setup, tars, "latent", {"vae.model": setup.vae, "vae.latent": "mean", "vae.store": store}, precision)


@torch.inference_mode()
def plain_means(setup: Setup, pixels: Sequence[Any], precision: str = "fp32") -> list[Any]:
    """`pixels` are [3, H, W] in [-1, 1]."""
    from diffusers import AutoencoderKL

    torch.backends.cudnn.allow_tf32 = False
    vae = AutoencoderKL.from_pretrained(setup.vae, torch_dtype=DTYPES[precision]).to(setup.device)
    posteriors = (vae.encode(torch.as_tensor(x)[None].to(setup.device, vae.dtype)).latent_dist for x in pixels)
    return [x.mean[0].float().cpu().numpy() * vae.config.scaling_factor for x in posteriors]


def _compare(setup: Setup) -> None:
    photos = setup.photos[:50]
    tars = setup.tars("error", 1, len(photos), captions=captions(setup))
    pixels = [plain_pixels(photo, True) for photo in photos]
    exact = plain_means(setup, pixels)
    report("latents by default, against Pillow and diffusers", means(setup, tars), exact)
    report("with --precision fp32", means(setup, tars, "fp32"), exact)
    report("with --precision fp32 and vae.store=uint8", means(setup, tars, "fp32", "uint8"), exact)
    narrow = "bf16" if setup.device == "cpu" else "fp16"
    if setup.device != "cpu" or cpu_has_bf16():  # emulated convolutions would take hours
        report(f"diffusers itself in {narrow}", plain_means(setup, pixels, narrow), exact)
    fast = [x.transpose(2, 0, 1) / np.float32(127.5) - 1 for batch in batches(tars[0]) for x in batch.tensors["pixels"]]
    report("diffusers in fp32 on the fast resize that feeds a GPU", plain_means(setup, fast), exact)
    for section, column, models in (("vision", "x_patches", _VISION), ("text", "x_hidden", _TEXT)):
        for model in () if setup.random_weights else models:
            fields = {"vae": "none", f"{section}.x": model}
            ours, exact = (stored(setup, tars, column, fields, precision) for precision in (narrow, "fp32"))
            report(f"{model}, {section}, {narrow} against fp32", ours, exact)


def run(setup: Setup) -> None:
    alone(_compare, setup)
