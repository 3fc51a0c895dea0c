"""3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3), for fp32 on a CPU.

Each 6x6 tile of the input is transformed, multiplied by the transformed weights in 36 independent
matrix products, and transformed back into a 4x4 tile of the output (Lavin and Gray, 2016).
"""

from typing import Any

import numpy as np
import torch

# Points close to 1 in size keep the transforms' entries, and so the rounding error, small.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
MIN_CHANNELS = 64  # with fewer, the transforms cost more than they save
_TILES_AT_ONCE = 192  # per two threads: enough rows for an efficient product, few enough to stay in the cache


def _evaluation(terms: int) -> np.ndarray:
    """Takes a polynomial's coefficients to its values at the points and at infinity: [6, terms]."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _both_axes(matrix: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.kron(matrix, matrix))


_INTO = _both_axes(np.linalg.inv(_evaluation(6)).T).float().contiguous()  # [36, 36]
_WEIGHTS = _both_axes(_evaluation(3))  # [36, 9]
_BACK = _both_axes(_evaluation(4).T).float().contiguous()  # [16, 36]


def suits(conv: torch.nn.Conv2d) -> bool:
    plain = (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
    return plain and conv.groups == 1 and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS


def transform_weights(weight: torch.Tensor) -> torch.Tensor:
    """[K, C, 3, 3] to [36, C, K]."""
    return (_WEIGHTS @ weight.double().permute(2, 3, 1, 0).reshape(9, -1)).float().view(36, *weight.shape[1::-1])


def padded_like(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For x of [H, W, C]: a buffer of whole tiles with a zero border, and the view of it to fill."""
    height, width, channels = x.shape
    buffer = x.new_empty(height + -height % 4 + 2, width + -width % 4 + 2, channels)
    for border in (buffer[0], buffer[height + 1 :], buffer[:, 0], buffer[:, width + 1 :]):
        border.zero_()
    return buffer, buffer[1 : height + 1, 1 : width + 1]


def convolve(padded: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """[H + 2, W + 2, C] to [H, W, K], for H and W that divide by 4."""
    rows, columns, (_, channels, filters) = padded.shape[0] // 4, padded.shape[1] // 4, weights.shape
    row, column, _ = padded.stride()
    tiles = padded.as_strided((6, 6, rows, columns, channels), (row, column, 4 * row, 4 * column, 1))
    result = padded.new_empty(rows, 4, columns, 4, filters)
    step = max(1, _TILES_AT_ONCE * max(1, torch.get_num_threads() // 2) // columns)
    for top in range(0, rows, step):
        spectra = _INTO @ tiles[:, :, top : top + step].reshape(36, -1)
        products = torch.bmm(spectra.view(36, -1, channels), weights)
        back = (_BACK @ products.view(36, -1)).view(4, 4, -1, columns, filters)
        torch.add(back.permute(2, 0, 3, 1, 4), bias, out=result[top : top + step])
    return result.view(4 * rows, 4 * columns, filters)


class _Half(torch.nn.Module):
    """GroupNorm, SiLU and a convolution: half of a residual block."""

    def __init__(self, norm: torch.nn.GroupNorm, conv: Any) -> None:
        super().__init__()
        self.norm, self.weights, self.bias = norm, transform_weights(conv.weight), conv.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """[1, C, H, W], channels-last."""
        normal = self.norm(x)[0].permute(1, 2, 0)
        padded, inside = padded_like(normal)
        torch.ops.aten.silu.out(normal, out=inside)
        return convolve(padded, self.weights, self.bias)[None, : x.shape[2], : x.shape[3]].permute(0, 3, 1, 2)


class _Block(torch.nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.halves = torch.nn.Sequential(_Half(block.norm1, block.conv1), _Half(block.norm2, block.conv2))
        self.shortcut = block.conv_shortcut or torch.nn.Identity()

    def forward(self, batch: torch.Tensor, temb: None = None) -> torch.Tensor:
        results = [self.halves(x).add_(self.shortcut(x)) for x in batch.split(1)]
        return results[0] if len(results) == 1 else torch.cat(results)


def is_plain_block(block: Any) -> bool:
    return (
        type(block).__name__ == "ResnetBlock2D"
        and isinstance(block.nonlinearity, torch.nn.SiLU)
        and not (block.up or block.down or block.time_emb_proj or block.output_scale_factor != 1)
    )


def replace_blocks(model: torch.nn.Module) -> None:
    """Swaps in the fast form of each of diffusers' plain residual blocks."""
    for blocks in [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]:
        for number, block in enumerate(list[Any](blocks)):
            if is_plain_block(block) and suits(block.conv1) and suits(block.conv2):
                blocks[number] = _Block(block)
