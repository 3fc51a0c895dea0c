"""Runs the Triton form with no GPU and no memory, on fake tensors, to see what it would launch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from scripts.stand_in import sd_architecture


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
def fake_sd_encoder(dtype: torch.dtype) -> Iterator[Callable[[int, int, int], Any]]:
    """Gives a function of batch size, width and height that runs SD's architecture in the Triton form."""
    from wdsprep.encoders.vae.gpu.encoder import TritonEncoder

    with torch.device("meta"):
        encoder = TritonEncoder(sd_architecture(), dtype, signed=True)
    with FakeTensorMode(), torch.no_grad():
        for module in encoder.modules():
            for name, x in list(module.named_parameters(recurse=False)):
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")
                setattr(module, name, torch.nn.Parameter(fake, requires_grad=False))
        yield lambda images, width, height: encoder(
            torch.empty(images, height, width, 3, dtype=torch.uint8, device="cuda")
        )
