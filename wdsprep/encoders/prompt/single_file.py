"""A pipeline's text encoders from a single file, where they are alone or parts of a whole checkpoint."""

import re
from types import SimpleNamespace
from typing import Any

import torch

from wdsprep.encoders import weights_file
from wdsprep.encoders.checkpoint import check_complete, loading
from wdsprep.encoders.prompt.index import Part
from wdsprep.errors import UsageError

Tensors = dict[str, torch.Tensor]

_LAYER = re.compile(r"(?:(?:text_model\.)?encoder|model)\.(?:layers|block)\.(\d+)\.")
_CLIP_L, _CLIP_G, _T5 = (f"text_encoders.{name}.transformer." for name in ("clip_l", "clip_g", "t5xxl"))
_OPEN_CLIP = ("cond_stage_model.model.", "conditioner.embedders.1.model.")  # these have open_clip's names
_FLUX: dict[str, tuple[str, ...]] = {"text_encoder": (_CLIP_L,), "text_encoder_2": (_T5,)}
# By pipeline and part, what the names of its tensors may begin with in a whole checkpoint.
_PREFIXES: dict[str, dict[str, tuple[str, ...]]] = {
    "StableDiffusionPipeline": {"text_encoder": ("cond_stage_model.transformer.", _OPEN_CLIP[0])},
    "StableDiffusionXLPipeline": {
        "text_encoder": ("conditioner.embedders.0.transformer.",),
        "text_encoder_2": (_OPEN_CLIP[1],),
    },
    "StableDiffusion3Pipeline": {"text_encoder": (_CLIP_L,), "text_encoder_2": (_CLIP_G,), "text_encoder_3": (_T5,)},
    "FluxPipeline": _FLUX,
    "FluxKontextPipeline": _FLUX,
}


def prefix_of(path: str, pipeline: str, part: str) -> str | None:
    """None if the file is no whole checkpoint that holds this part."""
    return weights_file.find_prefix(path, _PREFIXES.get(pipeline, {}).get(part, ()))


def _with_transformers_names(tensors: Tensors, prefix: str, config: Any) -> Tensors:
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    if prefix in _OPEN_CLIP:
        with_prefix = {prefix + name: tensor for name, tensor in tensors.items()}
        return convert_open_clip_checkpoint(SimpleNamespace(config=config), with_prefix, prefix)
    if prefix == _CLIP_L:  # where a file leaves this projection out, diffusers takes the identity too
        like = next(tensor for tensor in tensors.values() if tensor.is_floating_point())
        return {"text_projection.weight": torch.eye(config.hidden_size, dtype=like.dtype)} | tensors
    return tensors


def read_encoder(part: Part, config: Any) -> Tensors:
    """The tensors of one text encoder, under transformers' names. `config` has all its layers."""
    path = part.checkpoint.weights
    assert path
    tensors = weights_file.read_tensors(path, part.prefix)
    if weights_file.is_quantised(tensors):
        raise UsageError(
            f"the {part.name} in {path} is quantised; name one in full or half precision with "
            f"--set prompt.parts.{part.name}=MODEL"
        )
    with loading(path):
        tensors = _with_transformers_names(tensors, part.prefix, config)
    depth = config.get_text_config().num_hidden_layers
    if any(int(layer[1]) >= depth for layer in map(_LAYER.match, tensors) if layer):  # transformers would drop them
        raise UsageError(
            f"the {part.name} in {path} has more layers than the {depth} of that in {part.checkpoint.model}; name the "
            f"pipeline that it is for, as in {path}@PIPELINE"
        )
    return tensors


def build_encoder(part: Part, config: Any, tensors: Tensors, device: torch.device, dtype: torch.dtype) -> Any:
    options = {"dtype": dtype, "device_map": device, "use_kernels": False, "output_loading_info": True}
    with loading(part.checkpoint.name):
        model, report = part.find_class().from_pretrained(None, config=config, state_dict=tensors, **options)
    check_complete(part.checkpoint.name, [*report["missing_keys"], *report["mismatched_keys"]])
    return model.eval().requires_grad_(False)
