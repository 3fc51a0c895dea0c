"""The forms of a pipeline's text encoders. The `library` form is its `encode_prompt`, with nothing left out."""

from typing import Any

import torch

from wdsprep.encoders.forms import LIBRARY, Form
from wdsprep.encoders.prompt.families import Padding
from wdsprep.encoders.prompt.lean import make_lean


class Lean(Form):
    """Computes a template's start once, and next to no padding."""

    name = "lean"
    needs_no_race = True  # it runs the library's own layers, on fewer tokens

    def unsuited(self, encoder: Any, device: torch.device, dtype: torch.dtype) -> str | None:
        if encoder.index.family.padding is Padding.SEEN:
            return f"the denoiser of {encoder.index.family.name} reads the padding too"
        return None

    def build(self, encoder: Any, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        pipeline = encoder.load(device, dtype)
        for name, model in pipeline.encoders.items():
            make_lean(model, encoder.template_start(name))
        return pipeline


FORMS = (Lean(), LIBRARY)
