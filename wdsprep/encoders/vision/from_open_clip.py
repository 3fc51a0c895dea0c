"""The image tower of an open_clip model."""

from typing import Any

import torch

from wdsprep.encoders.openclip import OpenClip
from wdsprep.encoders.vision import VisionSpec
from wdsprep.encoders.vision.backbone import Backbone, Features, resample_positions
from wdsprep.encoders.vision.from_timm import run_timm
from wdsprep.errors import UsageError


class OpenClipBackbone(Backbone):
    def __init__(self, spec: VisionSpec, pinned: str | None) -> None:
        import timm

        self.source = OpenClip.find(spec.model, pinned or spec.revision)
        self.record, config, stated = self.source.record(), self.source.config["vision_cfg"], self.source.preprocess
        self.own_size, self.projection, self.projects = (
            config.get("image_size", 224),
            self.source.config["embed_dim"],
            True,
        )
        if stated.get("mean") and stated.get("std"):
            self.colors = tuple(stated["mean"]), tuple(stated["std"])
        if name := config.get("timm_model_name"):  # as SigLIP's are; these run at their own size only
            with torch.device("meta"):
                trunk = timm.create_model(name)
            if type(trunk).__name__ == "VisionTransformer":
                self.family, self.patch, self.width = "siglip", trunk.patch_embed.patch_size[0], trunk.embed_dim
                self.prefix, self.has_class_token = trunk.num_prefix_tokens, trunk.has_class_token
                return
        if name or not isinstance(config.get("layers", 12), int) or config.get("attentional_pool"):
            raise UsageError(f"{spec.model} has an image tower that is not a plain vision transformer")
        self.family, self.patch, self.width = "clip", config.get("patch_size", 16), config.get("width", 768)
        self.prefix, self.has_class_token = 1, True

    def load(self, projected: bool) -> torch.nn.Module:
        return self.source.load().visual

    def run(self, net: Any, x: torch.Tensor, projected: bool) -> Features:
        if hasattr(net, "trunk"):
            features = run_timm(net.trunk, x, projected)
            return features._replace(pooled=net.head(features.pooled)) if projected else features
        positions = resample_positions(net.positional_embedding, 1, x.shape[2] // self.patch, x.shape[3] // self.patch)
        patches = net.conv1(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([net.class_embedding.expand(len(x), 1, -1), patches], 1) + positions
        tokens = net.transformer(net.ln_pre(tokens))
        pooled, _ = net._pool(tokens)
        return Features(tokens, net.ln_post(tokens), pooled @ net.proj if projected else pooled)
