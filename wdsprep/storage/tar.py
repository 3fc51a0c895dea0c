"""Tar headers, written and read.

`tarfile` spends more time on a header than a fast GPU spends on an image, and takes an archive that is
cut between members or inside a header for a whole one.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from wdsprep.errors import SourceError

BLOCK = 512
END = bytes(2 * BLOCK)

_ZEROS = bytes(BLOCK)
_MAX_EXTENDED_HEADER = 2**20
_MAX_PADDING = 2**20 + len(END)  # as `tar -b 2048` writes it
_MODE_AND_OWNER = b"0000444\x000000000\x000000000\x00"
_TIME = b"00000000000\x00"
_REST = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_FIXED_SUM = sum(_MODE_AND_OWNER + _TIME + b" " * 8 + _REST)


class Zeroed(SourceError):
    """A download that reserved its space and never finished. The zeros may begin inside the last member."""


def header(name: bytes, size: int) -> bytes:
    """A ustar header for a plain file, with no owner and no time, so that equal samples give equal bytes."""
    digits = b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(digits))
    return b"".join((name.ljust(100, b"\0"), _MODE_AND_OWNER, digits, _TIME, checksum, _REST))


def padding(size: int) -> bytes:
    return _ZEROS[: -size % BLOCK]


class Entry(NamedTuple):
    name: str
    offset: int  # of the data
    size: int
    start: int  # of the first header that belongs to it
    link: str = ""
    symbolic: bool = False


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    if digits and not digits.isdigit():
        raise ValueError(digits)
    return int(digits or b"0", 8)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def is_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    try:
        stored = _number(block[148:156])
    except ValueError:
        return False
    # The low half of an Adler-32 is one plus the sum of the bytes, if there are at most 256 of them.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:BLOCK]) & 0xFFFF) - 2
    return stored == total - sum(block[148:156]) + 8 * ord(" ")


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, start = {}, 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if not space < end <= len(data):
            raise ValueError("bad record length")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        records[key], start = value, end
    return records


def entries(read_at: Callable[[int, int], bytes], start: int = 0, stop: int | None = None) -> Iterator[Entry]:
    """The files and links of a tar. `read_at(offset, size)` is only ever asked to move forward.

    Reads on after an end marker, since `cat a.tar b.tar` holds the samples of both.
    """
    at, ended, zeros = start, False, 0
    extended: dict[bytes, bytes] = {}
    while stop is None or at < stop:
        block = read_at(at, BLOCK)
        if not block.strip(b"\0") and (len(block) == BLOCK or ended):
            if len(block) < BLOCK:
                return
            at, ended, zeros = at + BLOCK, not extended, zeros + BLOCK
            if zeros > _MAX_PADDING:
                raise Zeroed(f"the tar holds only zeros from byte {at - zeros:,}, like an unfinished download")
            continue
        if len(block) < BLOCK:
            raise SourceError(f"the tar is cut off before byte {at + BLOCK:,}")
        if not is_header(block):
            if not at:
                raise SourceError("it is not a tar archive")
            raise SourceError(f"the tar is damaged at byte {at:,}")
        if not extended:
            start = at
        ended, zeros, kind = False, 0, block[156:157]
        try:
            size = _number(block[124:136])
            if kind in b"xLK":
                if size > _MAX_EXTENDED_HEADER:
                    raise ValueError("oversized header")
                data = read_at(at + BLOCK, size)
                if len(data) == size:  # else the next read reports the cut
                    extended[b""] = b""  # marks that an extended header was seen, even an empty one
                    if kind == b"x":
                        extended |= _pax_records(data)
                    elif kind == b"L":
                        extended[b"path"] = data
                    else:
                        extended[b"linkpath"] = data
                at += BLOCK + size + -size % BLOCK
                continue
            size = int(extended.get(b"size", size))
            if size < 0:
                raise ValueError("negative size")
        except ValueError:
            raise SourceError(f"the tar is damaged at byte {at:,}") from None
        if kind == b"S" or any(key.startswith(b"GNU.sparse") for key in extended):
            raise SourceError("the tar holds sparse files; pack it again without --sparse")
        path = _text(extended.get(b"path", block[:100]))
        if b"path" not in extended and block[257:263] == b"ustar\0" and block[345]:
            path = f"{_text(block[345:500])}/{path}"
        if kind in b"123456":
            size = 0
        if kind in b"12":
            link = _text(extended.get(b"linkpath", block[157:257]))
            yield Entry(path, at + BLOCK, 0, start, link or "?", kind == b"2")
        elif kind in b"0\x007" and not path.endswith("/"):
            yield Entry(path, at + BLOCK, size, start)
        at += BLOCK + size + -size % BLOCK
        extended = {}
