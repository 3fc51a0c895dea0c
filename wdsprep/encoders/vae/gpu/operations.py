"""The kernels as functions of tensors. Activations are contiguous [B, H, W, C]; biases are fp32 [C]."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from triton import cdiv, next_power_of_2

from wdsprep.encoders.vae.blueprint import SHORTEST_LENGTH
from wdsprep.encoders.vae.gpu import kernels

WARPS = 8
_TILE_VALUES = 4096  # sixteen for each thread: two loads of 16 bytes in half precision
_TILE_CHANNELS = 128
_MOST_TILES_ACROSS = 8
_KEY_ALIGNMENT = 16
_SCORES_AT_ONCE = 2**27  # 512 MB in fp32
# An even share among 16,384 keys is below fp16's smallest normal number, so attention weights are kept larger.
_WEIGHT_GAIN = 4096.0


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Starts a kernel. Every launch passes through here, where tests and benchmarks can watch it."""
    kernel[grid](*arguments, **constants, num_warps=WARPS)


@dataclass(frozen=True, slots=True)
class Measured:
    """An activation with GroupNorm's statistics, for each chunk of pixels and each channel.

    The true activation is `values + owed_bias`. A bias that nothing else needs yet costs no pass of its own:
    whatever reads the values next adds it.
    """

    values: torch.Tensor
    owed_bias: torch.Tensor
    means: torch.Tensor
    squares: torch.Tensor
    chunk_pixels: int


