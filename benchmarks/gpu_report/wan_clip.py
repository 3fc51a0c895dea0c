"""Wan 2.1's VAE on one clip that is already on the device, in wdsprep's forms and in plain diffusers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_report.meters import costliest_kernels
from benchmarks.gpu_report.models_alone import distance, seconds_per_call
from wdsprep.recipe import Recipe
from wdsprep.run.device.hardware import DTYPES, Hardware
from wdsprep.run.device.model import Model
from wdsprep.run.options import Options

PLAIN = "plain"
CONTENDERS = ("triton", PLAIN, "library")
_SHORT_FRAMES = 9  # the error and the kernels are those of the clip's start
Encode = Callable[[torch.Tensor], torch.Tensor]  # from uint8 [B, T, H, W, 3] to the raw means


@dataclass(frozen=True)
class ClipTrial:
    vae: str
    device: str
    shape: tuple[int, int, int]  # frames, height and width
    seconds: float  # how long to run


def write_trial(folder: Path, device: str, small: bool) -> ClipTrial:
    """The weights are random, and the class's defaults are the published sizes."""
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    if small:
        AutoencoderKLWan(base_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]).save_pretrained(
            folder
        )
        return ClipTrial(str(folder), device, (5, 4, 4), 0.1)
    AutoencoderKLWan().save_pretrained(folder)
    return ClipTrial(str(folder), device, (81, 480, 832), 2.0)


def _plain(trial: ClipTrial, device: torch.device, dtype: torch.dtype) -> Encode:
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan.from_pretrained(trial.vae, torch_dtype=dtype).to(device)

    @torch.inference_mode()
    def encode(pixels: torch.Tensor) -> torch.Tensor:
        return vae.encode((pixels.movedim(-1, 1) / 127.5 - 1).to(dtype)).latent_dist.mean.float()

    return encode


def _in_a_form(trial: ClipTrial, hardware: Hardware, name: str) -> Encode:
    frames, height, width = trial.shape
    vae = {"model": trial.vae, "latent": "mean", "normalize": False}
    fields = {"vae": vae, "image": {"size": f"{width}x{height}"}, "video": {"frames": frames}}
    (encoder,) = Recipe.model_validate(fields).bind()
    (form,), precision = (form for form in encoder.forms if form.name == name), hardware.precisions[0]
    if obstacle := form.unsuited(encoder, hardware.device, DTYPES[precision]) or form.missing(hardware.device):
        raise RuntimeError(obstacle)
    model = Model(encoder, form, precision, hardware, 1, print)
    return lambda pixels: model.run({"pixels": pixels})["latent"]


def clip_alone(trial: ClipTrial, contender: str) -> dict[str, Any]:
    """In the precision that a job starts with. The error is against diffusers in fp32."""
    hardware = Hardware.detect(Options(device=trial.device))
    hardware.activate()
    device, precision = hardware.device, hardware.precisions[0]
    torch.manual_seed(0)
    pixels = torch.randint(0, 256, (1, *trial.shape, 3), dtype=torch.uint8, device=device)
    start = pixels[:, :_SHORT_FRAMES]
    exact = _plain(trial, device, torch.float32)(start).cpu()
    encode = _plain(trial, device, DTYPES[precision]) if contender == PLAIN else _in_a_form(trial, hardware, contender)
    is_cuda = device.type == "cuda"
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    figures = {
        "seconds_per_clip": seconds_per_call(lambda: encode(pixels).cpu(), trial.seconds),
        "peak_megabytes": torch.cuda.max_memory_allocated(device) / 1e6 if is_cuda else None,
        "precision": precision,
        "error": distance(encode(start).cpu(), exact),
    }
    try:
        return figures | {"kernels": costliest_kernels(functools.partial(encode, start), trial.device)}
    except Exception as error:  # the time still stands
        return figures | {"kernels_failed": repr(error)}
