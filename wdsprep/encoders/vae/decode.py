"""Stored latents back to pixels."""

import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pixel_shuffle

from wdsprep.encoders.checkpoint import Checkpoint
from wdsprep.encoders.vae.encoder import load_vae
from wdsprep.errors import UsageError
from wdsprep.reader.files import open_files
from wdsprep.reader.store import read_manifest


@functools.lru_cache(1)
def _model(model: str, subfolder: str, revision: str, trusted: bool, device: torch.device) -> Any:
    checkpoint = Checkpoint.find(model, subfolder or None, revision)
    if checkpoint.revision != revision:
        raise UsageError(f"{model} is no longer the model that made these latents; restore it")
    return load_vae(checkpoint, trusted).to(device)


def decode_latents(
    latents: Any, dataset: str | os.PathLike[str] | Mapping[str, Any], *, trust_remote_code: bool = False
) -> torch.Tensor:
    """[B, C, h, w] or [C, h, w], as stored or as a model trained on them makes them, to uint8 [..., 3, H, W].

    `dataset` is a dataset's path or its manifest, which say which VAE to load and how to undo the
    normalisation. Of moments, the mean is decoded. It runs on the latents' device.
    """
    manifest = dataset if isinstance(dataset, Mapping) else read_manifest(open_files(dataset, None, 0))
    if not (column := manifest["columns"].get("latent")):
        raise UsageError("the dataset has no latents: it was encoded with no VAE")
    latents = torch.as_tensor(latents)
    shift, scale = (
        torch.tensor(column["normalization"][x], device=latents.device)[:, None, None] for x in ("shift", "scale")
    )
    if (
        latents.ndim not in (3, 4)
        or latents.shape[-3] not in (len(shift), column["shape"][0])
        or not latents.is_floating_point()
    ):
        raise UsageError(
            f"expected floats with {len(shift)} channels, not {latents.dtype} of shape {tuple(latents.shape)}"
        )
    model = manifest["models"]["latent"]
    if manifest["recipe"]["vae"]["trust_remote_code"] and not trust_remote_code:  # a manifest is no consent
        raise UsageError(f"{model['model']} brings its own code; if you trust it, pass trust_remote_code=True")
    vae = _model(model["model"], model["subfolder"], model["revision"], trust_remote_code, latents.device)
    images = []
    with torch.no_grad(), torch.autocast(latents.device.type, enabled=False):  # SDXL's VAE overflows in fp16
        for latent in latents.reshape(-1, *latents.shape[-3:]).split(1):
            raw = pixel_shuffle(latent[:, : len(shift)].float() / scale + shift, column["patch"])
            x = vae.decode(raw[:, :, None] if column["time_axis"] else raw, return_dict=False)[0]
            x = x[:, :, 0] if column["time_axis"] else x
            x = (x + 1) / 2 if column["input_range"] == "signed" else x
            if not x.isfinite().all():
                warnings.warn("a latent decodes to values that are not finite; they are shown as black", stacklevel=2)
            images.append((x.nan_to_num(0, 0, 0).clamp(0, 1) * 255).round().to(torch.uint8))
    return torch.cat(images) if latents.ndim == 4 else images[0][0]
