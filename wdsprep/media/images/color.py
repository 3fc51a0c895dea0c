"""Any of Pillow's modes and any embedded profile, to 8-bit sRGB."""

import functools
import io
import struct
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageCms

from wdsprep.errors import Rejected
from wdsprep.media.images.spec import Background

_PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_SRGB_PRIMARIES, _HDR_CURVES = (0, 1, 2), (16, 18)  # as ITU-T H.273 numbers them; 0 and 2 state none
_CORNERS = ("red", "green", "blue", "white")
_D50 = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


@functools.lru_cache(maxsize=64)
def srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile changes nothing, as with sRGB's many variants, or cannot apply to `mode`."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _PROFILE_MODES.get(source.profile.xcolor_space.strip()) != mode:
            return None
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        levels = np.linspace(0, 255, 9).astype(np.uint8)
        cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
        if np.abs(np.asarray(transform.apply(Image.fromarray(cube)), int) - cube).max() <= 1:
            return None
    return transform


def _colorants(primaries: np.ndarray, white: np.ndarray) -> np.ndarray:
    """Red, green and blue as columns of XYZ under D50, as an ICC profile states them. The arguments are xy."""
    xyz = np.vstack([primaries, white])
    xyz = np.column_stack([xyz, 1 - xyz.sum(1)]) / xyz[:, 1:]
    to_xyz = xyz[:3].T * np.linalg.solve(xyz[:3].T, xyz[3])
    adaptation = np.linalg.inv(_BRADFORD) @ np.diag((_BRADFORD @ _D50) / (_BRADFORD @ xyz[3])) @ _BRADFORD
    return adaptation @ to_xyz


def profile_from_nclx(nclx: Mapping[str, float] | None) -> bytes | None:
    """A HEIC may state its primaries by number and carry no profile. This is sRGB's profile with those primaries."""
    if not nclx:
        return None
    if nclx["transfer_characteristics"] in _HDR_CURVES:
        raise Rejected("unreadable_image", "it is an HDR image (PQ or HLG); convert it to a standard range first")
    if nclx["color_primaries"] in _SRGB_PRIMARIES:
        return None
    *primaries, white = ([nclx[f"color_primary_{color}_{axis}"] for axis in "xy"] for color in _CORNERS)
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    profile[24:36] = bytes(12)  # the time of its making, which would defeat the cache of transforms
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _colorants(np.array(primaries), np.array(white)).T, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *np.rint(xyz * 2**16).astype(int))
    return bytes(profile)


def _deep_png(data: bytes) -> Image.Image:
    """A 16-bit RGB PNG with a transparent colour, which must be matched at full depth."""
    halves = []
    for raw_mode in ("RGB;16B", "RGB;16L"):  # Pillow keeps one byte of each value: the high, then the low
        image = Image.open(io.BytesIO(data), formats=["PNG"])
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        halves.append(np.asarray(image).astype(np.uint16))
    clear = ((halves[0] << 8 | halves[1]) == image.info["transparency"]).all(-1)
    return Image.fromarray(np.dstack([halves[0], np.where(clear, 0, 255)]).astype(np.uint8))


def to_8_bits(image: Image.Image, data: bytes) -> Image.Image:
    """Pillow's own conversion clips deep images, and compares a transparent colour at the wrong depth."""
    key = image.info.get("transparency")
    depth = data[24] if image.format == "PNG" else 8
    if image.mode == "RGB" and depth == 16 and key is not None:
        return _deep_png(data)
    if image.mode == "L" and depth < 8 and isinstance(key, int):
        grey = np.asarray(image)
        if key < 2**depth:  # Pillow has stretched the pixels to 8 bits, but not the key
            key = key * 255 // (2**depth - 1)
        return Image.fromarray(np.dstack([grey, np.where(grey == key, 0, 255).astype(np.uint8)]))
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= top):
        raise Rejected("unreadable_image", f"its {image.mode} values lie outside 0 to {top}")
    grey = np.rint(values * np.float32(255 / top)).astype(np.uint8)
    if key is not None:
        grey = np.dstack([grey, np.where(values == key, 0, 255).astype(np.uint8)])
    return Image.fromarray(grey)


def to_srgb(image: Image.Image, data: bytes, profile: bytes | None, background: Background) -> Image.Image:
    image, alpha = to_8_bits(image, data), None
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    mode = "RGB"
    if grey:
        mode = "L"
    elif image.mode == "CMYK":
        mode = "CMYK"
    if profile and (transform := srgb_transform(profile, mode)):
        image = transform.apply(image.convert(mode))
    else:
        image = image.convert("RGB")
    if alpha and background != "keep":
        return Image.composite(image, Image.new("RGB", image.size, background), alpha)
    return image
