"""empty-caption.npz, which holds each text column's unconditional input."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from typing import Any

from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Checksummed
from wdsprep.storage import Folder


def to_bytes(arrays: Mapping[str, Any]) -> bytes:
    import numpy as np  # a finished job's rerun must not wait for it

    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def from_bytes(data: bytes | None) -> dict[str, Any]:
    import numpy as np

    if not data:
        return {}
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def _is_sound(data: bytes) -> bool:
    """The file is a zip, which has a CRC for each array."""
    try:
        return zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    except Exception:  # damaged bytes can make a parser fail in any way
        return False


def store(folder: Folder, arrays: Mapping[str, Any]) -> None:
    """If another job was first, its file stands."""
    if arrays:
        folder.create(layout.EMPTY_CAPTION, to_bytes(arrays))


def entry_for(data: bytes) -> Checksummed:
    """For the manifest. A file that has been damaged since it was written gets a digest that nothing has."""
    return Checksummed(name=layout.EMPTY_CAPTION, sha256=hashlib.sha256(data).hexdigest() if _is_sound(data) else "")
