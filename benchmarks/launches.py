"""Runs the Triton form with no GPU and no memory, on fake tensors, to see what it would launch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from scripts.stand_in import sd_architecture
from wdsprep.encoders.vae.blueprint import read_blueprint


def _seeded(name: str, **config: Any) -> Any:
    import diffusers

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return getattr(diffusers, name)(**config).eval().requires_grad_(False)


def qwen_image_architecture() -> Any:
    """The VAE of Qwen-Image and Wan 2.1 at its published width, with seeded random weights."""
    return _seeded("AutoencoderKLQwenImage")


def wan_21_architecture() -> Any:
    """The same as the class that takes clips."""
    return _seeded("AutoencoderKLWan")


def wan_22_architecture() -> Any:
    """Wan 2.2's encoder at its published width, with seeded random weights."""
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12}
    statistics = {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}
    return _seeded("AutoencoderKLWan", base_dim=160, z_dim=48, is_residual=True, **patches, **statistics)


ARCHITECTURES = {"SD": sd_architecture, "Qwen-Image": qwen_image_architecture, "Wan 2.2": wan_22_architecture}
CLIP_ARCHITECTURES = {"Wan 2.1": wan_21_architecture, "Wan 2.2": wan_22_architecture}


@dataclass(frozen=True)
class Launch:
    kernel: Any
    arguments: dict[str, Any]
    constants: dict[str, Any]


@contextlib.contextmanager
def watching_launches(watch: Callable[[Launch], None]) -> Iterator[None]:
    """Hands each launch to `watch` instead of running it."""

    def launch(kernel: Any, grid: Any, *arguments: Any, **constants: Any) -> None:
        watch(Launch(kernel, dict(zip(kernel.arg_names, arguments, strict=False)), constants))

    with mock.patch("wdsprep.encoders.vae.gpu.operations.launch", launch):
        yield


@contextlib.contextmanager
def fake_encoder(model: str, dtype: torch.dtype, frames: int | None = None) -> Iterator[Callable[[int, int, int], Any]]:
    """Gives a function of batch size, width and height that runs one of `ARCHITECTURES` in the Triton form.

    With `frames`, it runs one of `CLIP_ARCHITECTURES` on clips of that length.
    """
    from wdsprep.encoders.vae.gpu.encoder import TritonEncoder

    build, time_axis = (CLIP_ARCHITECTURES[model], [frames]) if frames else (ARCHITECTURES[model], [])
    with torch.device("meta"):
        encoder = TritonEncoder(read_blueprint(build(), clips=bool(frames)), dtype, signed=True)
    with FakeTensorMode(), torch.no_grad():
        for module in encoder.modules():
            for name, x in list(module.named_parameters(recurse=False)):
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
                setattr(module, name, torch.nn.Parameter(fake, requires_grad=False))
        yield lambda images, width, height: encoder(
            torch.empty(images, *time_axis, height, width, 3, dtype=torch.uint8, device="cuda")
        )
