"""What a quantised model's config says about the size of its weights, and about how they are used."""

import re
from collections.abc import Mapping
from typing import Any

import torch

_HALF_PRECISION_BITS = 16
_FEWEST_BITS = 1  # for a method that states no width in a way that we know, so that its model is never refused unseen


def _stated_bits(settings: Mapping[str, Any]) -> float:
    """For each quantised weight, without its share of the scales."""
    if settings.get("load_in_4bit"):
        return 4
    if settings.get("load_in_8bit") or settings.get("quant_method") in ("fp8", "fbgemm_fp8", "eetq"):
        return 8
    return settings.get("bits") or _FEWEST_BITS


def _is_left_alone(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether the config lists this module, or one that holds it, among those that are not quantised."""
    listed = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert") or ()
    return any(re.search(rf"(^|\.){re.escape(entry)}(\.|$)", name) for entry in listed)


def bits_of(name: str, module: torch.nn.Module, weight: torch.Tensor, config: Any) -> float:
    """The fewest bits that each value of this weight takes on a device. `name` is the module's, within its model."""
    settings = getattr(config, "quantization_config", None)
    is_a_matrix = weight.ndim > 1 and not isinstance(module, torch.nn.Embedding)
    if not settings or not is_a_matrix or _is_left_alone(name, settings):
        return _HALF_PRECISION_BITS
    return _stated_bits(settings)


def compute_in(config: Any, dtype: torch.dtype) -> None:
    """A 4-bit model's config names the type that it multiplies in, which must be the run's, also for the fp32 check."""
    settings = getattr(config, "quantization_config", None)
    if settings and settings.get("load_in_4bit"):
        config.quantization_config = settings | {"bnb_4bit_compute_dtype": str(dtype).removeprefix("torch.")}


def cast_the_rest(model: Any, dtype: torch.dtype) -> None:
    """Beside bitsandbytes' matrices, transformers leaves the other weights as they are stored, whatever it is told."""
    if getattr(model, "quantization_method", None) != "bitsandbytes":
        return
    stay_wide = set(model._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()
    for name, parameter in model.named_parameters():
        if type(parameter) is torch.nn.Parameter and parameter.is_floating_point():  # a quantised one has its own class
            parameter.data = parameter.data.to(torch.float32 if stay_wide & set(name.split(".")) else dtype)
