"""Decides whether a JPEG that libjpeg warns about still holds all its pixels.

libjpeg fills what is missing with grey, and in strict mode it stops at its first warning, however harmless. So the
harmless causes are taken out of a copy, and the copy is decoded strictly.
"""

import re
import string
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from wdsprep.errors import Rejected

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _COMMENT = 0xDA, 0xFE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = (0xC2, 0xCA)
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # a restart marker is part of a scan's data
# libjpeg's words for "I made up the pixels that I could not read".
_FILLER = ("premature end", "bad huffman code", "instead of rst", "bad arithmetic code")
_SPARE_BYTES = 4  # the last bytes of a scan may happen to look like text


class _Segment(NamedTuple):
    marker: int
    head: bytes  # from the marker on
    data: bytes  # of a scan
    end: int


def _segments(file: bytes) -> Iterator[_Segment]:
    """Up to the first end marker, or to the start of another picture. Stray bytes between them are left out."""
    at = len(_START)
    while (found := _MARKER.search(file, at)) and found[0] not in (_START, _END):
        start, marker = found.start(), found[0][1]
        at = head_end = start + 2 + max(2, int.from_bytes(file[start + 2 : start + 4]))
        if marker == _SCAN:
            following = _MARKER.search(file, head_end)
            at = following.start() if following else len(file)
        yield _Segment(marker, file[start:head_end], file[head_end:at], at)


def _plain_copy(segments: list[_Segment]) -> bytes:
    """With no metadata, and with the values that a sequential scan's header should have."""
    is_progressive = any(segment.marker in _PROGRESSIVE for segment in segments)
    parts = [_START]
    for marker, head, data, _ in segments:
        if marker == _SCAN and not is_progressive:
            parts += [head[:-3], bytes([0, 63, 0]), data]
        elif not (0xE0 <= marker <= 0xEF or marker == _COMMENT):
            parts += [head, data]
    return b"".join([*parts, _END])


def _has_every_scan(segments: list[_Segment]) -> bool:
    """A file that was cut between two scans decodes with no warning, but blurred or without its colours."""
    frames = [segment for segment in segments if segment.marker in _FRAMES]
    if not frames:
        return False
    lacking = {(component, frequency) for component in frames[0].head[10::3] for frequency in range(64)}
    for head in (segment.head for segment in segments if segment.marker == _SCAN):
        first, last, bits_to_come = 0, 63, 0
        if frames[0].marker in _PROGRESSIVE:
            first, last, bits_to_come = head[-3], head[-2], head[-1] & 15
        if not bits_to_come:
            lacking -= {(component, frequency) for component in head[5:-3:2] for frequency in range(first, last + 1)}
    return not lacking


def _without_trailer(scan: bytes) -> bytes:
    """Zeros and text would be decoded as pixels, so they must not stand in for data that is missing."""
    kept = scan.rstrip(b"\0")
    if kept.endswith(b"\xff"):  # within a scan, that byte is followed by a zero
        return scan[: len(kept) + 1]
    return kept[: len(kept.rstrip(string.printable.encode() + b"\0")) + _SPARE_BYTES]


def _first_warning(segments: list[_Segment], colors: str) -> str:
    try:
        simplejpeg.decode_jpeg(_plain_copy(segments), colors, strict=True, min_width=1, min_height=1)
    except ValueError as error:
        return str(error)
    return ""


def whole_jpeg(file: bytes, colors: str) -> bytes:
    """The file, with an end marker if it had none. Raises Rejected if it lacks pixels."""
    segments = list(_segments(file))
    if not segments:
        raise Rejected("unreadable_image", "it has no JPEG data")
    last = segments[-1]
    has_its_end = file.startswith(_END, last.end) or last.marker != _SCAN and _END in file[last.end :]
    if not has_its_end:
        segments[-1] = last._replace(data=_without_trailer(last.data))
        file = file[: last.end - len(last.data)] + segments[-1].data + _END
    warning = _first_warning(segments, colors)
    if any(words in warning.lower() for words in _FILLER):
        raise Rejected("unreadable_image", warning)
    if has_its_end:
        return file
    surplus = re.search(r"(\d+) extraneous bytes", warning)
    if not _has_every_scan(segments) or (surplus and int(surplus[1]) > _SPARE_BYTES):
        raise Rejected("unreadable_image", "it has no end marker, and may lack a part of its data")
    return file
