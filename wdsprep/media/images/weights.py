"""A loss mask: grey, one colour on black, or an alpha channel. Its values are weights, so no colour profile applies."""

import numpy as np

from wdsprep.errors import Rejected
from wdsprep.media.images.color import to_8_bits
from wdsprep.media.images.decode import Header, decode, rejecting_faults, upright
from wdsprep.media.images.formats import open_image
from wdsprep.media.images.geometry import Crop
from wdsprep.media.images.resize import apply_crop
from wdsprep.media.images.spec import ImageSpec
from wdsprep.records import Size

_MOST_TINT = 8  # of 255, between the channels of a grey image that was compressed as a colour image
_MOST_OTHER_HUES = 0.1  # of a coloured mask's brightness. Compression leaves some along its edges.
_NEARLY = 8  # of 255: so close to 0 is black, and so close to 255 is opaque
_MOST_STRAY_PIXELS = 0.01  # the share of a drawn mask that an editor may have left transparent
_LEAST_FLAT_PIXELS = 0.9  # the share of a drawn mask that is black or at its brightest


def _channels(data: bytes, header: Header) -> tuple[np.ndarray, np.ndarray | None]:
    """Upright: the colours, and the alpha channel if there is one."""
    if header.jpeg:  # Pillow would not notice missing pixels
        return decode(data, header, ImageSpec(color="ignore")), None
    with rejecting_faults():
        image = to_8_bits(open_image(data), data)
        pixels = upright(np.asarray(image.convert("RGBA")), header)
    return pixels[..., :3], pixels[..., 3] if image.has_transparency_data else None


def _brightness(colors: np.ndarray) -> np.ndarray | None:
    """Of a picture that is grey, or has one colour on black. None for any other."""
    if np.ptp(colors, axis=2).max() <= _MOST_TINT:
        grey = colors[..., 1]
        return grey * 255 if grey.max() == 1 else grey  # a mask of zeros and ones
    totals = colors.sum((0, 1), np.float64)
    brightness, hue = colors[..., totals.argmax()], (totals / totals.max()).astype(np.float32)
    if np.abs(colors - brightness[..., None] * hue).sum() > _MOST_OTHER_HUES * totals.sum():
        return None
    # A colour only marks the place, so the dark red of a label map counts in full too.
    return (brightness.astype(np.uint16) * 255 // brightness.max()).astype(np.uint8)


def _is_stray(alpha: np.ndarray, brightness: np.ndarray | None) -> bool:
    """Whether a mask's alpha channel means nothing: it is opaque, or has a few holes in a black and white drawing."""
    is_opaque = alpha >= 255 - _NEARLY
    if is_opaque.all():
        return True
    if brightness is None or 1 - is_opaque.mean() > _MOST_STRAY_PIXELS:
        return False
    visible = brightness[is_opaque]
    is_black, is_brightest = visible <= _NEARLY, visible >= int(visible.max()) - _NEARLY
    return bool(0 < is_black.mean() < 1 and np.mean(is_black | is_brightest) >= _LEAST_FLAT_PIXELS)


def mask_of_file(data: bytes, header: Header) -> np.ndarray:
    """uint8 [H, W]. Raises Rejected."""
    colors, alpha = _channels(data, header)
    brightness = _brightness(colors)
    if alpha is not None and not _is_stray(alpha, brightness):
        return alpha
    if brightness is None:
        raise Rejected("bad_mask", "it has several colours; a mask is grey, one colour on black, or an alpha channel")
    return brightness


def mask_of_frames(frames: np.ndarray) -> np.ndarray:
    """uint8 [T, H, W] from a mask video's [T, H, W, 3]. Raises Rejected."""
    if frames.max() <= _NEARLY:  # what compression leaves on black is no mask of zeros and ones
        return np.zeros(frames.shape[:3], np.uint8)
    brightness = _brightness(frames.reshape(-1, *frames.shape[2:]))
    if brightness is None:
        raise Rejected("bad_mask", "it has several colours; a mask video is grey, or one colour on black")
    return brightness.reshape(frames.shape[:3])


def full_mask(size: Size) -> np.ndarray:
    return np.full(size[::-1], 255, np.uint8)


def mask_of_photo(data: bytes, header: Header) -> np.ndarray:
    """Its alpha channel. Its grey values mean nothing."""
    _, alpha = _channels(data, header)
    return full_mask(header.size) if alpha is None else alpha


def cut_mask(mask: np.ndarray, crop: Crop, spec: ImageSpec) -> np.ndarray:
    """uint8 [H, W] of the crop's size."""
    left, top, right, bottom = crop.region
    return apply_crop(mask[top:bottom, left:right], crop, spec.resample, exact=True)


def as_weights(mask: np.ndarray, stride: int, time_stride: int = 1) -> np.ndarray:
    """float16 [1, h, w] in [0, 1]: the mean of each latent cell's pixels. A clip's [T, H, W] gives [1, t, h, w]."""
    *time, height, width = mask.shape
    cells = mask.reshape(1, *time, height // stride, stride, width // stride, stride).mean((-3, -1), np.float32)
    if time:  # the first frame has a cell of its own
        later = cells[:, 1:].reshape(1, -1, time_stride, *cells.shape[2:]).mean(2)
        cells = np.concatenate([cells[:, :1], later], 1)
    return (cells / 255).astype(np.float16)
