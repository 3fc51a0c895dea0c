"""A view's crop, which is the VAE's own, to patch tokens and a pooled feature."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.functional import interpolate

from wdsprep.dataset.columns import Column, Role
from wdsprep.encoders import layers, openclip
from wdsprep.encoders.base import Encoder, Inputs, Rows, flips
from wdsprep.encoders.vision import VisionSpec, from_timm
from wdsprep.encoders.vision.backbone import FAMILIES, Backbone, VisionFamily
from wdsprep.encoders.vision.from_open_clip import OpenClipBackbone
from wdsprep.encoders.vision.from_transformers import TransformersBackbone
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View
from wdsprep.records import Size

_LIBRARIES: dict[str, Any] = {
    from_timm.PREFIX: from_timm.TimmBackbone,
    openclip.PREFIX: OpenClipBackbone,
    "": TransformersBackbone,
}


T = TypeVar("T")


def _if_constant(values: set[T]) -> T | None:
    """The value that all samples have, or None if they differ."""
    if len(values) == 1:
        return next(iter(values))
    return None


class _Net(torch.nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: torch.nn.Module, family: VisionFamily, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.register_buffer("mean", torch.tensor(family.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(family.std)[:, None, None])


class VisionEncoder(Encoder):
    view: View

    def __init__(self, name: str, spec: VisionSpec, view: View, pinned: str | None) -> None:
        self.name, self.section, self.spec, self.view = name, f"vision.{name}", spec, view
        library = next(kind for prefix, kind in _LIBRARIES.items() if spec.model.startswith(prefix))
        self.backbone: Backbone = library(spec, pinned)
        self.model, backbone = self.backbone.record, self.backbone
        known = spec.family or backbone.family
        if not known and "repa" in (spec.final_norm, spec.class_token):
            raise UsageError(f"timm does not say what family {spec.model} is of; set {self.section}.family")
        # With no family to go by, patches of 14 px get 224 px for each 256, so that the grid is the latent's half.
        usual = "dinov2" if backbone.patch == 14 else "dino"
        self.family = FAMILIES[known or usual]
        if backbone.colors and not spec.family:
            self.family = dataclasses.replace(self.family, mean=backbone.colors[0], std=backbone.colors[1])
        if "siglip" in (known, backbone.family):
            self.unsafe_precisions = (
                "bf16",
            )  # a few tokens of some photos swing widely, and move the whole by up to 10%
        choices: dict[Any, bool] = {None: backbone.final_norm, "repa": self.family.repa_final_norm}
        self.final_norm = choices.get(spec.final_norm, spec.final_norm is True)
        self.class_token = spec.class_token is True
        if spec.class_token == "repa":
            self.class_token = self.family.repa_class_token
        projects = backbone.projects if spec.projected is None else spec.projected
        self.projected = "pooled" in spec.outputs and projects
        for field, problem in (
            ("class_token", self.class_token and not backbone.has_class_token and "has no class token"),
            ("projected", self.projected and not backbone.projection and "has no projection"),
            ("timm_arguments", spec.timm_arguments and library is not from_timm.TimmBackbone and "is no timm model"),
            ("size", any(side % backbone.patch for side in spec.size or ()) and f"has patches of {backbone.patch} px"),
        ):
            if problem:
                raise UsageError(f"{spec.model} {problem}; change {self.section}.{field}")
        self.tokens = math.prod(side // backbone.patch for side in self.input_size(view.spec.size))

    def input_size(self, crop: Size) -> Size:
        scale, patch = self.family.scale, self.backbone.patch
        if self.spec.size or scale is None:
            return self.spec.size or (self.backbone.own_size,) * 2
        return max(1, round(crop[0] * scale / patch)) * patch, max(1, round(crop[1] * scale / patch)) * patch

    def columns(self) -> list[Column]:
        backbone, patch = self.backbone, self.backbone.patch
        fixed = self.spec.size or self.family.scale is None
        sizes = self.view.sizes
        if fixed and not sizes:
            sizes = ((1, 1),)  # any size gives the same input
        inputs = {self.input_size(size) for size in sizes}
        counts = {(width // patch) * (height // patch) + self.class_token for width, height in inputs}
        info = {
            "mean": self.family.mean,
            "std": self.family.std,
            "input_size": _if_constant(inputs),
            "input_scale": None if fixed else self.family.scale,
            "positions": self.spec.positions,
        }
        if backbone.quick_gelu:
            info["quick_gelu"] = True
        kinds: dict[str, tuple[tuple[int | None, ...], dict[str, Any]]] = {
            "patches": (
                (_if_constant(counts), backbone.width),
                info | {"patch": patch, "final_norm": self.final_norm, "class_token": self.class_token},
            ),
            "pooled": (
                (backbone.projection if self.projected else backbone.width,),
                info | {"projected": self.projected},
            ),
        }
        columns = []
        for output in self.spec.outputs:
            shape, settings = kinds[output]
            columns.append(
                self.column(f"{self.name}_{output}", Role(output), self.spec.store, shape, settings=settings)
            )
        return self.with_mirrors(columns)

    def prepare(self, rows: Rows) -> Inputs:
        """SigLIP's processor resizes in 8 bits. Resizing in floats instead would move its features by 6%."""
        if self.family.scale is not None or (size := self.input_size(rows.size)) == rows.size:
            return Inputs()
        pixels = torch.from_numpy(np.stack(rows.images)).permute(0, 3, 1, 2)
        resized = interpolate(pixels, size[::-1], mode="bicubic", antialias=True)
        return Inputs({f"{self.name}/resized": resized.permute(0, 2, 3, 1).contiguous().numpy()})

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        layers.narrow_products(model := self.backbone.load(self.projected), device, dtype)
        return _Net(model, self.family, dtype).to(device)

    def _features(self, net: Any, pixels: torch.Tensor) -> dict[str, Any]:
        x = pixels.permute(0, 3, 1, 2).float() / 255
        size = self.input_size((x.shape[3], x.shape[2]))[::-1]
        if size != x.shape[2:]:
            x = interpolate(x, size, mode="bicubic", antialias=2 * size[0] <= x.shape[2] or 2 * size[1] <= x.shape[3])
        with layers.autocast(x.device, net.dtype):
            features = self.backbone.run(net.model, (x - net.mean) / net.std, self.projected)
        tokens = features.after_norm if self.final_norm else features.before_norm
        patches = tokens[:, self.backbone.prefix :]
        if self.class_token:
            patches = torch.cat([tokens[:, :1], patches], 1)
        return {"patches": patches, "pooled": features.pooled}

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        own = tensors.get(f"{self.name}/resized", tensors[self.view.tensor])
        features = {suffix: self._features(net, pixels) for suffix, pixels in flips(self.view, own)}
        return {f"{self.name}_{name}{suffix}": x[name] for suffix, x in features.items() for name in self.spec.outputs}
