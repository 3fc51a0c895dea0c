"""diffusers' plain VAE encoder, rebuilt to move as few bytes as a GPU allows.

Tensors stay [B, H, W, C] from the pixels to the moments, which is the layout that tensor cores work in.
Convolutions are cuDNN's, with no bias, since torch would add that in a pass of its own. A bias goes along
as a vector, and the next kernel that touches the tensor adds it.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from wdsprep.encoders.vae.gpu import operations
from wdsprep.encoders.vae.gpu.operations import Measured


def _frozen(values: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


class _Convolution(nn.Module):
    """Leaves adding `bias` to its caller."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype, halves: bool = False) -> None:
        super().__init__()
        self.weight = _frozen(weight.to(dtype).contiguous(memory_format=torch.channels_last))
        self.bias = _frozen(bias)
        self.stride, self.padding = 1, weight.shape[-1] // 2
        if halves:
            self.stride, self.padding = 2, 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = functional.conv2d(x.permute(0, 3, 1, 2), self.weight, None, self.stride, self.padding)
        return result.permute(0, 2, 3, 1).contiguous()  # it already is, so nothing is copied


class _ResidualBlock(nn.Module):
    """`owed_bias` is what the block's input lacks. `halving` is the convolution that ends a level."""

    def __init__(self, block: Any, owed_bias: torch.Tensor, halving: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm1, self.norm2 = block.norm1, block.norm2
        self.shortcut = self.halving = None
        if shortcut := block.conv_shortcut:
            owed_bias = shortcut.weight.flatten(1) @ owed_bias + shortcut.bias
            self.shortcut = _Convolution(shortcut.weight, owed_bias, dtype)
        self.conv1 = _Convolution(block.conv1.weight, block.conv1.bias, dtype)
        self.conv2 = _Convolution(block.conv2.weight, block.conv2.bias + owed_bias, dtype)
        self.owed_bias = _frozen(torch.zeros_like(owed_bias))  # what the block's output lacks
        if halving:
            self.halving = _Convolution(halving.weight, halving.bias, dtype, halves=True)
            self.owed_bias = self.halving.bias

    def forward(self, x: Measured) -> Measured:
        hidden = self.conv1(operations.group_norm(x, self.norm1, silu=True))
        hidden = operations.group_norm(operations.measure(hidden, self.conv1.bias), self.norm2, silu=True)
        hidden = self.conv2(hidden)
        residual = self.shortcut(x.values) if self.shortcut else x.values
        if self.halving:
            padded = operations.add_and_pad(hidden, self.conv2.bias, residual)
            return operations.measure(self.halving(padded), self.owed_bias)
        return operations.add_and_measure(hidden, self.conv2.bias, residual, self.owed_bias)


class _Attention(nn.Module):
    def __init__(self, block: Any, owed_bias: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm, self.scale = block.group_norm, block.scale
        projections, out = (block.to_q, block.to_k, block.to_v), block.to_out[0]
        self.in_weight = _frozen(torch.cat([layer.weight for layer in projections]).to(dtype))
        self.in_bias = _frozen(torch.cat([layer.bias for layer in projections]).to(dtype))
        self.out_weight, self.out_bias = _frozen(out.weight.to(dtype)), _frozen(out.bias + owed_bias)
        self.owed_bias = _frozen(torch.zeros_like(owed_bias))

    def forward(self, x: Measured) -> Measured:
        normal = operations.group_norm(x, self.norm, silu=False).flatten(1, 2)
        queries, keys, values = functional.linear(normal, self.in_weight, self.in_bias).chunk(3, 2)
        attended = functional.linear(operations.attend(queries, keys, values, self.scale), self.out_weight)
        return operations.add_and_measure(attended.view(x.values.shape), self.out_bias, x.values, self.owed_bias)


def _last_convolution(vae: Any, dtype: torch.dtype) -> _Convolution:
    """The encoder's last convolution and the 1x1 that may follow it, as one."""
    weight, bias = vae.encoder.conv_out.weight, vae.encoder.conv_out.bias
    if vae.quant_conv is not None:
        mixing = vae.quant_conv.weight.flatten(1)
        weight, bias = torch.tensordot(mixing, weight, 1), mixing @ bias + vae.quant_conv.bias
    return _Convolution(weight, bias, dtype)


class TritonEncoder(nn.Module):
    """Made from the model in fp32. Takes uint8 [B, H, W, 3], and gives the moments as fp32 [B, 2C, h, w]."""

    def __init__(self, vae: Any, dtype: torch.dtype, signed: bool) -> None:
        super().__init__()
        encoder, self.dtype = vae.encoder, dtype
        # Divided by a power of two, every pixel is exact in fp16 and in bf16. The first filters make up the rest.
        self.pixel_centre, self.pixel_divisor = 0.0, 256
        if signed:
            self.pixel_centre, self.pixel_divisor = 127.5, 128
        self.first = _Convolution(encoder.conv_in.weight * (256 / 255), encoder.conv_in.bias, dtype)

        self.blocks = nn.Sequential()
        for level in encoder.down_blocks:
            for block in level.resnets:
                halving = None
                if block is level.resnets[-1] and level.downsamplers:
                    halving = level.downsamplers[0].conv
                self.blocks.append(_ResidualBlock(block, self._owed_bias(), halving, dtype))
        before, after = encoder.mid_block.resnets
        self.blocks.append(_ResidualBlock(before, self._owed_bias(), None, dtype))
        if attention := encoder.mid_block.attentions[0]:
            self.blocks.append(_Attention(attention, self._owed_bias(), dtype))
        self.blocks.append(_ResidualBlock(after, self._owed_bias(), None, dtype))

        self.last_norm, self.last = encoder.conv_norm_out, _last_convolution(vae, dtype)

    def _owed_bias(self) -> Any:
        """What the output of the layers so far lacks."""
        return self.blocks[-1].owed_bias if self.blocks else self.first.bias

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = pixels.to(self.dtype).sub_(self.pixel_centre).div_(self.pixel_divisor)
        hidden = operations.measure(self.first(x), self.first.bias)
        for block in self.blocks:  # calling `blocks` would keep the first and largest activation alive
            hidden = block(hidden)
        moments = self.last(operations.group_norm(hidden, self.last_norm, silu=True)) + self.last.bias
        return moments.permute(0, 3, 1, 2)
