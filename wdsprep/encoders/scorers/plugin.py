"""A scorer of the user's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsprep.dataset.columns import numbered
from wdsprep.encoders import texts
from wdsprep.encoders.base import ON_HOST, Inputs, Rows
from wdsprep.encoders.custom import module as user
from wdsprep.encoders.distance import column_distances
from wdsprep.encoders.scorers import ScorerSpec
from wdsprep.encoders.scorers.scorer import Scorer
from wdsprep.media.images.spec import View

_USUAL_SIZE = 224, 224
_TRIAL_CAPTIONS = ["A cat.", "Two brown dogs run along a beach."]
_TRIAL_NAMES = ["a made-up sample", "another made-up sample"]


def _squeezed(picture: Image.Image) -> np.ndarray:
    """For a plug-in with no `preprocess`: all of the picture, as float [3, H, W] in [0, 1]."""
    return np.asarray(picture.resize(_USUAL_SIZE, Image.Resampling.BICUBIC), np.float32).transpose(2, 0, 1) / 255


class PluginScorer(Scorer):
    def __init__(self, name: str, spec: ScorerSpec, view: View, pinned: str | None) -> None:
        super().__init__(name, spec, view)
        self.reads_captions = spec.with_caption
        self._user = user.UserModule(str(spec.use), spec.options)
        self._input_shape: tuple[int, ...] | None = None

    def preprocess(self, picture: Image.Image) -> Any:
        """The workers hold no module, so the function belongs to the class or the function that makes one."""
        plugin = self._user.plugin
        function = getattr(plugin.load(), "preprocess", _squeezed)
        try:
            pixels = function(picture)
        except (Exception, SystemExit) as error:
            raise plugin.failure(error, f"in preprocess(picture), on {picture.width}x{picture.height} px") from error
        if not isinstance(pixels, torch.Tensor | np.ndarray):
            raise plugin.breach(function, f"preprocesses to {user.describe_value(pixels)}; it must give a tensor")
        self._input_shape = self._input_shape or tuple(pixels.shape)
        if tuple(pixels.shape) != self._input_shape:
            shapes = f"{list(self._input_shape)} and then {list(pixels.shape)}"
            raise plugin.breach(function, f"preprocesses to {shapes}; it must bring every picture to one shape")
        return pixels

    def examine(self, device: torch.device) -> None:
        net = self._user.make(device, torch.float32)
        self.model, pixels = self._user.record, torch.from_numpy(np.stack(self.trial_pictures())).to(device)
        with torch.inference_mode():
            first = self._call(net, pixels, _TRIAL_CAPTIONS, _TRIAL_NAMES)
            again = self._call(net, pixels.flip(0), _TRIAL_CAPTIONS[::-1], _TRIAL_NAMES[::-1]).flip(0)
        if first.isfinite().all() and column_distances(self.columns()[0], again, first).max() > self.tolerance:
            problem = "gives another score for the same sample at another place in the batch; draw nothing at random"
            raise self._user.plugin.breach(net.module.forward, problem)

    def _captions_tensor(self, number: int) -> str:
        return f"{self.name}/{numbered('texts', number)}{ON_HOST}"

    def prepare(self, rows: Rows) -> Inputs:
        inputs = super().prepare(rows)
        inputs.tensors[user.names_tensor(self.name)] = texts.pack(rows.names)
        for number, captions in enumerate(self.captions_in(rows)) if self.reads_captions else ():
            inputs.tensors[self._captions_tensor(number)] = texts.pack(captions)
        return inputs

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return self._user.make(device, dtype)

    def _call(self, net: Any, pixels: torch.Tensor, captions: list[str], names: Sequence[str]) -> torch.Tensor:
        def on_rows(rows: range) -> Any:
            part = slice(rows.start, rows.stop)
            own = pixels[part].clone()  # it may change its input, which serves the next caption too
            return net.module(own, captions[part]) if self.reads_captions else net.module(own)

        result = self._user.call(net, on_rows, range(len(pixels)), names)
        if not isinstance(result, torch.Tensor) or result.shape not in ((len(pixels),), (len(pixels), 1)):
            problem = f"returns {user.describe_value(result)}; it must be a tensor of shape [{len(pixels)}]"
            raise self._user.breach(net.module.forward, problem, names)
        return result.flatten().to(net.device, torch.float32, copy=True)

    def scores(self, net: Any, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        names, by_caption = texts.unpack(tensors[user.names_tensor(self.name)]), [list[str]()]
        if self.reads_captions:
            by_caption = [texts.unpack(tensors[self._captions_tensor(n)]) for n in range(self._caption_count)]
        return torch.stack([self._call(net, tensors[self.pixels_tensor], x, names) for x in by_caption], 1)
