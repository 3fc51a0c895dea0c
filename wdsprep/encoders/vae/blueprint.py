"""An encoder's layers and weights as plain records. Every fast form is built from these.

SD's VAE and the VAE of Qwen-Image and Wan are made of the same few layers, and differ mostly in their norm.
Only this file knows where diffusers keeps their weights. It describes what they do to a still image and, where
it is asked to, what the earlier frames of a clip add to that.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch


@dataclass(frozen=True, slots=True)
class Filters:
    """A 2-D convolution. In a clip it may be the last time slice of a causal 3-D one, whose others are `earlier`."""

    weight: torch.Tensor  # [output channels, input channels, height, width]
    bias: torch.Tensor
    stride: int = 1
    padding: int = 0
    earlier: tuple[torch.Tensor, ...] = ()  # like `weight`, for the frames before, the oldest first
    time_stride: int = 1

    @property
    def remembered(self) -> int:
        """How many frames before a chunk of a clip it sees."""
        return len(self.earlier) + 1 - self.time_stride

    def in_time(self) -> torch.Tensor:
        """The weight as [output channels, input channels, time, height, width]."""
        return torch.stack([*self.earlier, self.weight], 2)

    def with_each_slice(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Filters":
        return replace(self, weight=change(self.weight), earlier=tuple(map(change, self.earlier)))


@dataclass(frozen=True, slots=True)
class RmsNorm:
    """Divides each pixel by the length of its vector of channels, and multiplies each channel by its gain."""

    gain: torch.Tensor


SHORTEST_LENGTH = 1e-12  # an RMS norm divides by no less, so that a pixel of zeros stays zero
Norm = torch.nn.GroupNorm | RmsNorm


@dataclass(frozen=True, slots=True)
class Residual:
    """Twice a norm, SiLU and a 3x3 convolution. The input is added, through `shortcut` if the width changes."""

    norm1: Norm
    conv1: Filters
    norm2: Norm
    conv2: Filters
    shortcut: Filters | None


@dataclass(frozen=True, slots=True)
class Attention:
    """A norm, and attention with one head among an image's pixels. The input is added."""

    norm: Norm
    query: Filters
    key: Filters
    value: Filters
    out: Filters
    scale: float


@dataclass(frozen=True, slots=True)
class Halving:
    """Puts a row of zeros below the image and a column on its right, and convolves it with a stride of two.

    `along_time` then halves the number of frames. A clip's first frame passes it by, and so does a still.
    """

    conv: Filters
    along_time: Filters | None = None


@dataclass(frozen=True, slots=True)
class Bypassed:
    """A level of Wan 2.2: some layers, and `shortcut` of their input added to their result."""

    layers: tuple["Layer", ...]
    shortcut: Filters


Layer = Residual | Attention | Halving | Bypassed


@dataclass(frozen=True, slots=True)
class Blueprint:
    """`first`, the layers, `last_norm`, SiLU and `last`, which gives the means and then the log variances."""

    first: Filters
    layers: tuple[Layer, ...]
    last_norm: Norm
    last: Filters

    @property
    def takes_alpha(self) -> bool:
        return self.first.weight.shape[1] == 4

    @property
    def takes_clips(self) -> bool:
        return bool(self.first.earlier)


def read_blueprint(vae: Any, clips: bool = False) -> Blueprint:
    """`vae` is diffusers' model in fp32. It is not changed."""
    if hasattr(vae.encoder, "conv_norm_out"):
        return _read_kl(vae)
    plan = _read_wan(vae)
    return plan if clips else _for_stills(plan)


def _for_stills(part: Any) -> Any:
    """Without the weights that only a clip's later frames meet, which are two thirds of all."""
    match part:
        case Filters():
            return replace(part, earlier=(), time_stride=1)
        case Halving():
            return Halving(part.conv)
        case tuple():
            return tuple(map(_for_stills, part))
        case Blueprint() | Bypassed() | Residual():
            return replace(part, **{field.name: _for_stills(getattr(part, field.name)) for field in fields(part)})
    return part


def _filters(layer: Any) -> Filters:
    """Of a linear layer, or of a convolution that keeps the image's size."""
    weight, bias = layer.weight.detach(), layer.bias.detach()
    if weight.ndim == 2:
        return Filters(weight[:, :, None, None], bias)
    padding = weight.shape[-1] // 2
    if weight.ndim == 4:
        return Filters(weight, bias, padding=padding)
    *earlier, last = weight.unbind(2)  # only the last time slice meets a still image; see still.py
    return Filters(last.clone(), bias, padding=padding, earlier=tuple(earlier), time_stride=layer.stride[0])


def _halving(conv: Any, along_time: Any = None) -> Halving:
    in_space = Filters(conv.weight.detach(), conv.bias.detach(), stride=2)
    return Halving(in_space, _filters(along_time) if along_time else None)


