"""Text encoders of many billions of parameters: only what a prompt needs of them, and never a second copy."""

from typing import Any

import torch
from torch.nn.utils import parametrize

from wdsprep.encoders import layers
from wdsprep.encoders.checkpoint import Checkpoint, loading, weight_files
from wdsprep.encoders.prompt.index import Part
from wdsprep.encoders.prompt.quantization import bits_of, cast_the_rest, compute_in
from wdsprep.encoders.prompt.single_file import build_encoder, read_encoder

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}
_IMAGE_TOWERS = ("visual", "vision_tower", "multi_modal_projector")


def read_config(part: Part, depth: int | None) -> Any:
    """With a `depth`, the layers past it are left out."""
    config = layers.load_config(part.checkpoint)
    if part.class_name == "T5GemmaEncoder":  # it is published with the config of the whole model
        config = getattr(config, "encoder", config)
    if part.class_name.startswith("CLIPText"):  # it may be taken from a whole CLIP
        config = layers.tower_config(config, "text_config")
    text = config.get_text_config()
    text.use_cache = False
    if depth and depth < text.num_hidden_layers:
        text.num_hidden_layers = depth
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:depth]
    return config


def _drop_unused(model: torch.nn.Module, sees_picture: bool) -> None:
    """No pipeline reads the scores of the next token, which would take more memory than all the states."""
    for module in list(model.modules()):
        for name, _ in list(module.named_children()):
            if name == "lm_head" or (name in _IMAGE_TOWERS and not sees_picture):
                setattr(module, name, torch.nn.Identity())


def without_weights(part: Part, config: Any) -> Any:
    with loading(part.checkpoint.model), torch.device("meta"):
        model = part.find_class()(config)
    _drop_unused(model, part.sees_picture)
    return model


def least_bytes(model: torch.nn.Module, config: Any) -> int:
    """The room that the weights take in half precision or, if the model is quantised, as they are stored.

    `model` comes from `without_weights`, so nothing need be downloaded. Tied weights count once.
    """
    bits = 0.0
    for path, weight in model.named_parameters():
        name = path.rpartition(".")[0]
        bits += weight.numel() * bits_of(name, model.get_submodule(name), weight, config)
    return int(bits) // 8


def _narrow_type(checkpoint: Checkpoint) -> torch.dtype | None:
    """The half-precision type that all weights are stored in, if there is one. A config's word may be wrong."""
    from safetensors import safe_open

    whole, index, *_ = weight_files("model", checkpoint.fetch_weights("model"))
    types: dict[str, str] = {}
    for name in set(checkpoint.json(index).get("weight_map", {}).values()) or [whole]:
        path = checkpoint.file(name)
        if not path:
            return None
        with loading(checkpoint.model), safe_open(path, "pt") as weights:
            types |= {key: weights.get_slice(key).get_dtype() for key in weights.keys()}  # noqa: SIM118
    found = {kind for key, kind in types.items() if ".wo." not in key} - {"I64"}  # which CLIP's positions are
    if found != {"F16"}:  # only beside fp16 does transformers keep T5's `wo` in fp32
        found = set(types.values()) - {"I64"}
    return _NARROW.get(found.pop()) if len(found) == 1 else None


class _ToFloat32(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def _compute_in_float32(model: Any) -> None:
    """The matrices stay as they are stored, and each is widened for the moment of its use. That loses nothing."""
    for module in list(model.modules()):
        is_linear = isinstance(module, torch.nn.Linear)
        for name, parameter in module.named_parameters(recurse=False):
            if not (is_linear and name == "weight"):
                parameter.data = parameter.data.float()
        if hasattr(module, "scalar_embed_scale"):  # Gemma's, which loading has rounded to the narrow type
            module.embed_scale = torch.full_like(module.embed_scale, module.scalar_embed_scale, dtype=torch.float32)
        if is_linear:
            parametrize.register_parametrization(module, "weight", _ToFloat32(), unsafe=True)


def load_encoder(part: Part, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Each tensor goes from its file to the device. In fp32, a half-precision model takes hardly more room."""
    compute_in(config, dtype)
    narrow, may_stay_narrow = None, dtype == torch.float32 and not hasattr(config, "quantization_config")
    if part.checkpoint.weights:
        tensors = read_encoder(part, read_config(part, None))
        stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
        if may_stay_narrow and len(stored) == 1 and stored <= set(_NARROW.values()):
            narrow = stored.pop()
        model = build_encoder(part, config, tensors, device, narrow or dtype)
    else:
        if may_stay_narrow:
            narrow = _narrow_type(part.checkpoint)
        model = layers.load_pretrained(
            part.find_class(), part.checkpoint, narrow or dtype, config=config, device_map=device
        )
    _drop_unused(model, part.sees_picture)
    cast_the_rest(model, dtype)
    if narrow:
        _compute_in_float32(model)
    return model
