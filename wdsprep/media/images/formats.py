"""The image formats that wdsprep opens. HEIC and JPEG XL need Pillow plug-ins, which come with an extra."""

import functools
import io
from collections.abc import Callable

from PIL import Image

from wdsprep.errors import Rejected, missing_extra

# Not all that Pillow knows: some of its plugins start other programs.
_BUILT_IN = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_JXL_STARTS = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")


@functools.cache
def _add_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False, decode_threads=1)


def _add_jxl() -> None:
    from pillow_jxl import JpegXLImagePlugin

    JpegXLImagePlugin.DECODE_THREADS = 0  # the workers are the parallelism


def _plugin_for(data: bytes) -> str | None:
    """Loads the plug-in that this file needs, and gives its format's name."""
    is_heif = data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[12:40]
    add: Callable[[], None]
    if is_heif:
        name, add, format, package = "HEIC", _add_heif, "HEIF", "pillow-heif"
    elif data.startswith(_JXL_STARTS):
        name, add, format, package = "JPEG XL", _add_jxl, "JXL", "pillow-jxl-plugin"
    else:
        return None
    try:
        add()
    except ImportError:
        raise Rejected("unreadable_image", str(missing_extra(f"a {name} image", package, "formats"))) from None
    return format


def open_image(data: bytes) -> Image.Image:
    plugin = _plugin_for(data)
    return Image.open(io.BytesIO(data), formats=[plugin] if plugin else _BUILT_IN)
