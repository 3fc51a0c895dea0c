"""A VAE's encoder on a CPU, in the arithmetic of a form. Between the layers, tensors are [B, H, W, C].

The first and the last layers are always in fp32. They cost next to nothing, and rounding the pixels and the first
filters would add much of the whole error.
"""

from collections.abc import Callable

import torch
from torch.nn import functional

from wdsprep.encoders.vae import blueprint
from wdsprep.encoders.vae.cpu.arithmetic import Arithmetic
from wdsprep.encoders.vae.cpu.winograd import Fp32
from wdsprep.encoders.vae.pixels import to_input, with_alpha

Step = Callable[[torch.Tensor], torch.Tensor]  # it may overwrite its input


def _half_block(norm: blueprint.Norm, conv: blueprint.Filters, arithmetic: Arithmetic) -> Callable[..., torch.Tensor]:
    """A norm, SiLU, a convolution, and the sum with a residual if there is one."""
    normalize, convolve = arithmetic.norm(norm), arithmetic.activated_convolution(conv)

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        source, activate = normalize.with_silu(x)
        return convolve(source, residual, activate)

    return forward


def _residual(block: blueprint.Residual, arithmetic: Arithmetic) -> Step:
    first, second = _half_block(block.norm1, block.conv1, arithmetic), _half_block(block.norm2, block.conv2, arithmetic)
    shortcut = arithmetic.convolution(block.shortcut) if block.shortcut else None
    return lambda x: second(first(x), shortcut(x) if shortcut else x)


def _attention(block: blueprint.Attention, arithmetic: Arithmetic) -> Step:
    normalize, out = arithmetic.norm(block.norm), arithmetic.convolution(block.out)
    scaled_query = blueprint.Filters(block.query.weight * block.scale, block.query.bias * block.scale)
    projections = [arithmetic.convolution(filters) for filters in (scaled_query, block.key, block.value)]

    def forward(x: torch.Tensor) -> torch.Tensor:
        normal = normalize(x)
        attended = arithmetic.attend(*(project(normal).flatten(1, 2) for project in projections))
        return out(attended.reshape(x.shape), x)

    return forward


def _halving(layer: blueprint.Halving, arithmetic: Arithmetic) -> Step:
    convolve = arithmetic.convolution(layer.conv)
    return lambda x: convolve(functional.pad(x, (0, 0, 0, 1, 0, 1)))


def _bypassed(level: blueprint.Bypassed, arithmetic: Arithmetic) -> Step:
    steps, shortcut = [_step(layer, arithmetic) for layer in level.layers], arithmetic.convolution(level.shortcut)

    def forward(x: torch.Tensor) -> torch.Tensor:
        bypass = shortcut(x)  # before a step overwrites `x`
        for step in steps:
            x = step(x)
        return x.add_(bypass)

    return forward


def _step(layer: blueprint.Layer, arithmetic: Arithmetic) -> Step:
    match layer:
        case blueprint.Residual():
            return _residual(layer, arithmetic)
        case blueprint.Attention():
            return _attention(layer, arithmetic)
        case blueprint.Halving():
            return _halving(layer, arithmetic)
        case blueprint.Bypassed():
            return _bypassed(layer, arithmetic)


class CpuEncoder(torch.nn.Module):
    """Takes uint8 [B, H, W, 3], and gives the moments as fp32 [B, 2C, h, w]."""

    def __init__(self, plan: blueprint.Blueprint, arithmetic: Arithmetic, input_range: str) -> None:
        super().__init__()
        self.dtype, self._input_range, self._takes_alpha = arithmetic.dtype, input_range, plan.takes_alpha
        self._first = Fp32().convolution(plan.first)
        self._steps = [_step(layer, arithmetic) for layer in plan.layers]
        self._last = _half_block(plan.last_norm, plan.last, Fp32())

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if self._takes_alpha:
            pixels = with_alpha(pixels)
        x = self._first(to_input(pixels, self._input_range).permute(0, 2, 3, 1)).to(self.dtype)
        for step in self._steps:
            x = step(x)
        return self._last(x.float()).permute(0, 3, 1, 2)
