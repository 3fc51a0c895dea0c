"""Compressed streams, told by their first bytes."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from wdsprep.errors import Blame, Corrupt, NotDamage, SourceError, TransientError, UsageError, describe
from wdsprep.limits import Limits, exceeds
from wdsprep.storage import tar
from wdsprep.storage.liveness import beat

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def _open_zstd(stream: Any) -> Any:
    """Allows the largest window, as `zstd --long=31` writes it. By default the library refuses one over 128 MiB."""
    window = zstd.DecompressionParameter.window_log_max
    _, largest = window.bounds()
    return zstd.open(stream, options={window: largest})


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    # A zstd file may begin with any of 16 kinds of skippable frame, and one from pzstd always does.
    **{bytes([first]) + b"\x2a\x4d\x18": _open_zstd for first in range(0x50, 0x60)},
}


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_OPENERS)) and not tar.is_header(head)


class _Rewound(io.RawIOBase):
    """A stream whose first bytes have been looked at."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest, self.position = head, rest, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._head:
            data, self._head = self._head[: len(buffer)], self._head[len(buffer) :]
        else:
            data = self._rest.read1(len(buffer))  # type: ignore[attr-defined]
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


class Decompressed(io.RawIOBase):
    """A stream's plain content. Closing this leaves the stream open.

    The standard library does the unpacking. This adds what no library's `open` has: a limit on the size, and errors
    that tell a cut stream, whose beginning is sound, from a corrupt one.
    """

    def __init__(self, stream: BinaryIO, limits: Limits) -> None:
        head = stream.read(tar.BLOCK)
        self._raw, self._limits, self._count = _Rewound(head, stream), limits, 0
        self._compressed = is_compressed(head)
        self._plain: Any = self._raw
        if self._compressed:
            self._plain = next(open_ for magic, open_ in _OPENERS.items() if head.startswith(magic))(self._raw)

    @property
    def consumed(self) -> int:
        """Bytes taken from the stream."""
        return self._raw.position

    def check_rest(self) -> None:
        """Raises Corrupt if a checksum further on shows that what was read may be wrong."""
        try:
            while self._compressed and self.read(2**20):
                pass
        except SourceError as error:
            if isinstance(error, Corrupt):
                raise

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            # One step at a time, so that all that precedes a cut is still delivered.
            count = getattr(self._plain, "readinto1", self._plain.readinto)(buffer)
        except EOFError as error:
            raise SourceError(f"the compressed data is cut off ({describe(error)})") from None
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if str(error).startswith("Not a gzipped file"):  # all before it has passed its checksum
                raise SourceError("stray bytes follow the compressed data") from None
            if isinstance(error, zstd.ZstdError) and "Allocation error" in str(error):
                raise NotDamage("there is not enough memory for its zstd window", Blame.WORKER) from None
            if self._compressed and not getattr(error, "errno", None):
                raise Corrupt(f"the compressed data is damaged ({describe(error)})") from None
            raise TransientError(f"reading failed ({describe(error)})") from None
        beat()
        self._count += count
        if self._compressed and self._count > self._limits.decompressed_bytes:
            raise SourceError(exceeds("its decompressed size", self._limits, "decompressed_bytes"))
        return count


def read_whole(stream: BinaryIO, name: str, limits: Limits) -> bytes:
    """The plain content of a file that must fit into memory."""
    data = io.BufferedReader(Decompressed(stream, limits)).read(limits.member_bytes + 1)
    if len(data) > limits.member_bytes:
        raise UsageError(exceeds(name, limits, "member_bytes"))
    return data
