"""Undoes the Content-Encoding of a small download. A store such as S3 sends it even if it was asked not to.

urllib3 fails on a body that is not in the encoding that its header states, and accepts a gzip stream that is cut off.
"""

import contextlib
import gzip
import io
import zlib

from wdsprep.errors import Rejected, describe


def _gunzip(data: bytes, most: int) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)
    except (OSError, EOFError, zlib.error) as error:
        raise Rejected("download_failed", f"its gzip encoding is damaged ({describe(error)})") from None


def _inflate(data: bytes, most: int) -> bytes:
    """The standard asks for zlib's header, and some servers leave it out."""
    for window_bits in (zlib.MAX_WBITS, -zlib.MAX_WBITS):
        inflater = zlib.decompressobj(window_bits)
        with contextlib.suppress(zlib.error):
            plain = inflater.decompress(data, most)
            if inflater.eof or len(plain) == most:
                return plain
    return data


def decoded(data: bytes, header: str, most: int) -> bytes:
    """Unpacks at most `most` bytes. A body that is not in the encoding that its header states is left as it is."""
    for encoding in reversed(header.lower().replace(",", " ").split()):
        if len(data) >= most:
            break
        if encoding in ("gzip", "x-gzip"):
            data = _gunzip(data, most)
        elif encoding == "deflate":
            data = _inflate(data, most)
    return data