def _tiling(channels: int, values: int = _TILE_VALUES) -> dict[str, int]:
    tile_channels = min(next_power_of_2(channels), _TILE_CHANNELS)
    return {"CHANNELS": channels, "TILE_PIXELS": values // tile_channels, "TILE_CHANNELS": tile_channels}


def _tiling_of_whole_pixels(channels: int) -> dict[str, int]:
    """For a program that takes all channels of its pixels, in several tiles side by side.

    A tile is as wide as a power of two that divides the width, so that no thread idles: 96 channels are three
    tiles of 32, and 640 are five of 128. A width that would take too many such tiles gets a last tile that is
    partly empty. Each tile gives every thread at least one load of 16 bytes.
    """
    tile_channels = max(math.gcd(channels, _TILE_CHANNELS), next_power_of_2(cdiv(channels, _MOST_TILES_ACROSS)))
    tiles = cdiv(channels, tile_channels)
    tile_values = _TILE_VALUES if tiles == 1 else _TILE_VALUES // 2
    tile_pixels = max(1, tile_values // tile_channels)
    return {"CHANNELS": channels, "TILE_PIXELS": tile_pixels, "TILE_CHANNELS": tile_channels, "TILES": tiles}


def _chunk_pixels(pixels: int, tile_pixels: int) -> int:
    """Small images get short chunks, so that they fill the GPU. The batch has no say, or it would change the sums."""
    tiles = min(max(pixels // (64 * tile_pixels), 4), 32)
    return tiles * tile_pixels


def _measure(x: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor | None, owed: torch.Tensor) -> Measured:
    images, height, width, channels = x.shape
    pixels, tiling = height * width, _tiling(channels)
    chunk_pixels = _chunk_pixels(pixels, tiling["TILE_PIXELS"])
    chunks = cdiv(pixels, chunk_pixels)
    means = x.new_empty(images, chunks, channels, dtype=torch.float32)
    squares = torch.empty_like(means)
    launch(
        kernels.add_and_measure,
        (chunks, cdiv(channels, tiling["TILE_CHANNELS"]), images),
        *(x, bias, residual, means, squares, pixels, chunk_pixels),
        HAS_RESIDUAL=residual is not None,
        **tiling,
    )
    return Measured(x, owed, means, squares, chunk_pixels)


def measure(x: torch.Tensor, bias: torch.Tensor) -> Measured:
    """`x + bias`, with `x` only read."""
    return _measure(x, bias, None, bias)


def add_and_measure(x: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor, zeros: torch.Tensor) -> Measured:
    """`x + bias + residual`, in the memory of `x`. `zeros` is the bias that the result still owes."""
    return _measure(x, bias, residual, zeros)


def add_and_pad(x: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    """`x + bias + residual`, with the row and the column of zeros that a halving convolution needs.

    Any axes may come before [H, W, C], such as a video's frames.
    """
    *frames, height, width, channels = x.shape
    out, tiling = x.new_empty(*frames, height + 1, width + 1, channels), _tiling_of_whole_pixels(channels)
    grid = cdiv((height + 1) * (width + 1), tiling["TILE_PIXELS"]), 1, math.prod(frames)
    launch(kernels.add_and_pad, grid, x, bias, residual, out, height, width, **tiling)
    return out


def rms_norm(
    x: torch.Tensor,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    gain: torch.Tensor,
    silu: bool,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The RMS norm of `x + bias + residual`, along the last of any number of axes.

    With a residual, that sum is left in the memory of `x`. Without one, `x` is only read. `out` is contiguous.
    """
    out = torch.empty_like(x) if out is None else out
    pixels, tiling = math.prod(x.shape[:-1]), _tiling_of_whole_pixels(x.shape[-1])
    launch(
        kernels.add_and_rms_normalize,
        (cdiv(pixels, tiling["TILE_PIXELS"]),),
        *(x, bias, residual, gain, out, pixels, SHORTEST_LENGTH),
        HAS_RESIDUAL=residual is not None,
        SILU=silu,
        **tiling,
    )
    return out


def group_norm(x: Measured, norm: torch.nn.GroupNorm, silu: bool) -> torch.Tensor:
    """`norm` must be in fp32."""
    images, height, width, channels = x.values.shape
    pixels, group_channels = height * width, channels // norm.num_groups
    centres = x.means.new_empty(images, channels)
    scales = torch.empty_like(centres)
    launch(
        kernels.combine_statistics,
        (norm.num_groups, images),
        *(x.means, x.squares, x.owed_bias, norm.weight, centres, scales, pixels, x.chunk_pixels, norm.eps),
        CHANNELS=channels,
        GROUP_CHANNELS=group_channels,
        TILE_CHUNKS=max(1, 1024 // next_power_of_2(group_channels)),
        TILE_CHANNELS=next_power_of_2(group_channels),
    )
    # This kernel keeps no sums in registers, so larger tiles spread its three vectors over more pixels.
    out, tiling = torch.empty_like(x.values), _tiling(channels, 2 * _TILE_VALUES)
    grid = cdiv(pixels, tiling["TILE_PIXELS"]), cdiv(channels, tiling["TILE_CHANNELS"]), images
    launch(kernels.normalize, grid, x.values, centres, scales, norm.bias, out, pixels, SILU=silu, **tiling)
    return out


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A batched matrix product whose result is never rounded to half precision."""
    if left.dtype == torch.float32 or left.device.type == "cpu":
        return torch.bmm(left.float(), right.float())
    return torch.bmm(left, right, out_dtype=torch.float32)


def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float) -> torch.Tensor:
    """Attention with one head, on [B, N, C]: two matrix products, and a softmax between them.

    A VAE's head is 384 to 768 wide. torch's flash and cuDNN kernels stop at 256, which leaves its memory-efficient
    kernel, and that does not use the matrix instructions of Hopper and later cards. cuBLAS does.
    """
    images, count, _ = queries.shape
    if missing := -count % _KEY_ALIGNMENT:  # only for sizes that are no multiple of 32 px
        keys, values = (functional.pad(x, (0, 0, 0, missing)) for x in (keys, values))
    rows_at_once = min(count, max(1, _SCORES_AT_ONCE // count))
    images_at_once = max(1, _SCORES_AT_ONCE // (rows_at_once * count))
    out = queries.new_empty(queries.shape)
    for first_image in range(0, images, images_at_once):
        some = slice(first_image, first_image + images_at_once)
        for first_row in range(0, count, rows_at_once):
            rows = slice(first_row, first_row + rows_at_once)
            weights = _softmax(_product(queries[some, rows], keys[some].mT), count, scale, queries.dtype)
            torch.mul(_product(weights, values[some]), 1 / _WEIGHT_GAIN, out=out[some, rows])
    return out


def _softmax(scores: torch.Tensor, keys: int, scale: float, dtype: torch.dtype) -> torch.Tensor:
    out, rows, tile_rows = torch.empty_like(scores, dtype=dtype), scores.shape[0] * scores.shape[1], 4
    launch(
        kernels.softmax,
        (cdiv(rows, tile_rows),),
        *(scores, out, rows, keys, scale, _WEIGHT_GAIN),
        ALIGNMENT=_KEY_ALIGNMENT,
        TILE_ROWS=tile_rows,
        TILE_KEYS=_TILE_VALUES // tile_rows,
    )
    return out
