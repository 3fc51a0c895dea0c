"""The arithmetic of the `winograd` form: fp32, with a quarter of the multiplications in the 3x3 convolutions.

That is Winograd's F(4x4, 3x3). Each 6x6 tile of the input is transformed, multiplied by the transformed weights in
36 independent matrix products, and transformed back into a 4x4 tile of the output (Lavin and Gray, 2016).
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from wdsprep.encoders.vae.blueprint import Filters
from wdsprep.encoders.vae.cpu.arithmetic import ActivateAndConvolve, Arithmetic, Convolve
from wdsprep.encoders.vae.cpu.norms import Activation, ExactGroupNorm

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


class Tiled:
    """An activation, a 3x3 convolution, and the sum with a residual, which it overwrites.

    It goes down the image in bands of tiles, and takes each band through all steps while it is in the cache.
    """

    def __init__(self, filters: Filters) -> None:
        self._filters, channels = filters.weight.shape[:2]
        taps = filters.weight.double().permute(2, 3, 1, 0).reshape(9, -1)
        self._weights, self._bias = (_WEIGHTS @ taps).float().view(36, channels, self._filters), filters.bias

    def _convolve_band(self, band: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
        """[4 rows + 2, 4 columns + 2, C] to [rows, 4, columns, 4, K], with no bias.

        Each step reads one half of `scratch` and writes the other, so the result lasts only until the next call.
        """
        rows, columns, channels = band.shape[0] // 4, band.shape[1] // 4, band.shape[2]
        count, (row, column, _) = rows * columns, band.stride()
        tiles = band.as_strided((6, 6, rows, columns, channels), (row, column, 4 * row, 4 * column, 1))
        gathered, spectra = scratch[:, : 36 * count * channels].view(2, 36, -1)
        products = scratch[0, : 36 * count * self._filters].view(36, count, -1)
        back = scratch[1, : 16 * count * self._filters].view(16, -1)
        gathered.view(tiles.shape).copy_(tiles)
        torch.mm(_INTO, gathered, out=spectra)
        torch.bmm(spectra.view(36, count, channels), self._weights, out=products)
        torch.mm(_BACK, products.view(36, -1), out=back)
        return back.view(4, 4, rows, columns, -1).permute(2, 0, 3, 1, 4)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation) -> torch.Tensor:
        images, height, width, channels = x.shape
        rows, columns = math.ceil(height / 4), math.ceil(width / 4)
        rows_at_once = min(rows, max(1, _TILES_AT_ONCE * max(1, torch.get_num_threads() // 2) // columns))
        scratch = x.new_empty(2, 36 * rows_at_once * columns * max(channels, self._filters))
        if residual is None:
            result = x.new_empty(images, 4 * rows, 4 * columns, self._filters)
        elif (height, width) == (4 * rows, 4 * columns):
            result = residual
        else:
            result = functional.pad(residual, (0, 0, 0, -width % 4, 0, -height % 4))
        targets = result.view(images, rows, 4, columns, 4, -1).split(rows_at_once, 1)
        for bands, band_targets in zip(_activated_bands(x, activate, 4 * rows_at_once), targets, strict=True):
            for band, target in zip(bands, band_targets, strict=True):
                if residual is None:
                    torch.add(self._convolve_band(band, scratch), self._bias, out=target)
                else:
                    target.add_(self._convolve_band(band, scratch)).add_(self._bias)
        return result[:, :height, :width].contiguous()


def _activated_bands(x: torch.Tensor, activate: Activation, band_height: int) -> Iterator[torch.Tensor]:
    """The activated images, in bands of whole tiles with a border of one pixel. Outside the image there are zeros.

    All bands lie in one buffer. The two rows that a band shares with the one before are moved, not computed again.
    """
    images, height, width, channels = x.shape
    buffer = x.new_zeros(images, band_height + 2, width + -width % 4 + 2, channels)
    inside = buffer[:, :, 1 : width + 1]
    activate(x[:, :1], inside[:, 1:2])
    for top in range(0, height, band_height):
        if top:
            buffer[:, :2] = buffer[:, -2:]
        fresh = x[:, top + 1 : top + band_height + 1]
        end = 2 + fresh.shape[1]
        if fresh.numel():
            activate(fresh, inside[:, 2:end])
        buffer[:, end:] = 0
        yield buffer[:, : min(band_height, height + -height % 4 - top) + 2]


class _Plain:
    """torch's own convolution."""

    def __init__(self, filters: Filters) -> None:
        self._weight, self._bias = filters.weight.contiguous(memory_format=torch.channels_last), filters.bias
        self._geometry = filters.stride, filters.padding
        self._is_pointwise = (filters.weight.shape[2:], self._geometry) == ((1, 1), (1, 0))

    def __call__(self, x: torch.Tensor, plus: torch.Tensor | None = None) -> torch.Tensor:
        if self._is_pointwise:  # for these, `conv2d` may take a slow kernel
            result = functional.linear(x, self._weight.flatten(1), self._bias)
        else:
            result = functional.conv2d(x.permute(0, 3, 1, 2), self._weight, self._bias, *self._geometry)
            result = result.permute(0, 2, 3, 1).contiguous()
        return result if plus is None else result.add_(plus)

    def after_activation(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation) -> torch.Tensor:
        activated = torch.empty_like(x)
        activate(x, activated)
        return self(activated, residual)


class Fp32(Arithmetic):
    dtype = torch.float32

    def group_norm(self, norm: torch.nn.GroupNorm) -> ExactGroupNorm:
        return ExactGroupNorm(norm)

    def convolution(self, filters: Filters) -> Convolve:
        return _Plain(filters)

    def activated_convolution(self, filters: Filters) -> ActivateAndConvolve:
        if min(filters.weight.shape[:2]) >= MIN_CHANNELS:
            return Tiled(filters)
        return _Plain(filters).after_activation

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        queries, keys, values = (x[:, None] for x in (queries, keys, values))  # the axis of heads
        return functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)[:, 0]
