"""diffusers' plain VAE encoder, rebuilt for bf16 on a CPU.

The first and the last layers stay in fp32. They cost next to nothing, and rounding the pixels and the first
filters would add much of the whole error. Between them, tensors are bf16 [B, H, W, C].
"""

import functools
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from wdsprep.encoders.vae.cpu.onednn import Convolution, Direct, RowPairs

Layer = Callable[[torch.Tensor], torch.Tensor]
_WINOGRAD_FROM = 256  # channels; with fewer it adds error and saves no time
_QUERIES_AT_ONCE = 1024


def gains_from_winograd() -> bool:
    """With AMX, multiplications cost less than the additions that Winograd's form takes in exchange."""
    return platform.machine() == "x86_64" and not torch.cpu._is_amx_tile_supported()


def _normalize(norm: torch.nn.GroupNorm, x: torch.Tensor) -> torch.Tensor:
    return norm(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _convolution(conv: Any) -> RowPairs | Direct:
    if conv.out_channels >= _WINOGRAD_FROM and gains_from_winograd():
        return RowPairs(conv)
    return Direct(conv)


def _residual(block: Any) -> Layer:
    first, second = _convolution(block.conv1), _convolution(block.conv2)
    norms, skip = (block.norm1, block.norm2), block.conv_shortcut
    shortcut = Convolution(skip.weight, skip.bias, (0, 0)) if skip else None

    def forward(x: torch.Tensor) -> torch.Tensor:
        hidden = first(_normalize(norms[0], x), None)
        return second(_normalize(norms[1], hidden), shortcut(x) if shortcut else x)

    return forward


def _halving(conv: Any) -> Layer:
    convolve = Convolution(conv.weight, conv.bias, (0, 0), 2)
    return lambda x: convolve(functional.pad(x, (0, 0, 0, 1, 0, 1)))


def _attention(block: Any) -> Layer:
    """One head. The scores are too large for bf16, and torch's own kernel takes twice as long."""
    query, key, value, out = (
        Convolution(layer.weight[:, :, None, None] * scale, layer.bias * scale, (0, 0))
        for layer, scale in ((block.to_q, block.scale), (block.to_k, 1), (block.to_v, 1), (block.to_out[0], 1))
    )
    norm = block.group_norm

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        scores = functools.partial(torch.ops.mkldnn._linear_pointwise, W=keys, B=None, attr="none", scalars=[])
        parts = queries.split(_QUERIES_AT_ONCE)
        return torch.cat([scores(part, algorithm="").softmax(1).bfloat16() @ values for part in parts])

    def forward(x: torch.Tensor) -> torch.Tensor:
        normal = _normalize(norm, x)
        inputs = (y.flatten(1, 2) for y in (query(normal).float(), key(normal).float(), value(normal)))
        return out(torch.stack(list(map(attend, *inputs))).view(x.shape), x)

    return forward


class FusedEncoder(torch.nn.Module):
    """Made from the model in fp32. Takes and gives fp32 [B, C, H, W]."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.first = encoder.conv_in
        self.last = torch.nn.Sequential(encoder.conv_norm_out, encoder.conv_act, encoder.conv_out)
        self.layers: list[Layer] = []
        for level in encoder.down_blocks:
            self.layers += map(_residual, level.resnets)
            self.layers += [_halving(block.conv) for block in level.downsamplers or ()]
        before, after = encoder.mid_block.resnets
        self.layers += [_residual(before), *map(_attention, filter(None, encoder.mid_block.attentions))]
        self.layers.append(_residual(after))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x).permute(0, 2, 3, 1).bfloat16().contiguous()
        for layer in self.layers:
            x = layer(x)
        return self.last(x.float().permute(0, 3, 1, 2))
