"""A VAE of the user's own. It normalises its latents itself, so they are stored as it gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wdsprep.encoders import texts
from wdsprep.encoders.base import Inputs, Rows
from wdsprep.encoders.custom import module as user
from wdsprep.encoders.vae import VaeSpec
from wdsprep.encoders.vae.families import VaeFamily
from wdsprep.encoders.vae.latents import LatentEncoder
from wdsprep.encoders.vae.pixels import to_input
from wdsprep.media.images.spec import View

_CONTRACT = "it must return float latents [B, C, h, w], or a pair of their mean and deviation"


class PluginVae(LatentEncoder):
    def __init__(self, name: str, spec: VaeSpec, view: View, pinned: str | None) -> None:
        super().__init__(name, spec, view)
        if view.has_time:
            raise self.refusal_of_clips("a plug-in")
        self._user = user.UserModule(spec.use or "", spec.options)

    def examine(self, device: torch.device) -> None:
        net, names = self._user.make(device, torch.float32), ["two made-up samples"]
        self.model = self._user.record
        if not callable(getattr(net.module, "encode", None)):
            raise self._user.plugin.breach(None, "returns a module with no `encode` method")
        width, height = user.telling_sizes(self.view)[0]
        with torch.inference_mode():
            parts = self._call(net, user.made_up_pixels((width, height), device), names)
        _, channels, rows, columns = parts[0].shape
        stride = max(1, round(height / rows))
        if (rows * stride, columns * stride) != (height, width):
            problem = f"makes {columns}x{rows} cells of {width}x{height} px; both sides must shrink by one whole factor"
            raise self._user.breach(net.module.encode, f"{problem}. Change image.size, or use `custom`", names)
        self.set_family(VaeFamily(channels, stride, 0.0, 1.0, posterior=len(parts) == 2))

    def _call(self, net: Any, pixels: torch.Tensor, names: Sequence[str]) -> list[torch.Tensor]:
        """The latents, or their mean and their deviation."""
        x = to_input(pixels, self.input_range).contiguous()
        result = self._user.call(net, net.module.encode, x, names)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        parts = list(result) if is_pair else [result]
        for part in parts:
            is_latent = isinstance(part, torch.Tensor) and part.is_floating_point() and part.ndim == 4 and part.numel()
            if not (is_latent and len(part) == len(x) and part.shape == parts[0].shape):
                raise self._user.breach(net.module.encode, f"returns {user.describe_value(part)}; {_CONTRACT}", names)
        return [part.float() for part in parts]

    def prepare(self, rows: Rows) -> Inputs:
        inputs = super().prepare(rows)
        inputs.tensors[user.names_tensor(self.name)] = texts.pack(rows.names)
        return inputs

    def load(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        return self._user.make(device, dtype)

    def latents(
        self, net: Any, pixels: torch.Tensor, noise: torch.Tensor | None, tensors: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        names, family = texts.unpack(tensors[user.names_tensor(self.name)]), self.family
        mean, *deviation = self._call(net, pixels, names)
        expected = [family.channels, pixels.shape[1] // family.stride, pixels.shape[2] // family.stride]
        if list(mean.shape[1:]) != expected or bool(deviation) != family.posterior:
            problem = f"returns {user.describe_value(mean)}, and its first result called for {expected} a sample"
            raise self._user.breach(net.module.encode, problem, names)
        if self.content == "moments":
            return torch.cat([mean, *deviation], 1)
        if noise is None:
            return mean.clone()
        return mean + deviation[0] * noise