def _residual(block: Any, norm1: Norm, norm2: Norm) -> Residual:
    shortcut = _filters(block.conv_shortcut) if hasattr(block.conv_shortcut, "weight") else None
    return Residual(norm1, _filters(block.conv1), norm2, _filters(block.conv2), shortcut)


def _last_filters(vae: Any) -> Filters:
    """The encoder's last convolution and the 1x1 that may follow it, as one."""
    last = _filters(vae.encoder.conv_out)
    if vae.quant_conv is None:
        return last
    after = _filters(vae.quant_conv)
    mixing = after.weight.flatten(1)
    mixed = last.with_each_slice(lambda weight: torch.tensordot(mixing, weight, 1))
    return replace(mixed, bias=mixing @ last.bias + after.bias)


def _middle_modules(encoder: Any) -> list[Any]:
    before, after = encoder.mid_block.resnets
    return [before, *filter(None, encoder.mid_block.attentions), after]


def _kl_layer(module: Any) -> Layer:
    match type(module).__name__:
        case "ResnetBlock2D":
            return _residual(module, module.norm1, module.norm2)
        case "Downsample2D":
            return _halving(module.conv)
        case "Attention":
            query, key, value, out = map(_filters, (module.to_q, module.to_k, module.to_v, module.to_out[0]))
            return Attention(module.group_norm, query, key, value, out, module.scale)
    raise TypeError(f"the fast forms know no layer of the class {type(module).__name__}")


def _read_kl(vae: Any) -> Blueprint:
    encoder = vae.encoder
    modules = [module for level in encoder.down_blocks for module in (*level.resnets, *(level.downsamplers or ()))]
    layers = tuple(map(_kl_layer, [*modules, *_middle_modules(encoder)]))
    return Blueprint(_filters(encoder.conv_in), layers, encoder.conv_norm_out, _last_filters(vae))


def _rms_norm(norm: Any) -> RmsNorm:
    return RmsNorm(norm.gamma.detach().flatten() * norm.scale)


def _wan_attention(block: Any) -> Attention:
    joined = _filters(block.to_qkv)
    query, key, value = map(Filters, joined.weight.chunk(3), joined.bias.chunk(3))
    return Attention(_rms_norm(block.norm), query, key, value, _filters(block.proj), block.dim**-0.5)


def _averaging_filters(averaging: Any, like: torch.Tensor) -> Filters:
    """Wan 2.2's shortcut averages groups of values within small squares of pixels, in one frame or two.

    That is a convolution, and its weights are what the shortcut makes of each single value of such a block.
    """
    channels, frames, side = averaging.in_channels, averaging.factor_t, averaging.factor_s
    singles = torch.eye(channels * frames * side**2, dtype=like.dtype, device=like.device)
    averages = averaging(singles.view(-1, channels, frames, side, side)).view(channels, frames, side, side, -1)
    *earlier, last = averages.permute(1, 4, 0, 2, 3).unbind()
    return Filters(last, last.new_zeros(len(last)), stride=side, earlier=tuple(earlier), time_stride=frames)


def _wan_layer(module: Any) -> Layer:
    """diffusers has a copy of each class for each model, under the model's name."""
    name = type(module).__name__
    if name.endswith("ResidualBlock"):
        return _residual(module, _rms_norm(module.norm1), _rms_norm(module.norm2))
    if name.endswith("Resample"):
        return _halving(module.resample[1], getattr(module, "time_conv", None))
    if name.endswith("AttentionBlock"):
        return _wan_attention(module)
    if name.endswith("ResidualDownBlock"):
        layers = tuple(map(_wan_layer, filter(None, [*module.resnets, module.downsampler])))
        return Bypassed(layers, _averaging_filters(module.avg_shortcut, like=module.resnets[0].conv1.bias))
    raise TypeError(f"the fast forms know no layer of the class {name}")


def _on_whole_pixels(filters: Filters, patch: int) -> Filters:
    """Wan 2.2 first moves each square of pixels into the channels. Larger filters with a stride do the same.

    Its channels are ordered by colour, then by the column in the square, then by the row.
    """
    count, _, height, width = filters.weight.shape

    def spread(weight: torch.Tensor) -> torch.Tensor:
        weight = weight.reshape(count, -1, patch, patch, height, width).permute(0, 1, 4, 3, 5, 2)
        return weight.reshape(count, -1, height * patch, width * patch)

    return replace(filters.with_each_slice(spread), stride=patch, padding=filters.padding * patch)


def _read_wan(vae: Any) -> Blueprint:
    encoder = vae.encoder
    first = _on_whole_pixels(_filters(encoder.conv_in), vae.config.get("patch_size") or 1)
    layers = tuple(map(_wan_layer, [*encoder.down_blocks, *_middle_modules(encoder)]))
    return Blueprint(first, layers, _rms_norm(encoder.norm_out), _last_filters(vae))
