"""A VAE's encoder on a CPU, in the arithmetic of a form. Between the layers, tensors are [B, H, W, C].

A chunk of a clip is [T, H, W, C], and comes with its `Past`. Stills come with None.

The first and the last layers are always in fp32. They cost next to nothing, and rounding the pixels and the first
filters would add much of the whole error.
"""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from wdsprep.encoders.vae import blueprint
from wdsprep.encoders.vae.chunks import Past, in_chunks
from wdsprep.encoders.vae.cpu.arithmetic import Arithmetic
from wdsprep.encoders.vae.cpu.norms import unchanged
from wdsprep.encoders.vae.cpu.winograd import Fp32
from wdsprep.encoders.vae.pixels import to_input, with_alpha

Step = Callable[[torch.Tensor, Past | None], torch.Tensor]  # it may overwrite its input


def _causal(filters: blueprint.Filters, arithmetic: Arithmetic, still: Callable[[torch.Tensor], torch.Tensor]) -> Step:
    """`still` of a still or a first frame, and the convolution of all other frames. It leaves its input as it is."""
    if not filters.earlier:
        return lambda x, past: still(x)
    later, remembered = arithmetic.convolution_in_time(filters), filters.remembered

    def forward(x: torch.Tensor, past: Past | None) -> torch.Tensor:
        window = past.window(later, x, remembered) if past and remembered else x
        return later(window) if past and not past.at_start else still(x)

    return forward


def _convolution(filters: blueprint.Filters, arithmetic: Arithmetic) -> Step:
    return _causal(filters, arithmetic, arithmetic.convolution(filters))


def _half_block(norm: blueprint.Norm, conv: blueprint.Filters, arithmetic: Arithmetic) -> Callable[..., torch.Tensor]:
    """A norm, SiLU, a convolution, and the sum with a residual if there is one."""
    normalize, still, remembered = arithmetic.norm(norm), arithmetic.activated_convolution(conv), conv.remembered
    later = arithmetic.activated_convolution_in_time(conv, still) if conv.earlier else None

    def forward(x: torch.Tensor, past: Past | None, residual: torch.Tensor | None = None) -> torch.Tensor:
        source, activate = normalize.with_silu(x)
        if not (past and later):
            return still(source, residual, activate)
        if past.at_start:
            activated = past.window(later, source, remembered, functools.partial(activate, source))
            return still(activated, residual, unchanged)
        return later(source, residual, activate, past)

    return forward


def _residual(block: blueprint.Residual, arithmetic: Arithmetic) -> Step:
    first, second = _half_block(block.norm1, block.conv1, arithmetic), _half_block(block.norm2, block.conv2, arithmetic)
    shortcut = arithmetic.convolution(block.shortcut) if block.shortcut else None
    return lambda x, past: second(first(x, past), past, shortcut(x) if shortcut else x)


def _attention(block: blueprint.Attention, arithmetic: Arithmetic) -> Step:
    normalize, out = arithmetic.norm(block.norm), arithmetic.convolution(block.out)
    scaled_query = blueprint.Filters(block.query.weight * block.scale, block.query.bias * block.scale)
    projections = [arithmetic.convolution(filters) for filters in (scaled_query, block.key, block.value)]

    def forward(x: torch.Tensor, past: Past | None) -> torch.Tensor:
        normal = normalize(x)
        attended = arithmetic.attend(*(project(normal).flatten(1, 2) for project in projections))
        return out(attended.reshape(x.shape), x)

    return forward


def _halving(layer: blueprint.Halving, arithmetic: Arithmetic) -> Step:
    convolve = arithmetic.convolution(layer.conv)
    along_time = _causal(layer.along_time, arithmetic, still=lambda x: x) if layer.along_time else None

    def forward(x: torch.Tensor, past: Past | None) -> torch.Tensor:
        x = convolve(functional.pad(x, (0, 0, 0, 1, 0, 1)))
        return along_time(x, past) if along_time else x

    return forward


def _bypassed(level: blueprint.Bypassed, arithmetic: Arithmetic) -> Step:
    steps, shortcut = [_step(layer, arithmetic) for layer in level.layers], _convolution(level.shortcut, arithmetic)

    def forward(x: torch.Tensor, past: Past | None) -> torch.Tensor:
        bypass = shortcut(x, past)  # before a step overwrites `x`
        for step in steps:
            x = step(x, past)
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
    """Takes uint8 [B, H, W, 3], and gives the moments as fp32 [B, 2C, h, w].

    With a blueprint for clips, it takes [B, T, H, W, 3] and gives [B, 2C, t, h, w].
    """

    def __init__(self, plan: blueprint.Blueprint, arithmetic: Arithmetic, input_range: str) -> None:
        super().__init__()
        self.dtype, self._input_range, self._takes_alpha = arithmetic.dtype, input_range, plan.takes_alpha
        self._first = _convolution(plan.first, Fp32())
        self._takes_clips = plan.takes_clips
        self._steps = [_step(layer, arithmetic) for layer in plan.layers]
        self._last = _half_block(plan.last_norm, plan.last, Fp32())

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return in_chunks(self._encode, pixels) if self._takes_clips else self._encode(pixels, None)

    def _encode(self, pixels: torch.Tensor, past: Past | None) -> torch.Tensor:
        if self._takes_alpha:
            pixels = with_alpha(pixels)
        x = self._first(to_input(pixels, self._input_range).permute(0, 2, 3, 1), past).to(self.dtype)
        for step in self._steps:
            x = step(x, past)
        return self._last(x.float(), past).permute(0, 3, 1, 2)
