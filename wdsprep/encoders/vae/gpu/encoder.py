"""A VAE's encoder, rebuilt to move as few bytes as a GPU allows.

Tensors stay [B, H, W, C] from the pixels to the moments, which is the layout that tensor cores work in.
Convolutions are cuDNN's, with no bias, since torch would add that in a pass of its own. A layer hands its bias and
its residual on, and the next kernel that touches the tensor adds them.

A chunk of a clip is [T, H, W, C], and comes with its `Past`. Stills come with None. A norm writes the chunk straight
behind the two frames before it. Only those two are copied, and no chunk is joined or padded for a 3-D convolution.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from wdsprep.encoders.vae import blueprint
from wdsprep.encoders.vae.chunks import STEP, Past, as_frames, as_volume, in_chunks
from wdsprep.encoders.vae.gpu import operations
from wdsprep.encoders.vae.pixels import with_alpha

# In a chunk of a clip, which is 8 frames of 832x480. Longer chunks carry frames over less often, and take more memory.
_CHUNK_PIXELS = 2**22


@dataclass(slots=True)
class _Sum:
    """The activation `values + bias + residual`, which has not been added up yet.

    A norm adds it up as it reads it. If there is a residual, the norm leaves the whole sum in `values`. If there is
    none, it spares that write, and `values` still lacks the bias. Each layer's `owed_bias` says what its output
    lacks after that norm, so the next layer can make it part of a bias of its own when it is built.
    """

    values: torch.Tensor
    bias: torch.Tensor
    residual: torch.Tensor | None = None

    def take_residual(self) -> torch.Tensor | None:
        """Its memory is free as soon as the caller has added it."""
        residual, self.residual = self.residual, None
        return residual


def _frozen(values: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


class _GroupNorm(nn.Module):
    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm, self.zeros = norm, _frozen(torch.zeros_like(norm.bias))

    def forward(self, x: _Sum, silu: bool) -> torch.Tensor:
        if (residual := x.take_residual()) is None:
            return operations.group_norm(operations.measure(x.values, x.bias), self.norm, silu)
        measured = operations.add_and_measure(x.values, x.bias, residual, self.zeros)
        del residual
        return operations.group_norm(measured, self.norm, silu)


class _RmsNorm(nn.Module):
    def __init__(self, norm: blueprint.RmsNorm) -> None:
        super().__init__()
        self.gain = _frozen(norm.gain)

    def forward(self, x: _Sum, silu: bool, out: torch.Tensor | None = None) -> torch.Tensor:
        return operations.rms_norm(x.values, x.bias, x.take_residual(), self.gain, silu, out)


def _norm(norm: blueprint.Norm) -> nn.Module:
    if isinstance(norm, blueprint.RmsNorm):
        return _RmsNorm(norm)
    return _GroupNorm(norm)


class _Convolution(nn.Module):
    """Leaves adding the bias to its caller."""

    def __init__(self, filters: blueprint.Filters, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = _frozen(filters.weight.to(dtype).contiguous(memory_format=torch.channels_last))
        self.stride, self.padding = filters.stride, filters.padding
        self.in_time = _InTime(filters, dtype) if filters.earlier else None

    def activated(self, norm: nn.Module, x: _Sum, past: Past | None) -> torch.Tensor:
        """Its input, if that is the SiLU of a norm of `x`."""
        if past and self.in_time:
            return past.window(self.in_time, x.values, self.in_time.remembered, lambda out: norm(x, True, out))
        return norm(x, silu=True)

    def forward(self, x: torch.Tensor, past: Past | None = None) -> torch.Tensor:
        """In a clip, `x` starts with the frames that it remembers."""
        if past and self.in_time and not past.at_start:
            return self.in_time(x)
        result = functional.conv2d(x.permute(0, 3, 1, 2), self.weight, None, self.stride, self.padding)
        return result.permute(0, 2, 3, 1).contiguous()  # it already is, so nothing is copied


class _InTime(nn.Module):
    """The convolution of a clip's later frames, with no bias."""

    def __init__(self, filters: blueprint.Filters, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = _frozen(filters.in_time().to(dtype).contiguous(memory_format=torch.channels_last_3d))
        self.strides = filters.time_stride, filters.stride, filters.stride
        self.padding, self.remembered = (0, filters.padding, filters.padding), filters.remembered

    def forward(self, window: torch.Tensor) -> torch.Tensor:
        return as_frames(functional.conv3d(as_volume(window), self.weight, None, self.strides, self.padding))


def _from_earlier_frames(filters: blueprint.Filters, owed_bias: torch.Tensor) -> torch.Tensor:
    """What a clip's later frames lack beyond `_bias_after`."""
    return sum((weight.sum((2, 3)) @ owed_bias for weight in filters.earlier), torch.zeros_like(filters.bias))


def _bias_after(shortcut: blueprint.Filters, owed_bias: torch.Tensor) -> torch.Tensor:
    """What a convolution's output lacks if its input lacked `owed_bias`. This holds only with no padding."""
    return shortcut.weight.sum((2, 3)) @ owed_bias + shortcut.bias


class _Layer(nn.Module):
    """Takes a `_Sum`, and gives one with this `bias`."""

    def __init__(self, bias: torch.Tensor, leaves_residual: bool) -> None:
        super().__init__()
        self.bias = _frozen(bias)
        self.owed_bias = _frozen(torch.zeros_like(bias) if leaves_residual else bias)


class _Residual(_Layer):
    def __init__(self, block: blueprint.Residual, owed_bias: torch.Tensor, dtype: torch.dtype) -> None:
        if block.shortcut:
            owed_bias = _bias_after(block.shortcut, owed_bias)
        super().__init__(block.conv2.bias + owed_bias, leaves_residual=True)
        self.norm1, self.conv1 = _norm(block.norm1), _Convolution(block.conv1, dtype)
        self.norm2, self.conv2 = _norm(block.norm2), _Convolution(block.conv2, dtype)
        self.inner_bias = _frozen(block.conv1.bias)
        self.shortcut = _Convolution(block.shortcut, dtype) if block.shortcut else nn.Identity()

    def forward(self, x: _Sum, past: Past | None) -> _Sum:
        hidden = self.conv1(self.conv1.activated(self.norm1, x, past), past)
        hidden = self.conv2.activated(self.norm2, _Sum(hidden, self.inner_bias), past)
        return _Sum(self.conv2(hidden, past), self.bias, self.shortcut(x.values))


class _Attention(_Layer):
    def __init__(self, block: blueprint.Attention, owed_bias: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__(block.out.bias + owed_bias, leaves_residual=True)
        self.norm, self.scale = _norm(block.norm), block.scale
        projections = block.query, block.key, block.value
        self.in_weight = _frozen(torch.cat([filters.weight.flatten(1) for filters in projections]).to(dtype))
        self.in_bias = _frozen(torch.cat([filters.bias for filters in projections]).to(dtype))
        self.out_weight = _frozen(block.out.weight.flatten(1).to(dtype))

    def forward(self, x: _Sum, past: Past | None) -> _Sum:
        normal = self.norm(x, silu=False).flatten(1, 2)
        queries, keys, values = functional.linear(normal, self.in_weight, self.in_bias).chunk(3, 2)
        attended = functional.linear(operations.attend(queries, keys, values, self.scale), self.out_weight)
        return _Sum(attended.view(x.values.shape), self.bias, x.values)


class _Halving(_Layer):
    """It always follows a layer that leaves a residual."""

    def __init__(self, layer: blueprint.Halving, dtype: torch.dtype) -> None:
        super().__init__(layer.conv.bias, leaves_residual=False)
        self.conv = _Convolution(layer.conv, dtype)
        self.along_time = _InTime(layer.along_time, dtype) if layer.along_time else None
        if layer.along_time:  # later frames must come to lack the same bias as the first, which passes it by
            lacking = _bias_after(layer.along_time, self.bias) + _from_earlier_frames(layer.along_time, self.bias)
            self.later_bias = _frozen(lacking - self.bias)

    def forward(self, x: _Sum, past: Past | None) -> _Sum:
        assert x.residual is not None
        halved = self.conv(operations.add_and_pad(x.values, x.bias, x.residual))
        if past and self.along_time:
            window = past.window(self.along_time, halved, self.along_time.remembered)
            if not past.at_start:
                halved = self.along_time(window).add_(self.later_bias)
        return _Sum(halved, self.bias)


class _Bypassed(_Layer):
    def __init__(self, level: blueprint.Bypassed, owed_bias: torch.Tensor, dtype: torch.dtype) -> None:
        layers = _layers(level.layers, owed_bias, dtype)
        super().__init__(layers[-1].bias + _bias_after(level.shortcut, owed_bias), leaves_residual=True)
        self.layers, self.shortcut = nn.ModuleList(layers), _Convolution(level.shortcut, dtype)
        self.later_bias = _frozen(_from_earlier_frames(level.shortcut, owed_bias))

    def forward(self, x: _Sum, past: Past | None) -> _Sum:
        result = x
        for layer in self.layers:
            result = layer(result, past)
        bypass = self.shortcut(x.values, past)  # the first norm of the layers has added `x` up
        if past and self.shortcut.in_time and not past.at_start:
            bypass += self.later_bias
        if result.residual is not None:  # only in the last level, whose tensors are small
            bypass += result.residual
        return _Sum(result.values, self.bias, bypass)


def _layer(layer: blueprint.Layer, owed_bias: torch.Tensor, dtype: torch.dtype) -> _Layer:
    match layer:
        case blueprint.Residual():
            return _Residual(layer, owed_bias, dtype)
        case blueprint.Attention():
            return _Attention(layer, owed_bias, dtype)
        case blueprint.Halving():
            return _Halving(layer, dtype)
        case blueprint.Bypassed():
            return _Bypassed(layer, owed_bias, dtype)


def _layers(layers: Sequence[blueprint.Layer], owed_bias: torch.Tensor, dtype: torch.dtype) -> list[_Layer]:
    built = []
    for layer in layers:
        built.append(_layer(layer, owed_bias, dtype))
        owed_bias = built[-1].owed_bias
    return built


class TritonEncoder(nn.Module):
    """Takes uint8 [B, H, W, 3], and gives the moments as fp32 [B, 2C, h, w].

    With a blueprint for clips, it takes [B, T, H, W, 3] and gives [B, 2C, t, h, w].
    """

    def __init__(self, plan: blueprint.Blueprint, dtype: torch.dtype, signed: bool) -> None:
        super().__init__()
        self.dtype, self.takes_alpha, self.takes_clips = dtype, plan.takes_alpha, plan.takes_clips
        # Divided by a power of two, every pixel is exact in fp16 and in bf16. The first filters make up the rest.
        self.pixel_centre, self.pixel_divisor = 0.0, 256
        if signed:
            self.pixel_centre, self.pixel_divisor = 127.5, 128
        self.first = _Convolution(plan.first.with_each_slice(lambda weight: weight * (256 / 255)), dtype)
        self.layers = nn.ModuleList(_layers(plan.layers, plan.first.bias, dtype))
        self.last_norm, self.last = _norm(plan.last_norm), _Convolution(plan.last, dtype)
        self.first_bias, self.last_bias = _frozen(plan.first.bias), _frozen(plan.last.bias)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if not self.takes_clips:
            return self._encode(pixels, None)
        *_, height, width, _ = pixels.shape
        return in_chunks(self._encode, pixels, STEP * max(1, _CHUNK_PIXELS // (STEP * height * width)))

    def _encode(self, pixels: torch.Tensor, past: Past | None) -> torch.Tensor:
        if self.takes_alpha:
            pixels = with_alpha(pixels)
        x = pixels.to(self.dtype, copy=True).sub_(self.pixel_centre).div_(self.pixel_divisor)
        if past and self.first.in_time:
            x = past.window(self.first.in_time, x, self.first.in_time.remembered)
        hidden = _Sum(self.first(x, past), self.first_bias)
        for layer in self.layers:
            hidden = layer(hidden, past)
        moments = self.last(self.last.activated(self.last_norm, hidden, past), past) + self.last_bias
        return moments.permute(0, 3, 1, 2)
