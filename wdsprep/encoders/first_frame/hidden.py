"""A clip's first frame through its pipeline's own image processor and image encoder."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from wdsprep.dataset.columns import Column, Role
from wdsprep.encoders import layers
from wdsprep.encoders.base import Encoder, Inputs, Rows
from wdsprep.encoders.checkpoint import Checkpoint, loading
from wdsprep.encoders.first_frame import FirstHidden
from wdsprep.encoders.prompt.index import Part, PipelineIndex
from wdsprep.errors import UsageError
from wdsprep.media.images.spec import View


def _find_part(index: PipelineIndex, name: str, marker: str) -> Part:
    folder, stated = index.folder(name), index.class_of(name)
    if not (stated and folder.file(marker)):
        raise UsageError(
            f"{index.root.model} lacks its {name}, or it is not in the cache; name a whole pipeline, or do without "
            "the first frame's states with --set first_hidden=none"
        )
    return Part(name, *stated, Checkpoint.find(folder.model, None, folder.revision, [folder.subfolder], [marker]))


class _Net(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype


class FirstHiddenEncoder(Encoder):
    view: View

    def __init__(self, name: str, spec: FirstHidden, view: View, pinned: str | None) -> None:
        self.name, self.section, self.spec, self.view = name, name, spec, view
        index = PipelineIndex.find(spec.model, pinned)
        states = index.family.clips and index.clips().image_states
        if not states:
            raise UsageError(f"{spec.model} has no use for the first frame's states; leave first_hidden out")
        self._states = states
        self._encoder = _find_part(index, "image_encoder", "config.json")
        self._processor_part = _find_part(index, states.processor, "preprocessor_config.json")
        self.model = self._encoder.checkpoint.record() | {"class": self._encoder.class_name}
        if index.root.is_local:  # the processor's config decides the states too
            both = f"{self._encoder.checkpoint.revision} {self._processor_part.checkpoint.revision}"
            self.model["revision"] = f"sha256:{hashlib.sha256(both.encode()).hexdigest()}"
        self._config = config = layers.tower_config(layers.load_config(self._encoder.checkpoint), "vision_config")
        is_siglip = config.model_type.startswith("siglip")
        self.tokens = (config.image_size // config.patch_size) ** 2 + (not is_siglip)  # CLIP has a class token
        if is_siglip and spec.resize == "original":
            raise UsageError(f"first_hidden.resize=original is Wan's, and {spec.model} is another model; leave it out")
        if is_siglip:
            self.unsafe_precisions = ("bf16",)  # as under `vision`: a few tokens of some photos swing widely

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_processor"}

    @functools.cached_property
    def _processor(self) -> Any:
        kind, checkpoint = self._processor_part.find_class(), self._processor_part.checkpoint
        with loading(checkpoint.model):
            return kind.from_pretrained(checkpoint.model, **checkpoint.arguments)

    def columns(self) -> list[Column]:
        shape = self.tokens, self._config.hidden_size
        settings: dict[str, Any] = {"layer": self._states.layer}
        if self.spec.resize == "original":
            settings["resize"] = self.spec.resize
        return self.with_mirrors([self.column(self.name, Role.HIDDEN, self.spec.store, shape, settings=settings)])

    def _processed(self, frames: list[np.ndarray]) -> torch.Tensor:
        pictures = [Image.fromarray(frame) for frame in frames]
        return self._processor(images=pictures, return_tensors="pt", **self._states.processor_options)["pixel_values"]

    def _squashed(self, frames: list[np.ndarray]) -> torch.Tensor:
        """As Wan's original code does it: the whole frame, with no antialiasing and no clamp."""
        pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255
        pixels = interpolate(pixels, (self._config.image_size,) * 2, mode="bicubic", align_corners=False)
        mean, std = torch.tensor([self._processor.image_mean, self._processor.image_std])[..., None, None]
        return (pixels - mean) / std

    def prepare(self, rows: Rows) -> Inputs:
        """A mirror image is processed anew, since a processor's crop may lie half a pixel off the middle."""
        inputs, resize = Inputs(), self._squashed if self.spec.resize == "original" else self._processed
        for column in self.columns():
            frames = [frame[:, ::-1] if column.mirrors else frame for frame in rows.images]
            inputs.tensors[f"{self.name}/{column.name}"] = np.ascontiguousarray(resize(frames).numpy(), np.float32)
        return inputs

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        part = self._encoder
        model = layers.load_pretrained(part.find_class(), part.checkpoint, torch.float32, config=self._config)
        layers.narrow_products(model, device, dtype)
        return _Net(model, dtype).to(device)

    def _hidden(self, net: Any, values: torch.Tensor) -> torch.Tensor:
        with layers.autocast(values.device, net.dtype):
            if self._states.layer == -1:  # after the final norm
                return net.model(pixel_values=values).last_hidden_state
            return net.model(pixel_values=values, output_hidden_states=True).hidden_states[self._states.layer]

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {column.name: self._hidden(net, tensors[f"{self.name}/{column.name}"]) for column in self.columns()}
