"""The arithmetic of the `winograd` form: fp32, with at most a quarter of the multiplications in 3x3 convolutions.

In Winograd's F(4x4, 3x3), each 6x6 tile of the input is transformed, multiplied by the transformed weights in 36
independent matrix products, and transformed back into a 4x4 tile of the output (Lavin and Gray, 2016).
F(6x6, 3x3) does the same with 8x8 tiles of the input.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from wdsprep.encoders.vae.blueprint import Filters
from wdsprep.encoders.vae.cpu.arithmetic import ActivateAndConvolve, Arithmetic, Convolve
from wdsprep.encoders.vae.cpu.norms import Activation, ExactGroupNorm

MIN_CHANNELS = 64  # with fewer, the transforms cost more than they save
_LARGE_TILES_BELOW = 256  # channels; wider layers see small images, where reading more weights would undo the gain
_TILES_AT_ONCE = 768  # per two threads: enough rows for an efficient product, few enough to stay in the cache


class _Transforms:
    """Along one axis, for tiles of `side` outputs and `span` inputs."""

    def __init__(self, *points: float) -> None:
        self.span = len(points) + 1
        self.side = self.span - 2

        def evaluation(terms: int) -> torch.Tensor:
            """Takes a polynomial's coefficients to its values at the points and at infinity: [span, terms]."""
            return torch.from_numpy(np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]]))

        self.weights = evaluation(3)  # [span, 3]
        self.into = evaluation(self.span).inverse().T.float().contiguous()  # [span, span]
        self.back = evaluation(self.side).T.float().contiguous()  # [side, span]
        self.ones = evaluation(self.side).T.pinverse().sum(1).float()  # [span], which `back` turns into ones

    def rows_into_lines(self, rows: torch.Tensor, lines: torch.Tensor) -> None:
        """Transforms [n * side + 2, values] into the start of each of [n, span] lines."""
        overlapping = rows.unfold(0, self.span, self.side).mT
        torch.bmm(self.into.expand(len(lines), -1, -1), overlapping, out=lines[:, :, : rows.shape[1]])

    def lines_into_rows(self, lines: torch.Tensor, rows: torch.Tensor, add: bool) -> None:
        """Transforms the start of each of [n, span] lines back into [rows, values], or adds it to them."""
        (whole, rest), lines = divmod(len(rows), self.side), lines[:, :, : rows.shape[1]]
        if whole:
            by_tile = rows[: whole * self.side].view(whole, self.side, -1)
            by_tile.baddbmm_(self.back.expand(whole, -1, -1), lines[:whole], beta=int(add))
        if rest:
            rows[-rest:].addmm_(self.back[:rest], lines[-1], beta=int(add))


# Points close to 1 in size keep the transforms' entries, and so the rounding error, small.
_SMALL_TILES = 0, 2 / 3, -2 / 3, 3 / 2, -3 / 2
_LARGE_TILES = 0, 1 / 2, -1 / 2, 1, -1, 2, -2


class Tiled:
    """An activation, a 3x3 convolution, and the sum with a residual, which it overwrites.

    The transforms cost little arithmetic but much memory traffic, so the work is cut to fit the cache. It goes down
    the image in bands of tiles. A band is transformed from top to bottom, which turns each row of tiles into six or
    eight lines. Each of those then goes through all further steps on its own, with only its share of the weights.
    """

    def __init__(self, filters: Filters) -> None:
        self._filters, self._channels = filters.weight.shape[:2]
        self._widest = max(self._filters, self._channels)
        self._tile = tile = _Transforms(*(_LARGE_TILES if self._widest < _LARGE_TILES_BELOW else _SMALL_TILES))
        taps = filters.weight.double().permute(2, 3, 1, 0).reshape(9, -1)
        weights = (torch.kron(tile.weights, tile.weights) @ taps).float()
        self._weights = weights.view(tile.span, tile.span, self._channels, self._filters)
        self._biases = torch.outer(tile.ones, filters.bias)  # each line's share

    def _convolve_lines(self, lines: torch.Tensor, columns: int, scratch: torch.Tensor) -> None:
        """`lines` is [rows of tiles, span, values]. A line of [width + 2, C] is overwritten by one of [width, K].

        Each step reads one half of `scratch` and writes the other.
        """
        side, span, (rows, _, length) = self._tile.side, self._tile.span, lines.shape
        strides = length, self._channels, span * length, side * self._channels, 1
        sources = lines.as_strided((span, span, rows, columns, self._channels), strides)
        targets = lines[:, :, : columns * side * self._filters].unflatten(2, (columns, side, -1)).permute(1, 3, 0, 2, 4)
        gathered, spectra = scratch[:, : span * rows * columns * self._channels].view(2, span, rows, columns, -1)
        products, back = scratch[:, : span * rows * columns * self._filters].view(2, span, rows, columns, -1)
        back = back[:side]
        for source, weights, bias, target in zip(sources, self._weights, self._biases, targets, strict=True):
            gathered.copy_(source)
            torch.mm(self._tile.into, gathered.flatten(1), out=spectra.flatten(1))
            torch.bmm(spectra.flatten(1, 2), weights, out=products.flatten(1, 2))
            torch.mm(self._tile.back, products.flatten(1), out=back.flatten(1))
            torch.add(back, bias, out=target)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation) -> torch.Tensor:
        (images, height, width, _), side, span = x.shape, self._tile.side, self._tile.span
        columns, tiles_at_once = math.ceil(width / side), _TILES_AT_ONCE * max(1, torch.get_num_threads() // 2)
        band_count = math.ceil(math.ceil(height / side) / max(1, tiles_at_once // columns))
        rows = math.ceil(height / (side * band_count))  # of tiles in a band
        all_lines = x.new_empty(rows, span, (side * columns + 2) * self._widest)
        scratch = x.new_empty(2, span * rows * columns * self._widest)
        result = x.new_empty(images, height, width, self._filters) if residual is None else residual
        targets = result.view(images, height, -1).split(side * rows, 1)
        for bands, band_targets in zip(_activated_bands(x, activate, side, side * rows), targets, strict=True):
            for band, target in zip(bands, band_targets, strict=True):
                lines = all_lines[: len(band) // side]
                self._tile.rows_into_lines(band.flatten(1), lines)
                self._convolve_lines(lines, columns, scratch)
                self._tile.lines_into_rows(lines, target, add=residual is not None)
        return result


def _activated_bands(x: torch.Tensor, activate: Activation, side: int, band_height: int) -> Iterator[torch.Tensor]:
    """The activated images, in bands of whole tiles with a border of one pixel. Outside the image there are zeros.

    All bands lie in one buffer. The two rows that a band shares with the one before are moved, not computed again.
    """
    images, height, width, channels = x.shape
    buffer = x.new_empty(images, band_height + 2, width + -width % side + 2, channels)
    buffer[:, 0], buffer[:, :, 0], buffer[:, :, width + 1 :] = 0, 0, 0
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
        yield buffer[:, : min(band_height, height + -height % side - top) + 2]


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
