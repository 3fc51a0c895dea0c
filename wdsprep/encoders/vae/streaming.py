"""LTX's and HunyuanVideo 1.5's encoders, made to go through a clip a few frames at a time.

diffusers gives them the whole clip at once, so their need for memory grows with its length. But they are causal: no
cell depends on a later frame. So if each layer remembers what it needs of the past, chunks give the same sums. The
first chunk is the first frame, and each later one has the frames of one cell. Wan and CogVideoX work in chunks anyway.
HunyuanVideo 1.5's decoder is causal too, and takes one cell at a time.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention


class _Remembering(torch.nn.Module, ABC):
    """Stands in for one of the library's layers. `past` is None before a clip's first chunk."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        self.past: Any = None

    @abstractmethod
    def forward(self, x: torch.Tensor) -> torch.Tensor: ...


class _Convolution(_Remembering):
    """The frames before the clip are copies of its first."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        conv = self.layer.conv
        reach, stride = conv.kernel_size[0], conv.stride[0]
        before = x[:, :, :1].expand(-1, -1, reach - 1, -1, -1) if self.past is None else self.past
        x = torch.cat([before, x], 2)
        self.past = x[:, :, x.shape[2] - (reach - stride) :].clone()
        return conv(self._with_margins(x))

    def _with_margins(self, x: torch.Tensor) -> torch.Tensor:
        return x


class _HunyuanConvolution(_Convolution):
    def _with_margins(self, x: torch.Tensor) -> torch.Tensor:
        return pad(x, (*self.layer.time_causal_padding[:4], 0, 0), mode=self.layer.pad_mode)


class _Downsampler(_Remembering):
    """Folds neighbouring cells into channels. Only the first frame, which has no partner, is a special case."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.past is None:
            self.past = True
            return self.layer(x)
        shortcut = self._folded(x).unflatten(1, (-1, self.layer.group_size)).mean(2)
        return self._folded(self.layer.conv(x)) + shortcut

    @abstractmethod
    def _folded(self, x: torch.Tensor) -> torch.Tensor: ...


def _in_groups(x: torch.Tensor, frames: int, rows: int, columns: int) -> torch.Tensor:
    """[B, C, T, H, W] as [B, C, t, frames, h, rows, w, columns]."""
    return x.unflatten(4, (-1, columns)).unflatten(3, (-1, rows)).unflatten(2, (-1, frames))


class _LtxDownsampler(_Downsampler):
    def _folded(self, x: torch.Tensor) -> torch.Tensor:
        return _in_groups(x, *self.layer.stride).permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(1, 4)


class _HunyuanDownsampler(_Downsampler):
    def _folded(self, x: torch.Tensor) -> torch.Tensor:
        frames = 2 if self.layer.add_temporal_downsample else 1
        return _in_groups(x, frames, 2, 2).permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(1, 4)


class _HunyuanUpsampler(_Remembering):
    """Unfolds channels into neighbouring cells. Only the first frame, which stays one, is a special case."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer, is_first, self.past = self.layer, self.past is None, True
        if is_first or not layer.add_temporal_upsample:
            return layer(x)
        return self._unfolded(layer.conv(x)) + self._unfolded(x).repeat_interleave(layer.repeats, 1)

    def _unfolded(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (2, 2, 2, -1)).permute(0, 4, 5, 1, 6, 2, 7, 3).flatten(6).flatten(4, 5).flatten(2, 3)


class _HunyuanAttention(_Remembering):
    """A cell sees its own frame and all earlier ones. A chunk is one frame here, so it needs no mask."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layer, normed = self.layer, self.layer.norm(x)
        query, *keys_and_values = (
            project(normed).flatten(2).mT[:, None].contiguous() for project in (layer.to_q, layer.to_k, layer.to_v)
        )
        if self.past is not None:
            keys_and_values = [torch.cat(pair, 2) for pair in zip(self.past, keys_and_values, strict=True)]
        self.past = keys, values = keys_and_values
        return x + layer.proj_out(scaled_dot_product_attention(query, keys, values)[:, 0].mT.reshape(x.shape))


_STAND_INS: dict[str, type[_Remembering]] = {
    "LTXVideoCausalConv3d": _Convolution,
    "LTXVideoDownsampler3d": _LtxDownsampler,
    "HunyuanVideo15CausalConv3d": _HunyuanConvolution,
    "HunyuanVideo15Downsample": _HunyuanDownsampler,
    "HunyuanVideo15Upsample": _HunyuanUpsampler,
    "HunyuanVideo15AttnBlock": _HunyuanAttention,
}


class Streamed(torch.nn.Module):
    """Takes the place of a VAE's encoder or decoder, which it rebuilds in place. It holds nothing between two calls."""

    def __init__(self, layers: torch.nn.Module, chunk_frames: int) -> None:
        super().__init__()
        self.layers, self.chunk_frames = layers, chunk_frames
        for parent in list(layers.modules()):
            for name, child in list(parent.named_children()):
                if stand_in := _STAND_INS.get(type(child).__name__):
                    setattr(parent, name, stand_in(child))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        chunks = x.tensor_split(list(range(1, x.shape[2], self.chunk_frames)), 2)
        try:
            return torch.cat([self.layers(chunk) for chunk in chunks], 2)
        finally:
            for module in self.layers.modules():
                if isinstance(module, _Remembering):
                    module.past = None
