"""The arithmetic of the `winograd` form: fp32, with at most a quarter of the multiplications in 3x3 convolutions.

In Winograd's F(4x4, 3x3), each 6x6 tile of the input is transformed, multiplied by the transformed weights in 36
independent matrix products, and transformed back into a 4x4 tile of the output (Lavin and Gray, 2016).
F(6x6, 3x3) does the same with 8x8 tiles of the input.

A clip's 3x3x3 convolutions are transformed along time too, so that four frames take six 2-D convolutions, not twelve.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from wdsprep.encoders.vae.blueprint import Filters
from wdsprep.encoders.vae.chunks import Past
from wdsprep.encoders.vae.cpu.arithmetic import ActivateAndConvolve, Arithmetic, ContinueClip, Convolve
from wdsprep.encoders.vae.cpu.norms import Activation, ExactGroupNorm, strip_height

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
_ALONG_TIME = {4: _SMALL_TILES, 2: (0, 1, -1), 1: (1, -1)}  # by the frames that are left of a chunk at a layer


@dataclass(frozen=True, slots=True)
class _Bands:
    """How images of one size are cut into bands, and the memory that each band is worked in."""

    height: int  # in pixels
    columns: int  # of tiles
    lines: torch.Tensor
    scratch: torch.Tensor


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

    def bands_for(self, x: torch.Tensor) -> _Bands:
        (_, height, width, _), side, span = x.shape, self._tile.side, self._tile.span
        columns, tiles_at_once = math.ceil(width / side), _TILES_AT_ONCE * max(1, torch.get_num_threads() // 2)
        band_count = math.ceil(math.ceil(height / side) / max(1, tiles_at_once // columns))
        rows = math.ceil(height / (side * band_count))  # of tiles in a band
        lines = x.new_empty(rows, span, (side * columns + 2) * self._widest)
        return _Bands(side * rows, columns, lines, x.new_empty(2, span * rows * columns * self._widest))

    def convolve_band(self, band: torch.Tensor, target: torch.Tensor, bands: _Bands, add: bool) -> None:
        """Writes the convolution of a band with its border into [rows, values], or adds it to them."""
        lines = bands.lines[: len(band) // self._tile.side]
        self._tile.rows_into_lines(band.flatten(1), lines)
        self._convolve_lines(lines, bands.columns, bands.scratch)
        self._tile.lines_into_rows(lines, target, add)

    def bordered(
        self, x: torch.Tensor, images: int, fill: Callable[[slice, torch.Tensor], None], bands: _Bands
    ) -> Iterator[torch.Tensor]:
        """So many images of the size of `x`, in bands of whole tiles with a border of one pixel, and zeros outside.

        `fill` writes some rows of all the images, and is asked once for each row. All bands lie in one buffer.
        """
        (_, height, width, channels), side = x.shape, self._tile.side
        buffer = x.new_empty(images, bands.height + 2, width + -width % side + 2, channels)
        buffer[:, 0], buffer[:, :, 0], buffer[:, :, width + 1 :] = 0, 0, 0
        inside = buffer[:, :, 1 : width + 1]
        fill(slice(0, 1), inside[:, 1:2])
        for top in range(0, height, bands.height):
            if top:
                buffer[:, :2] = buffer[:, -2:]
            fresh = min(bands.height, height - top - 1)
            if fresh:
                fill(slice(top + 1, top + 1 + fresh), inside[:, 2 : 2 + fresh])
            buffer[:, 2 + fresh :] = 0
            yield buffer[:, : min(bands.height, height + -height % side - top) + 2]

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation) -> torch.Tensor:
        (images, height, width, _), bands = x.shape, self.bands_for(x)
        result = x.new_empty(images, height, width, self._filters) if residual is None else residual
        sources = self.bordered(x, images, lambda rows, out: activate(x[:, rows], out), bands)
        for of_each_image, targets in zip(sources, result.view(images, height, -1).split(bands.height, 1), strict=True):
            for band, target in zip(of_each_image, targets, strict=True):
                self.convolve_band(band, target, bands, add=residual is not None)
        return result


class TiledInTime:
    """The same with a 3x3x3 convolution, for a chunk of a clip.

    The chunk's activated frames and the two before them are mixed into as many images. Each image has a 2-D
    convolution of its own, and their results are mixed back into frames. All of it happens band by band.
    """

    def __init__(self, filters: Filters, still: Tiled) -> None:
        self._filters, self._still = filters, still
        self._by_frames: dict[int, tuple[_Transforms, list[Tiled]]] = {}

    def _convolutions(self, frames: int) -> tuple[_Transforms, list[Tiled]]:
        """The last image has the filters of the last time slice, so the still's convolution serves it, bias and all."""
        if frames not in self._by_frames:
            time = _Transforms(*_ALONG_TIME[frames])
            weights = (self._filters.in_time().double().movedim(2, -1) @ time.weights[:-1].T).unbind(-1)
            back = time.back.double()
            shares = (back[:, :-1].pinverse() @ (1 - back[:, -1])).tolist()  # of the bias, so each frame gets it once
            parts = [Filters(weight, share * self._filters.bias) for weight, share in zip(weights, shares, strict=True)]
            self._by_frames[frames] = time, [*map(Tiled, parts), self._still]
        return self._by_frames[frames]

    def __call__(
        self, x: torch.Tensor, residual: torch.Tensor | None, activate: Activation, past: Past
    ) -> torch.Tensor:
        (frames, height, width, channels), filters = x.shape, len(self._filters.weight)
        (time, convolutions), earlier, bands = self._convolutions(frames), past.frames(self), self._still.bands_for(x)
        windows = x.new_empty(time.span, min(strip_height(x), height), width, channels)

        def mix(rows: slice, out: torch.Tensor) -> None:
            strips = (images.split(windows.shape[1], 1) for images in (earlier[:, rows], x[:, rows], out))
            for before, fresh, mixed in zip(*strips, strict=True):
                window = windows[:, : fresh.shape[1]]
                window[:2] = before
                activate(fresh, window[2:])
                before.copy_(window[-2:])
                for row, target in zip(window.flatten(2).unbind(1), mixed.flatten(2).unbind(1), strict=True):
                    torch.mm(time.into, row, out=target)

        result = x.new_empty(frames, height, width, filters) if residual is None else residual
        all_products = x.new_empty(time.span, bands.height, width * filters)
        sources = self._still.bordered(x, time.span, mix, bands)
        for images, target in zip(sources, result.view(frames, height, -1).split(bands.height, 1), strict=True):
            products = all_products[:, : target.shape[1]]
            for convolution, band, product in zip(convolutions, images, products, strict=True):
                convolution.convolve_band(band, product, bands, add=False)
            target.flatten(1).addmm_(time.back, products.flatten(1), beta=int(residual is not None))
        return result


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


class _PlainInTime:
    """A 2-D convolution of frames that are joined along the channels. For narrow layers, `conv3d` is slower."""

    def __init__(self, filters: Filters) -> None:
        self._slices, self._stride = len(filters.earlier) + 1, filters.time_stride
        self._convolve = _Plain(replace(filters, weight=torch.cat([*filters.earlier, filters.weight], 1)))

    def __call__(self, x: torch.Tensor, plus: torch.Tensor | None = None) -> torch.Tensor:
        return self._convolve(torch.cat(x.unfold(0, self._slices, self._stride).unbind(-1), -1), plus)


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

    def convolution_in_time(self, filters: Filters) -> Convolve:
        return _PlainInTime(filters)

    def activated_convolution_in_time(self, filters: Filters, still: ActivateAndConvolve) -> ContinueClip:
        if isinstance(still, Tiled):
            return TiledInTime(filters, still)
        return super().activated_convolution_in_time(filters, still)

    def attend(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        queries, keys, values = (x[:, None] for x in (queries, keys, values))  # the axis of heads
        return functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)[:, 0]
