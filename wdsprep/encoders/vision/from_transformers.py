"""Vision transformers through transformers."""

import functools
from typing import Any

import torch

from wdsprep.encoders import layers
from wdsprep.encoders.checkpoint import Checkpoint
from wdsprep.encoders.vision import VisionSpec
from wdsprep.encoders.vision.backbone import Backbone, Features, resample_positions
from wdsprep.errors import UsageError

_PROCESSOR = "preprocessor_config.json"
_TYPES = {  # model_type: family, class
    "dinov2": ("dinov2", "Dinov2Model"),
    "dinov2_with_registers": ("dinov2", "Dinov2WithRegistersModel"),
    "vit": ("dino", "ViTModel"),
    "vit_mae": ("mae", "ViTMAEModel"),
    "ijepa": ("ijepa", "IJepaModel"),
    "clip_vision_model": ("clip", "CLIPVisionModel"),
    "siglip_vision_model": ("siglip", "SiglipVisionModel"),
}


class TransformersBackbone(Backbone):
    def __init__(self, spec: VisionSpec, pinned: str | None) -> None:
        self.spec = spec
        self.checkpoint = Checkpoint.find(spec.model, spec.subfolder, pinned or spec.revision, ("", "image_encoder"))
        self.record = self.checkpoint.record()
        if "architecture" in self.checkpoint.json():
            prefix = "timm:" if self.checkpoint.is_local else "timm:hf-hub:"
            raise UsageError(f"{spec.model} is a timm model; write it as {prefix}{spec.model}")
        self.config = config = layers.tower_config(layers.load_config(self.checkpoint), "vision_config")
        if config.model_type not in _TYPES:
            raise UsageError(f"{spec.model} is a {config.model_type} model; vision encoders can be {', '.join(_TYPES)}")
        self.kind, self.class_name = _TYPES[config.model_type]
        self.family, self.patch, self.own_size = self.kind, config.patch_size, config.image_size
        self.width, self.has_class_token = config.hidden_size, self.kind not in ("ijepa", "siglip")
        self.prefix = self.has_class_token + getattr(config, "num_register_tokens", 0)
        if self.kind == "clip":
            self.final_norm, self.projection = False, config.projection_dim
        if self.kind == "mae":
            config.mask_ratio = 0.0  # by default it drops three patches of four
        if not spec.family:
            self.checkpoint.check_known(_PROCESSOR, " ; or set this encoder's `family` to use that family's statistics")
        processor = self.checkpoint.json(_PROCESSOR)
        if processor.get("image_mean") and processor.get("image_std"):
            self.colors = tuple(processor["image_mean"]), tuple(processor["image_std"])

    def _antialiased(self, embeddings: Any, _: torch.Tensor, height: int, width: int) -> torch.Tensor:
        if self.kind in ("clip", "siglip"):
            table = embeddings.position_embedding.weight
        else:
            table = embeddings.position_embeddings[0]
        return resample_positions(table, self.has_class_token, height // self.patch, width // self.patch)[None]

    def load(self, projected: bool) -> torch.nn.Module:
        options = {}
        if self.kind in ("dino", "ijepa"):
            options["add_pooling_layer"] = False
        name = "CLIPVisionModelWithProjection" if projected else self.class_name
        model = layers.load_pretrained(name, self.checkpoint, torch.float32, config=self.config, **options)
        if self.spec.positions == "antialias":
            embeddings: Any = layers.find_module(model, ["embeddings"])
            embeddings.interpolate_pos_encoding = functools.partial(self._antialiased, embeddings)
        return model

    def run(self, net: Any, x: torch.Tensor, projected: bool) -> Features:
        options: dict[str, Any] = {}
        if self.kind != "dinov2":  # which always does
            options["interpolate_pos_encoding"] = True
        if self.kind == "mae":  # it orders its patches by this noise, which it would otherwise draw at random
            count = (x.shape[2] // self.patch) * (x.shape[3] // self.patch)
            options["noise"] = torch.arange(count, device=x.device).expand(len(x), -1)
        # SigLIP's head has a `layernorm` too, but a deeper one.
        norm: Any = layers.find_module(net, ["post_layernorm"]) or layers.find_module(net, ["layernorm"])
        with layers.input_of(norm) as before:
            result = net(pixel_values=x, **options)
        tokens = result.last_hidden_state
        if self.kind == "clip":
            return Features(tokens, norm(tokens), result.image_embeds if projected else result.pooler_output)
        if self.kind == "siglip":
            return Features(before[0], tokens, result.pooler_output)
        if self.has_class_token:
            return Features(before[0], tokens, tokens[:, 0])
        return Features(before[0], tokens, tokens.mean(1))
