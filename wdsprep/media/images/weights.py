"""A loss mask, from a grey image or an alpha channel. Its values are weights, so no colour profile applies."""

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.media.images.color import to_8_bits
from wdsprep.media.images.decode import Header, decode, rejecting_faults, upright
from wdsprep.media.images.formats import open_image
from wdsprep.media.images.geometry import Crop
from wdsprep.media.images.resize import apply_crop
from wdsprep.media.images.spec import ImageSpec

_MOST_TINT = 8  # of 255, between the channels of a grey image that was compressed as a colour image


def _channels(data: bytes, header: Header) -> tuple[np.ndarray, np.ndarray | None]:
    """Upright: the colours, and the alpha channel if there is one."""
    if header.jpeg:  # Pillow would not notice missing pixels
        return decode(data, header, ImageSpec(color="ignore")), None
    with rejecting_faults():
        image = to_8_bits(open_image(data), data)
        pixels = upright(np.asarray(image.convert("RGBA")), header)
    return pixels[..., :3], pixels[..., 3] if image.has_transparency_data else None


def _mask(data: bytes, header: Header, alpha_only: bool) -> np.ndarray:
    colors, alpha = _channels(data, header)
    if alpha is not None and alpha.min() < 255:
        return alpha
    if not alpha_only and np.ptp(colors, axis=2).max() <= _MOST_TINT:
        grey = colors[..., 1]
        return grey * 255 if grey.max() == 1 else grey  # a mask of zeros and ones
    if alpha is None and not alpha_only:
        raise Rejected("bad_mask", "it is in colour; a mask is a grey image, or one with an alpha channel")
    return np.full(colors.shape[:2], 255, np.uint8)


def cut_mask(data: bytes, header: Header, crop: Crop, spec: ImageSpec, alpha_only: bool) -> np.ndarray:
    """uint8 [H, W] of the crop's size. With `alpha_only`, the image is a photo, and its grey values mean nothing."""
    left, top, right, bottom = crop.region
    return apply_crop(_mask(data, header, alpha_only)[top:bottom, left:right], crop, spec.resample, exact=True)


def as_weights(mask: np.ndarray, stride: int) -> np.ndarray:
    """float16 [1, h, w] in [0, 1]: the mean of each latent cell's pixels."""
    rows, columns = (side // stride for side in mask.shape)
    cells = mask.reshape(1, rows, stride, columns, stride)
    return (cells.mean((2, 4), np.float32) / 255).astype(np.float16)
