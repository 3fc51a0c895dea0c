"""A captioner as the ordinary pass knows it: a column and a model's record. `captioning` has written its texts."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from wdsprep.dataset.columns import FAULT, INPUTS, Column
from wdsprep.encoders.base import Encoder
from wdsprep.encoders.captioner import CaptionerSpec
from wdsprep.encoders.captioner.local import find_checkpoint
from wdsprep.media.images.spec import View
from wdsprep.plugins import Plugin

_SETTINGS = {"prompt", "system", "view", "size", "max_tokens", "temperature", "options"}


class CaptionerColumn(Encoder):
    has_weights = False

    def __init__(self, name: str, spec: CaptionerSpec, view: View, pinned: str | None, *further_views: View) -> None:
        self.name, self.section, self._spec = name, f"captioners.{name}", spec
        if spec.use:
            self.model = {"model": spec.use, "revision": Plugin.find(spec.use).digest}
        elif spec.served:  # the protocol does not tell which weights a server has
            self.model = {"model": spec.model, "revision": "", "served": True}
        else:
            self.model = find_checkpoint(self.section, spec, pinned).record()
        self.model |= spec.model_dump(mode="json", include=_SETTINGS)
        if view.video:
            self.model |= {"frames": spec.frames, "prompt_for_clips": spec.prompt_for_clips}

    def columns(self) -> list[Column]:
        views = list(self._spec.view)
        text = replace(Column.generated(self.name), settings={"views": views} if views else {})
        subjects = [FAULT, INPUTS] if self._spec.has_further_inputs else [FAULT]
        return [text, *(Column.note(self.name, subject) for subject in subjects)]

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        raise NotImplementedError("it has no weights in this pass")

    def encode(self, net: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        raise NotImplementedError("it has no weights in this pass")
