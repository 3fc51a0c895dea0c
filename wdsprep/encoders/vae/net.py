"""The VAE on a device: a form's way from pixels to raw latents, then the steps that all forms share."""

from typing import Any

import torch
from torch.nn.functional import pixel_unshuffle

from wdsprep.encoders.vae.latents import LatentEncoder
from wdsprep.encoders.vae.pixels import to_input, with_alpha


def _in_the_exact_layout(norm: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """On a CPU, torch's channels-last GroupNorm loses digits when a group's mean is far above its deviation.

    Its kernel for the usual layout does not. The model in fp32 is what all forms are held to, so it gets that one.
    """
    x, *others = inputs
    return x.contiguous() if x.is_cpu else x, *others


class DiffusersEncoder(torch.nn.Module):
    """Calls a diffusers model on uint8 [B, H, W, 3].

    Gives [B, C, h, w] or, from a posterior, the means and then the log variances as [B, 2C, h, w].
    """

    def __init__(self, vae: Any, encoder: LatentEncoder, dtype: torch.dtype, channels_last: bool) -> None:
        super().__init__()
        self.vae, self.dtype = vae, dtype
        self.input_range, self.time_axis, self.alpha = (
            encoder.input_range,
            encoder.family.time_axis,
            encoder.family.alpha,
        )
        self.memory_format = torch.contiguous_format
        if channels_last:
            self.memory_format = torch.channels_last
            for module in vae.modules():
                if isinstance(module, torch.nn.Conv2d):
                    module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
                if isinstance(module, torch.nn.GroupNorm) and dtype == torch.float32:
                    module.register_forward_pre_hook(_in_the_exact_layout)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.alpha:
            pixels = with_alpha(pixels)
        x = to_input(pixels, self.input_range).to(self.dtype, memory_format=self.memory_format)
        if self.time_axis:
            return self._encode(x[:, :, None])[:, :, 0]
        return self._encode(x)

    def _encode(self, x: torch.Tensor) -> torch.Tensor:
        result = self.vae.encode(x, return_dict=False)[0]
        return getattr(result, "parameters", result)


class LatentNet(torch.nn.Module):
    """Patches, samples and normalises what `raw` gives, in fp32. `dtype` is the precision of `raw`.

    For clips, `raw` goes from uint8 [B, T, H, W, 3] to [B, 2C, T', h, w].
    """

    shift: torch.Tensor
    scale: torch.Tensor

    def __init__(self, raw: torch.nn.Module, encoder: LatentEncoder, dtype: torch.dtype) -> None:
        super().__init__()
        self.raw, self.family, self.content, self.dtype = raw, encoder.family, encoder.spec.latent, dtype
        for name, values in (("shift", encoder.shift), ("scale", encoder.scale)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32)[:, None, None])

    def forward(self, pixels: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        raw = self.raw(pixels).float().contiguous()
        if self.family.patch > 1:
            raw = pixel_unshuffle(raw, self.family.patch)
        shift, scale = (self.shift, self.scale) if raw.ndim == 4 else (self.shift[:, None], self.scale[:, None])
        if not self.family.posterior:
            return (raw - shift) * scale
        mean, log_variance = raw.chunk(2, 1)
        std = torch.exp(0.5 * log_variance.clamp(-30, 20))
        if self.content == "moments":
            return torch.cat([(mean - shift) * scale, std * scale.abs()], 1)
        latents = mean if noise is None else mean + std * noise
        return (latents - shift) * scale
