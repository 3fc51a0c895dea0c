"""A single file of weights, as fine-tunes of Stable Diffusion and their VAEs are shared.

It has no configs and no tokenizers. Those come from its base, which is a model in diffusers' layout. The user may name
that as FILE@BASE.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from wdsprep.encoders.checkpoint import loading
from wdsprep.errors import UsageError

if TYPE_CHECKING:
    import torch

_SD = ("StableDiffusionPipeline",)
_SDXL = ("StableDiffusionXLPipeline",)
_SD3 = ("StableDiffusion3Pipeline",)
_FLUX = ("FluxPipeline", "FluxKontextPipeline")
# The kinds that diffusers tells apart for certain, and the pipelines that may be their base. Among the others, it takes
# FLUX.2 Klein for FLUX.2, for example.
_PIPELINES = {
    "v1": _SD,
    "v2": _SD,
    "xl_base": _SDXL,
    "playground-v2-5": _SDXL,
    "sd3": _SD3,
    "sd35_medium": _SD3,
    "sd35_large": _SD3,
    "flux-dev": _FLUX,
    "flux-schnell": _FLUX,
}
_SD1_TEXT_WIDTH = 768


@dataclass(frozen=True)
class Architecture:
    """What a whole checkpoint is, by the names and shapes of its tensors."""

    name: str  # diffusers' own, such as v2 or xl_base
    base: str  # the repository from which diffusers takes its configs
    pipelines: tuple[str, ...]


def _is_safetensors(path: str) -> bool:
    return path.endswith((".safetensors", ".sft"))


def _unpickled(path: str) -> Mapping[str, Any]:
    """Runs none of the file's code, and reads a tensor only when it is used."""
    import pickle
    import zipfile

    import torch

    try:
        entries = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} holds something other than tensors, and reading that could run its code; name a .safetensors "
            "file, or a diffusers folder"
        ) from None
    while "state_dict" in entries:
        entries = entries["state_dict"]
    return {name: value for name, value in entries.items() if torch.is_tensor(value)}


def outlines(path: str) -> dict[str, "torch.Tensor"]:
    """Each tensor's shape by its name, without its values."""
    import torch
    from safetensors import safe_open

    with loading(path):
        if not _is_safetensors(path):
            return {name: tensor.to("meta") for name, tensor in _unpickled(path).items()}
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: torch.empty(file.get_slice(name).get_shape(), device="meta") for name in names}


def read_tensors(path: str, prefix: str) -> dict[str, "torch.Tensor"]:
    """Those whose names begin with `prefix`, less that prefix. No other is read, so the denoiser stays on the disk."""
    from safetensors import safe_open

    with loading(path):
        if _is_safetensors(path):
            with safe_open(path, "pt") as file:
                names = file.keys()
                tensors = {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
        else:
            tensors = {name: tensor for name, tensor in _unpickled(path).items() if name.startswith(prefix)}
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def find_prefix(path: str, prefixes: tuple[str, ...]) -> str | None:
    """The first of them that a tensor's name begins with."""
    names = outlines(path)
    return next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)), None)


def is_quantised(tensors: Mapping[str, "torch.Tensor"]) -> bool:
    """Such values mean nothing without their scales, which each tool stores in a way of its own."""
    return any(tensor.element_size() == 1 for name, tensor in tensors.items() if name.endswith("weight"))


def kind_of(path: str) -> Architecture | None:
    """None if the tensors do not show it, as those of a VAE or a text encoder alone never do."""
    from diffusers.loaders import single_file_utils as library

    tensors = outlines(path)
    with loading(path):
        name = library.infer_diffusers_model_type(tensors)
    if name == "v1":  # which is also its answer for every file that it does not know
        reads_text = tensors.get(library.CHECKPOINT_KEY_NAMES["v2"])
        if reads_text is None or reads_text.shape[-1] != _SD1_TEXT_WIDTH:
            return None
    if name not in _PIPELINES:
        return None
    return Architecture(
        name, library.DIFFUSERS_DEFAULT_PIPELINE_PATHS[name]["pretrained_model_name_or_path"], _PIPELINES[name]
    )
