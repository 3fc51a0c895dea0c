"""Headers and pixels. The format is told from the content, never from a name."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from wdsprep.errors import Rejected, describe
from wdsprep.limits import Limits, exceeds
from wdsprep.media.images.color import profile_from_nclx, srgb_transform, to_srgb
from wdsprep.media.images.formats import open_image
from wdsprep.media.images.jpeg import whole_jpeg
from wdsprep.media.images.jpeg_header import plain_header
from wdsprep.media.images.spec import ImageSpec
from wdsprep.records import Size

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MOST_METADATA_BYTES = 64 * 2**20  # of one chunk of a PNG, unpacked; editors keep their whole history there


@dataclass(frozen=True, slots=True)
class Header:
    size: Size  # upright
    orientation: int
    jpeg: bool
    mode: str
    profile: bytes | None


@contextlib.contextmanager
def pillow_settings() -> Iterator[None]:
    """`limits.pixels` replaces Pillow's own limit, and a caller's leniency must not let half images in."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
    PngImagePlugin.MAX_TEXT_CHUNK = _MOST_METADATA_BYTES
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, PngImagePlugin.MAX_TEXT_CHUNK = before


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these upright itself
        return 1
    if image.format == "JXL" and not getattr(image, "jpeg", False):  # so does libjxl, unless it gives back a JPEG
        return 1
    try:
        # The base method, because PNG's own decodes the whole image to look for a late chunk.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(value) if value in _UPRIGHT else 1
    except Exception:  # broken metadata is no reason to lose the pixels
        return 1


def read_header(data: bytes, limits: Limits) -> Header:
    if plain := plain_header(data):
        size, mode, profile = plain
        if math.prod(size) <= limits.pixels:
            return Header(size, 1, True, mode, profile)
    return header_by_pillow(data, limits)


def header_by_pillow(data: bytes, limits: Limits) -> Header:
    if not data:
        raise Rejected("unreadable_image", "the file is empty")
    try:
        image = open_image(data)
    except Rejected:
        raise
    except Image.UnidentifiedImageError:
        raise Rejected("unreadable_image", f"no known image format starts with {data[:16]!r}") from None
    except Image.DecompressionBombError as error:
        raise Rejected("too_many_pixels", describe(error)) from None
    except Exception as error:  # Pillow's parsers raise nearly anything
        raise Rejected("unreadable_image", describe(error)) from None
    width, height = image.size
    if width * height > limits.pixels:
        raise Rejected("too_many_pixels", exceeds(f"{width}x{height}", limits, "pixels"))
    orientation = _orientation(image)
    size = (width, height)
    if orientation >= 5:  # a quarter turn
        size = (height, width)
    profile = image.info.get("icc_profile") or profile_from_nclx(image.info.get("nclx_profile"))
    return Header(
        size,
        orientation,
        image.format in ("JPEG", "MPO"),
        image.mode,
        profile if isinstance(profile, bytes) else None,
    )


def upright(pixels: np.ndarray, header: Header) -> np.ndarray:
    if header.orientation == 1:
        return pixels
    return np.array(Image.fromarray(pixels).transpose(_UPRIGHT[header.orientation]))


def _colors(header: Header) -> str:
    return "CMYK" if header.mode == "CMYK" else "RGB"


def _decode_jpeg(data: bytes, header: Header, shrink: float) -> np.ndarray | None:
    """None if libjpeg has anything to say against the file."""
    width, height = header.size
    if header.orientation >= 5:  # the file holds it a quarter turned
        width, height = height, width
    smallest = {}
    if shrink < 1:
        smallest = {"min_width": math.ceil(width * shrink), "min_height": math.ceil(height * shrink)}
    try:
        return simplejpeg.decode_jpeg(data, _colors(header), strict=True, **smallest)
    except ValueError:
        return None


@contextlib.contextmanager
def rejecting_faults() -> Iterator[None]:
    try:
        yield
    except (Rejected, MemoryError):
        raise
    except Exception as error:  # the decoders raise nearly anything
        raise Rejected("unreadable_image", describe(error)) from None


@dataclass(slots=True)
class Decoded:
    """A whole upright image. Converting its colours costs three times as much as decoding, so that may still be due."""

    pixels: np.ndarray  # uint8 [H, W, 3]
    header: Header
    transform: Any = None  # to sRGB
    is_converted: bool = False  # `pixels` have been through the file's colour profile already
    _regions: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)

    def region(self, box: Sequence[int] | None = None) -> np.ndarray:
        """In sRGB. `box` is in the pixels of the header's size."""
        box = tuple(box or (0, 0, *self.header.size))
        if box not in self._regions:
            self._regions[box] = self._converted(self._cut(*box))
        return self._regions[box]

    def _cut(self, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        x, y = (self.pixels.shape[1 - axis] / self.header.size[axis] for axis in (0, 1))  # below 1 only in a draft
        return self.pixels[round(top * y) : round(bottom * y), round(left * x) : round(right * x)]

    def _converted(self, pixels: np.ndarray) -> np.ndarray:
        if not self.transform:
            return pixels
        if self.header.mode == "L":
            pixels = pixels[..., 0]
        with rejecting_faults():
            return np.array(self.transform.apply(Image.fromarray(pixels)))


def decode_whole(data: bytes, header: Header, spec: ImageSpec, shrink: float = 1.0) -> Decoded:
    """A JPEG may come out as small as `shrink` times its size."""
    profile = transform = None
    is_converted = False
    if spec.color == "srgb":
        profile = header.profile
    with rejecting_faults():
        pixels = _decode_jpeg(data, header, shrink) if header.jpeg else None
        if header.jpeg and pixels is None:
            data = whole_jpeg(data, _colors(header))
        if pixels is not None and header.mode != "CMYK":
            if profile:
                transform = srgb_transform(profile, header.mode)
        else:
            pixels = np.array(to_srgb(open_image(data), data, profile, spec.background))
            is_converted = bool(profile)
        pixels = upright(pixels, header)
    if shrink >= 1 and pixels.shape[1::-1] != header.size:
        raise Rejected("unreadable_image", f"its header says {header.size}, its pixels {pixels.shape[1::-1]}")
    return Decoded(pixels, header, transform, is_converted)


def decode(data: bytes, header: Header, spec: ImageSpec) -> np.ndarray:
    """Upright sRGB, uint8 [H, W, 3]."""
    return decode_whole(data, header, spec).region()
