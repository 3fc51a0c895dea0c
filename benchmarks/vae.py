"""The VAE alone on the CPU at 256 px: against OpenVINO, its own convolutions, and the whole job."""

import functools
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.engine import ready_engine
from benchmarks.job import whole_job
from benchmarks.kit import Setup, alone, line, plain_pixels, race, verdict
from wdsprep.recipe import Recipe
from wdsprep.run.device.hardware import DTYPES, Hardware
from wdsprep.run.options import Options

IMAGES = 12
Encode = Callable[[torch.Tensor], Any]  # takes [1, 3, 256, 256] in [-1, 1], and gives the posterior's mean


def _hardware() -> Hardware:
    hardware = Hardware.detect(Options(device="cpu"))
    hardware.activate()
    return hardware


class _Encoder(torch.nn.Module):
    def __init__(self, model: str) -> None:
        from diffusers import AutoencoderKL

        super().__init__()
        vae = AutoencoderKL.from_pretrained(model).eval().requires_grad_(False)
        self.layers = torch.nn.Sequential(vae.encoder, vae.quant_conv)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)[:, :4]


@functools.cache
def _ours(model: str) -> Encode:
    recipe = Recipe.model_validate({"vae": {"model": model, "latent": "mean", "normalize": False}})
    probe = {"pixels": np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)}
    engine = ready_engine(recipe.bind()[0], Options(device="cpu"), 1, probe)
    return lambda x: engine.runners[0].run({"pixels": ((x + 1) * 127.5).round().byte().permute(0, 2, 3, 1)})["latent"]


@functools.cache
def _openvino(model: str) -> Encode:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it would report to its makers
    import openvino

    graph = openvino.convert_model(_Encoder(model), example_input=torch.zeros(1, 3, 256, 256), input=[1, 3, 256, 256])
    settings = {"INFERENCE_PRECISION_HINT": _hardware().precisions[0].replace("fp", "f"), "PERFORMANCE_HINT": "LATENCY"}
    compiled = openvino.Core().compile_model(graph, "CPU", settings)
    return lambda x: compiled(x.contiguous().numpy())[0]


@functools.cache
def _floor(model: str) -> Encode:
    """Only the direct convolutions, channels-last, on inputs that are already there."""
    dtype, calls = DTYPES[_hardware().precisions[0]], []
    encoder = _Encoder(model).to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in encoder.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(lambda conv, inputs: calls.append((conv.forward, inputs[0])))
    encoder(torch.randn(1, 3, 256, 256).to(dtype, memory_format=torch.channels_last))
    return lambda _: [convolve(x).shape for convolve, x in calls]


def _rate(make: Callable[[str], Encode], model: str, photo: bytes) -> float:
    encode, x = make(model), plain_pixels(photo)[None]
    encode(x)
    start = time.perf_counter()
    for _ in range(IMAGES):
        encode(x)
    return IMAGES / (time.perf_counter() - start)


def _error(make: Callable[[str], Encode], model: str, photo: bytes) -> float:
    exact = _Encoder(model)(x := plain_pixels(photo)[None]).numpy()
    return float(np.linalg.norm(np.asarray(make(model)(x)) - exact) / np.linalg.norm(exact))


def run(setup: Setup) -> None:
    makers = [_ours, _floor, *([_openvino] if importlib.util.find_spec("openvino") else [])]
    contenders: dict[str, Any] = {x.__name__: functools.partial(_rate, x, setup.vae, setup.photos[0]) for x in makers}
    contenders["job"] = functools.partial(whole_job, setup.vae, "cpu", setup.tars("vae", 5, 8), setup.scratch)
    rates, precision = race(contenders, setup.rounds), _hardware().precisions[0]
    errors = {x.__name__: alone(_error, x, setup.vae, setup.photos[0]) for x in makers if x is not _floor}
    line(f"wdsprep, {precision}, error {errors['_ours']:.1e}", f"{rates['_ours']:.2f} images/s")
    if "_openvino" in rates:
        what, rate = f"OpenVINO, {precision}, error {errors['_openvino']:.1e}", rates["_openvino"]
        line(what, f"{rate:.2f} images/s", verdict(rates["_ours"] / rate, 1.05))
    else:
        line("OpenVINO", "not installed")
    line(
        "the floor: direct convolutions alone",
        f"{rates['_floor']:.2f} images/s",
        verdict(rates["_ours"] / rates["_floor"], 0.92),
    )
    line("the whole job", f"{rates['job']:.2f} images/s", verdict(rates["job"] / rates["_ours"], 0.95))
