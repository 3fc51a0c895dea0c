"""The VAE's forms. A new one is a `Form` and an entry in `FORMS`."""

import importlib.util
import os
import shutil
from typing import Any

import torch

from wdsprep.encoders.forms import LIBRARY, Form
from wdsprep.encoders.vae.blueprint import Blueprint, read_blueprint
from wdsprep.encoders.vae.compiled import CompiledNet
from wdsprep.encoders.vae.cpu import winograd
from wdsprep.encoders.vae.cpu.encoder import CpuEncoder
from wdsprep.encoders.vae.cpu.fused import Bf16
from wdsprep.encoders.vae.net import DiffusersEncoder, LatentNet
from wdsprep.encoders.vae.pretrained import PretrainedVae
from wdsprep.encoders.vae.still import use_2d_convolutions

_KL_CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2")
_CAUSAL_CLASSES = ("AutoencoderKLQwenImage", "AutoencoderKLWan")
_WAN_CLASSES = (*_CAUSAL_CLASSES, "AutoencoderKLQwenImage21")  # the last has the same layers, already in 2-D
_NO_TILES = "it does not tile"


def _why_not_as_stills(encoder: PretrainedVae) -> str | None:
    """For the forms that run diffusers' own code on whole, single pictures."""
    if encoder.spec.tiling:
        return _NO_TILES
    return "it serves only stills" if encoder.view.has_time else None


def _why_no_blueprint(encoder: PretrainedVae) -> str | None:
    """None for the architectures of SD's VAE and of Wan's, at any width and depth."""
    config, name = encoder.config, encoder.config.get("_class_name")
    if encoder.spec.tiling:
        return _NO_TILES
    if encoder.spec.trust_remote_code:
        return "it does not serve a model that may bring its own code"
    if name in _WAN_CLASSES:
        return None
    if name not in _KL_CLASSES:
        return f"it serves {', '.join(_KL_CLASSES + _WAN_CLASSES)}, and {encoder.spec.model} is an {name}"
    if config["act_fn"] not in ("silu", "swish") or set(config["down_block_types"]) != {"DownEncoderBlock2D"}:
        return f"it serves only DownEncoderBlock2D with SiLU, and {encoder.spec.model} has other blocks"
    return None


def _blueprint(encoder: PretrainedVae) -> Blueprint:
    return read_blueprint(encoder.load_encoder_half(torch.float32), clips=encoder.view.has_time)


def _last_width(encoder: PretrainedVae) -> int:
    config = encoder.config
    if config["_class_name"] in _WAN_CLASSES:
        return config["base_dim"] * config["dim_mult"][-1]
    return config["block_out_channels"][-1]


def _missing_for_gpu_kernels() -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed; it comes with torch's CUDA builds for Linux"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler; install gcc, or name a compiler in CC"
    return None


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class Triton(Form):
    """Channels-last throughout, with fused kernels between the convolutions."""

    name = "triton"
    automatic_on = ("cuda",)

    def unsuited(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cuda" and not (device.type == "cpu" and _is_interpreted()):
            return "it needs a CUDA device or, to try it slowly on a CPU, TRITON_INTERPRET=1"
        return _why_no_blueprint(encoder)

    def missing(self, device: torch.device) -> str | None:
        if _is_interpreted() and importlib.util.find_spec("triton"):
            return None
        return _missing_for_gpu_kernels()

    def build(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        from wdsprep.encoders.vae.gpu.encoder import TritonEncoder

        raw = TritonEncoder(_blueprint(encoder), dtype, encoder.input_range == "signed")
        return LatentNet(raw, encoder, dtype).to(device)


class Fused(Form):
    """bf16 on a CPU, through oneDNN's packed convolutions."""

    name = "fused"
    automatic_on = ("cpu",)

    def unsuited(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> str | None:
        if (device.type, dtype) != ("cpu", torch.bfloat16):
            return "it runs in bf16 on a CPU"
        return _why_no_blueprint(encoder)

    def build(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return LatentNet(CpuEncoder(_blueprint(encoder), Bf16(), encoder.input_range), encoder, dtype)


class Winograd(Form):
    """fp32 on a CPU, with at most a quarter of the multiplications in the 3x3 convolutions."""

    name = "winograd"
    automatic_on = ("cpu",)

    def unsuited(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> str | None:
        if (device.type, dtype) != ("cpu", torch.float32):
            return "it runs in fp32 on a CPU"
        if reason := _why_no_blueprint(encoder):
            return reason
        if _last_width(encoder) < winograd.MIN_CHANNELS:
            return "the model is too narrow to gain from it"
        return None

    def build(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return LatentNet(CpuEncoder(_blueprint(encoder), winograd.Fp32(), encoder.input_range), encoder, dtype)


class Still(Form):
    """A video VAE with 2-D convolutions."""

    name = "2d"

    def unsuited(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> str | None:
        if encoder.config["_class_name"] not in _CAUSAL_CLASSES:
            return f"it serves {' and '.join(_CAUSAL_CLASSES)}"
        return _why_not_as_stills(encoder)

    def build(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return _channels_last(encoder, dtype).to(device)


class Compiled(Form):
    name = "compiled"
    automatic_on = ("cuda",)
    slow_to_build = True

    def unsuited(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> str | None:
        if encoder.config.get("_class_name") == "AutoencoderKLHunyuanVideo15":
            return "diffusers' own code for this model takes no batches"
        return _why_not_as_stills(encoder)

    def missing(self, device: torch.device) -> str | None:
        if device.type == "cuda":
            return _missing_for_gpu_kernels()
        return None

    def build(self, encoder: PretrainedVae, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return CompiledNet(_channels_last(encoder, dtype).to(device), one_size=len(encoder.view.spec.sizes) == 1)

    def share(self, net: Any, encoder: PretrainedVae) -> torch.nn.Module:
        """Each view has other sizes, and so a graph of its own."""
        return CompiledNet(net.eager, one_size=len(encoder.view.spec.sizes) == 1)

    def padded_size(self, encoder: PretrainedVae, count: int, most: int) -> int:
        if len(encoder.view.spec.sizes) == 1:
            return most
        return min(max(count, 2), most)


def _channels_last(encoder: PretrainedVae, dtype: torch.dtype) -> torch.nn.Module:
    vae = encoder.load_encoder_half(dtype)
    if encoder.config["_class_name"] in _CAUSAL_CLASSES:
        use_2d_convolutions(vae)
    return LatentNet(DiffusersEncoder(vae, encoder, dtype, channels_last=True), encoder, dtype)


# A job that is too short for a race takes the first of these that passes the check.
FORMS = (Triton(), Fused(), Winograd(), Still(), LIBRARY, Compiled())
