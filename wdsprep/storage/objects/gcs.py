"""Where Google Cloud Storage and its client, gcsfs, differ from the other stores."""

import base64
import logging
from collections.abc import Mapping
from typing import Any

PROTOCOLS = ("gs", "gcs")


def filesystem(**options: Any) -> Any:
    """gcsfs's plain class. Its default class also speaks gRPC, which hangs in a forked process."""
    from gcsfs.core import GCSFileSystem

    log = logging.getLogger("gcsfs")
    if not log.handlers:  # or else Python prints a traceback for each error, which gcsfs logs before it raises it
        log.addHandler(logging.NullHandler())
    return GCSFileSystem(**options)


def is_denial(error: Exception) -> bool:
    """gcsfs raises its own HttpError for 401, and a plain OSError for 403."""
    return getattr(error, "code", None) == 401 or str(error).startswith("Forbidden: ")


def is_object(info: Mapping[str, Any]) -> bool:
    return info.get("kind") == "storage#object" and bool(info.get("generation"))


def content_encoding(info: Mapping[str, Any]) -> str:
    """Empty for an object that is read as it is stored. Any other is listed with its compressed size."""
    encoding = info.get("contentEncoding") or ""
    if encoding.lower() == "identity":
        return ""
    return encoding


def _varint(number: int) -> bytes:
    """Seven bits to a byte, the lowest first, as Protocol Buffers store a number."""
    data = bytearray()
    while number >= 0x80:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def stamp(info: Mapping[str, Any]) -> str:
    """Stands for an object's generation, which changes with its bytes. Its etag also changes with its metadata.

    It is spelled as GCS spells the etag of a new object: the generation, and a metageneration of 1. The first release
    put etags into the digests of folders and joined tables, and this way those digests still hold.
    """
    fields = b"\x08" + _varint(int(info["generation"])) + b"\x10" + _varint(1)
    text = f"etag {base64.b64encode(fields).decode()}"
    if content_encoding(info):  # the first release cut such an object short, so its work must not be continued
        text += f", stored with Content-Encoding {content_encoding(info)}"
    return text
