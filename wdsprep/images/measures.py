"""A few numbers about a whole image, by which `remix` filters and finds duplicates."""

import hashlib
from typing import Any

from wdsprep.images.decode import Decoded


def measure(data: bytes, decoded: Decoded) -> dict[str, Any]:
    """`data` is the image's file."""
    return {"sha256": hashlib.sha256(data).hexdigest()}
