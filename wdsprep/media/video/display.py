"""From a decoded picture to what a player shows: upright, in square pixels, without combing, in sRGB."""

import gc
import struct
import threading
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from wdsprep.errors import Rejected
from wdsprep.media.images.color import to_srgb
from wdsprep.media.images.spec import WHITE, ImageSpec
from wdsprep.media.video import light
from wdsprep.media.video.frames import THUMBNAIL, Frame
from wdsprep.records import Size

Filter = tuple[str, str | None]  # one of FFmpeg's, and its arguments

_NO_MATRIX = 2, 3  # as ITU-T H.273 numbers them
_LARGEST_SD = 1279, 576
# Of an interlaced frame's two fields, which show two moments. The resize then gives it its full height again.
_ONE_FIELD: Filter = "field", "top"
_MOST_GRAPHS = 8
_QUARTER_TURNS = {  # by whether x and y run backwards afterwards
    (False, False): "cclock_flip",
    (True, False): "clock",
    (False, True): "cclock",
    (True, True): "clock_flip",
}


class _Converters(threading.local):
    """Setting one up for other sizes costs more than a conversion."""

    def __init__(self) -> None:
        self.for_pixels, self.for_thumbnails = VideoReformatter(), VideoReformatter()
        self.graphs: dict[tuple[Filter, ...], Any] = {}


_converters = _Converters()


def _turning(picture: Any) -> tuple[Filter, ...]:
    """The display matrix takes (x, y) to (ax + cy, bx + dy). Other angles go to the nearest quarter turn."""
    matrix = picture.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return ()
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) > abs(a):
        return (("transpose", _QUARTER_TURNS[c < 0, b < 0]),)
    flips = [name for name, factor in (("hflip", a), ("vflip", d)) if factor < 0]
    return tuple((name, None) for name in [*flips, "copy"]) if flips else ()  # vflip alone moves no pixel


@dataclass(frozen=True, slots=True)
class Display:
    """What holds for all frames of a video."""

    size: Size
    turning: tuple[Filter, ...]
    usual_matrix: Colorspace  # for frames that name none

    @classmethod
    def of(cls, picture: Any, pixel_aspect: Fraction | None) -> "Display":
        if picture.side_data.get("DOVI_METADATA") is not None and picture.colorspace not in (1, 9):
            raise Rejected("unreadable_video", "it is Dolby Vision without a standard picture; convert it to SDR first")
        width, height = picture.width, picture.height
        is_hd = width > _LARGEST_SD[0] or height > _LARGEST_SD[1]
        if pixel_aspect and pixel_aspect > 0:  # one side grows, so that no detail is lost
            width, height = max(width, round(width * pixel_aspect)), max(height, round(height / pixel_aspect))
        turning = _turning(picture)
        if turning and turning[0][0] == "transpose":
            width, height = height, width
        return cls((width, height), turning, Colorspace.ITU709 if is_hd else Colorspace.ITU601)


def _graph(chain: tuple[Filter, ...]) -> Any:
    """PyAV's graphs refer to themselves, so each would hold its frames until the garbage collector came by."""
    graphs = _converters.graphs
    if chain not in graphs:
        if len(graphs) == _MOST_GRAPHS:
            graphs.clear()
            gc.collect()
        graph = av.filter.Graph()
        graph.threads = 1
        graph.link_nodes(*(graph.add(*one) for one in chain)).configure()
        graphs[chain] = graph
    return graphs[chain]


def _filtered(picture: Any, filters: tuple[Filter, ...]) -> Any:
    """None of the filters remembers a frame."""
    source = (
        f"video_size={picture.width}x{picture.height}:pix_fmt={picture.format.name}:time_base=1/1000"
        f":colorspace={picture.colorspace}:range={picture.color_range}"
    )
    graph = _graph((("buffer", source), *filters, ("buffersink", None)))
    graph.vpush(picture)
    return graph.vpull()


class Shown(Frame):
    def __init__(self, time: float, picture: Any, display: Display) -> None:
        super().__init__(time, display.size)
        self._picture, self._display = picture, display

    def _has_alpha(self) -> bool:
        format = self._picture.format
        return format.has_palette or any(component.is_alpha for component in format.components)

    def _converted(self, converter: Any, picture: Any, format: str, size: Size, scaling: int) -> np.ndarray:
        matrix = self._display.usual_matrix if picture.colorspace in _NO_MATRIX else None
        converted = converter.reformat(picture, *size, format, src_colorspace=matrix, interpolation=scaling, threads=1)
        return converted.to_ndarray()

    def pixels(self, spec: ImageSpec, share: float) -> np.ndarray:
        try:
            return self._pixels(spec, share)
        except av.FFmpegError as error:
            raise self._unconvertible(error) from None

    def _pixels(self, spec: ImageSpec, share: float) -> np.ndarray:
        picture, converter = self._picture, _converters.for_pixels
        curve, primaries = picture.color_trc, picture.color_primaries
        if filters := (_ONE_FIELD,) * picture.interlaced_frame + self._display.turning:
            picture = _filtered(picture, filters)
        size = picture.width, picture.height
        if self._has_alpha():
            pixels = self._converted(converter, picture, "rgba", size, Interpolation.BICUBIC)
            return np.array(to_srgb(Image.fromarray(pixels), b"", None, spec.background))
        if curve in light.HDR_CURVES or (primaries in light.WIDE_PRIMARIES and spec.color == "srgb"):
            # This costs many times more for each pixel, so it is done on no more than are needed.
            width, height = (max(1, min(own, round(side * share))) for own, side in zip(size, self.size, strict=True))
            scaling = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
            return light.as_srgb(
                self._converted(converter, picture, "rgb48le", (width, height), scaling), curve, primaries
            )
        return self._converted(converter, picture, "rgb24", size, Interpolation.BICUBIC)

    def shrunk(self) -> np.ndarray:
        format = "rgba" if self._has_alpha() else "rgb24"
        scaling = Interpolation.AREA | Interpolation.FULL_CHR_H_INT
        try:
            pixels = self._converted(_converters.for_thumbnails, self._picture, format, THUMBNAIL, scaling)
        except av.FFmpegError as error:
            raise self._unconvertible(error) from None
        return np.array(to_srgb(Image.fromarray(pixels), b"", None, WHITE)) if format == "rgba" else pixels

    def _unconvertible(self, error: av.FFmpegError) -> Rejected:
        kind = f"{self._picture.format.name} with the colour matrix {self._picture.colorspace}"
        return Rejected("unreadable_video", f"its pixels, {kind}, cannot be made RGB: {error.strerror}")
