"""Stored latents back to pixels."""

import functools
import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import pixel_shuffle

from wdsprep.dataset.columns import TIME, Column, main_latent
from wdsprep.dataset.migrations.stored import manifest_as_today
from wdsprep.dataset.opening import open_files, read_manifest
from wdsprep.encoders.custom.module import UserModule
from wdsprep.encoders.vae import find_vae
from wdsprep.encoders.vae.pixels import from_output
from wdsprep.encoders.vae.pretrained import load_vae
from wdsprep.encoders.vae.streaming import Streamed
from wdsprep.errors import UsageError

Decoder = Callable[[torch.Tensor], torch.Tensor]  # one raw latent to pixels in the model's own range


def _changed(model: str) -> UsageError:
    return UsageError(f"{model} is no longer the model that made these latents; restore it")


@functools.lru_cache(1)
def _library_decoder(model: str, subfolder: str, revision: str, trusted: bool, device: torch.device) -> Decoder:
    checkpoint = find_vae(model, subfolder or None, revision, usual=[""])
    if checkpoint.pin != revision:
        raise _changed(model)
    vae = load_vae(checkpoint, trusted).to(device)
    if type(vae).__name__ == "AutoencoderKLHunyuanVideo15":  # one layer's output for a whole 480p clip has 25 GB
        vae.decoder = Streamed(vae.decoder, 1)

    def decode(raw: torch.Tensor) -> torch.Tensor:
        options: dict[str, Any] = {}
        if type(vae).__name__ == "AutoencoderKLTemporalDecoder":
            options["num_frames"] = 1
        elif type(vae).__name__ == "ConsistencyDecoderVAE":  # it starts from noise
            options["generator"] = torch.Generator().manual_seed(0)
        elif vae.config.get("timestep_conditioning"):  # LTX's decoder also denoises, and these latents are clean
            options["temb"] = raw.new_zeros(len(raw))
        return vae.decode(raw, return_dict=False, **options)[0][:, :3]  # without any alpha channel

    return decode


@functools.lru_cache(1)
def _plugin_decoder(use: str, options: str, revision: str, device: torch.device) -> Decoder:
    user = UserModule(use, json.loads(options))
    if not revision.startswith(user.plugin.digest):
        raise _changed(use)
    net: Any = user.make(device, torch.float32)
    if user.record["revision"] != revision:
        raise _changed(use)
    if not callable(getattr(net.module, "decode", None)):
        raise user.plugin.breach(None, "returns a module with no `decode` method, so its latents cannot be shown")

    def decode(raw: torch.Tensor) -> torch.Tensor:
        pixels = user.call(net, net.module.decode, raw, ["a latent"])
        if not (isinstance(pixels, torch.Tensor) and pixels.ndim == 4 and pixels.shape[:2] == (1, 3)):
            raise user.breach(net.module.decode, "does not return a tensor [B, 3, H, W]", ["a latent"])
        return pixels

    return decode


def _decoder(document: Mapping[str, Any], column: Column, trusted: bool, device: torch.device) -> Decoder:
    model, spec = document["models"][column.encoder], document["recipe"]["vae"]
    if (spec["trust_remote_code"] or spec.get("use")) and not trusted:  # a manifest is no consent
        raise UsageError(
            f"{model['model']} brings its own code; if you trust it, pass trust_remote_code=True or --trust-remote-code"
        )
    if spec.get("use"):
        return _plugin_decoder(spec["use"], json.dumps(spec["options"]), model["revision"], device)
    return _library_decoder(model["model"], model["subfolder"], model["revision"], trusted, device)


def _as_pixels(decode: Decoder, raw: torch.Tensor, column: Column) -> torch.Tensor:
    """[1, 3, H, W], or [1, frames, 3, H, W] of a clip."""
    if TIME in column.axes:
        return decode(raw).transpose(1, 2)
    raw = pixel_shuffle(raw, column.settings["patch"])
    return decode(raw[:, :, None])[:, :, 0] if column.settings["time_axis"] else decode(raw)


def _to_uint8(pixels: torch.Tensor, input_range: str) -> torch.Tensor:
    pixels = from_output(pixels, input_range)
    if not pixels.isfinite().all():
        warnings.warn("a latent decodes to values that are not finite; they are shown as black", stacklevel=3)
    return (pixels.nan_to_num(0, 0, 0).clamp(0, 1) * 255).round().to(torch.uint8)


def decode_latents(
    latents: Any, dataset: str | os.PathLike[str] | Mapping[str, Any], *, trust_remote_code: bool = False
) -> torch.Tensor:
    """[B, C, h, w] or [C, h, w], as stored or as a model trained on them makes them, to uint8 [..., 3, H, W].

    In a video dataset, [B, C, T, h, w] or [C, T, h, w] give [..., frames, 3, H, W].

    `dataset` is a dataset's path or its manifest, which say which VAE to load and how to undo the
    normalisation. Of moments, the mean is decoded. It runs on the latents' device.
    """
    if isinstance(dataset, Mapping):
        document = manifest_as_today(dataset)
    else:
        document = read_manifest(open_files(dataset, None, 0), even_if_changing=True).as_json()
    column = main_latent(map(Column.from_json, document["columns"].values()))
    if not column:
        raise UsageError("the dataset has no latents: it was encoded with no VAE")
    latents, settings = torch.as_tensor(latents), column.settings
    shift, scale = (torch.tensor(settings["normalization"][x], device=latents.device) for x in ("shift", "scale"))
    axes = len(column.axes)
    has_channels = latents.ndim in (axes, axes + 1) and latents.shape[-axes] in (len(shift), column.shape[0])
    if not (has_channels and latents.is_floating_point()):
        layout = " as [C, T, h, w] or [B, C, T, h, w]" if TIME in column.axes else ""
        raise UsageError(
            f"expected floats with {len(shift)} channels{layout}, not {latents.dtype} of shape {tuple(latents.shape)}"
        )
    decode, images = _decoder(document, column, trust_remote_code, latents.device), []
    with torch.no_grad(), torch.autocast(latents.device.type, enabled=False):  # SDXL's VAE overflows in fp16
        for latent in latents.reshape(-1, *latents.shape[-axes:]).split(1):
            raw = (latent[:, : len(shift)].float().movedim(1, -1) / scale + shift).movedim(-1, 1).contiguous()
            images.append(_to_uint8(_as_pixels(decode, raw, column), settings["input_range"]))
    return torch.cat(images) if latents.ndim > axes else images[0][0]
