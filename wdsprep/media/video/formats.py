"""What a file's own structure says, before any decoder sees it: its format, and whether it is whole."""

import itertools
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from wdsprep.errors import Rejected
from wdsprep.limits import Limits, exceeds
from wdsprep.records import Size

ANIMATIONS = "gif", "webp"  # the other formats have the names of FFmpeg's demuxers

_FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"  # QuickTime needs no `ftyp`
_BRANDS_OF_STILLS = {b"mif1", b"mif2", b"msf1", b"miaf", b"avif", b"avis", b"heic", b"heix", b"crx "}
_SEGMENT = b"\x18\x53\x80\x67"
_UNKNOWN_RIFF_SIZES = 0, 2**32 - 1  # it was written to a pipe
_MOST_PARTS = 1_000_000  # boxes or chunks side by side; a longer walk is left to the decoder
_MOST_SOUNDS_IN_A_BYTE = 16


def cut_off(detail: str) -> Rejected:
    return Rejected("video_cut_off", detail)


def too_many_frames(limits: Limits) -> Rejected:
    return Rejected("too_many_frames", exceeds("the number of its frames", limits, "frames"))


def check_size(size: Size, limits: Limits) -> None:
    if size[0] * size[1] > limits.frame_pixels:
        raise Rejected("too_many_pixels", exceeds(f"a frame of {size[0]}x{size[1]}", limits, "frame_pixels"))


def _read(file: BinaryIO, place: int, count: int) -> bytes:
    file.seek(place)
    return file.read(count)


def format_of(file: BinaryIO) -> str | None:
    head = _read(file, 0, 64)
    if head[4:8] in _FIRST_BOXES:
        brands = {head[at : at + 4] for at in range(8, min(int.from_bytes(head[:4]), len(head)), 4)}
        return None if head[4:8] == b"ftyp" and brands & _BRANDS_OF_STILLS else "mov"
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    if head.startswith(b"RIFF"):
        return {b"AVI ": "avi", b"WEBP": "webp"}.get(head[8:12])
    return "gif" if head.startswith((b"GIF87a", b"GIF89a")) else None


def _check_end(stated: int, length: int) -> None:
    if stated > length:
        raise cut_off(f"it has {length:,} bytes, and its header promises at least {stated:,}")


def _boxes(file: BinaryIO, start: int, stop: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each box of an MP4, and where its content starts and stops."""
    for _ in range(_MOST_PARTS):
        if start + 8 > stop:
            return
        head = _read(file, start, 16)
        size, skipped = int.from_bytes(head[:4]), 8
        if size == 1:
            size, skipped = int.from_bytes(head[8:]), 16
        size = size or stop - start
        if size < skipped:
            return
        yield head[4:8], start + skipped, start + size
        start += size


def _inside(file: BinaryIO, start: int, stop: int, *path: bytes) -> Iterator[tuple[int, int]]:
    for name, begin, end in _boxes(file, start, stop):
        if name == path[0]:
            box = begin, min(end, stop)
            yield from _inside(file, *box, *path[1:]) if path[1:] else [box]


def _check_mov(file: BinaryIO, length: int, limits: Limits) -> None:
    names = []
    for name, start, stop in _boxes(file, 0, length):
        if name in (b"moov", b"moof", b"mdat"):  # cameras append data of their own, which is no box
            _check_end(stop, length)
            names.append(name)
        if name == b"moov":
            _check_counts(file, start, stop, length, limits)
    if b"moov" not in names:
        raise cut_off("it has no index (moov), which is often written last")
    if names[-1] == b"moof":
        raise cut_off("its last fragment has no data")


def _check_counts(file: BinaryIO, start: int, stop: int, length: int, limits: Limits) -> None:
    """FFmpeg builds an index of every stated sample as it opens a file, and four bytes can state billions."""
    for track in _inside(file, start, stop, b"trak", b"mdia"):
        is_sound = any(_read(file, at + 8, 4) == b"soun" for at, _ in _inside(file, *track, b"hdlr"))
        most = _MOST_SOUNDS_IN_A_BYTE * length if is_sound else limits.frames
        for at, _ in _inside(file, *track, b"minf", b"stbl", b"stsz"):
            if int.from_bytes(_read(file, at + 8, 4)) > most:
                raise too_many_frames(limits)


def _check_matroska(file: BinaryIO, length: int) -> None:
    head = _read(file, 0, 1024)
    place = head.find(_SEGMENT) + len(_SEGMENT)
    if not len(_SEGMENT) <= place < len(head):
        return
    width = 9 - head[place].bit_length()  # the leading zeros of a number give its width
    unknown = 2 ** (7 * width) - 1
    size = int.from_bytes(head[place : place + width]) & unknown
    if size != unknown:
        _check_end(place + width + size, length)


def _check_riff(file: BinaryIO, length: int) -> None:
    place = 0
    for _ in range(_MOST_PARTS):  # a long AVI is several such chunks
        head = _read(file, place, 8)
        size = int.from_bytes(head[4:], "little")
        if not head.startswith(b"RIFF") or size in _UNKNOWN_RIFF_SIZES:
            return
        _check_end(place + 8 + size, length)
        place += 8 + size + size % 2


def check_whole(file: BinaryIO, format: str, limits: Limits) -> None:
    """A GIF does not state its length, so `pictures_in` finds out."""
    length = file.seek(0, os.SEEK_END)
    name = "member_bytes" if format in ANIMATIONS else "video_bytes"  # Pillow holds a WebP in memory
    if length > getattr(limits, name):
        raise Rejected("too_large", exceeds(f"a video of {length:,} bytes", limits, name))
    if format == "mov":
        _check_mov(file, length, limits)
    elif format == "matroska":
        _check_matroska(file, length)
    elif format != "gif":
        _check_riff(file, length)


@dataclass(frozen=True, slots=True)
class Picture:
    """One frame of an animation, as its header states it."""

    milliseconds: int
    canvas: Size


def _exactly(file: BinaryIO, count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise cut_off("it ends in the middle of a frame")
    return data


def _skip_palette(file: BinaryIO, flags: int) -> None:
    if flags & 0x80:
        _exactly(file, 6 << (flags & 7))


def _skip_blocks(file: BinaryIO) -> bytes:
    """Gives the first of them."""
    first = b""
    while size := _exactly(file, 1)[0]:
        block = _exactly(file, size)
        first = first or block
    return first


def _gif_pictures(file: BinaryIO) -> Iterator[Picture]:
    file.seek(6)
    width, height, flags = struct.unpack("<HHB2x", _exactly(file, 7))
    _skip_palette(file, flags)
    delay = strays = 0
    while (kind := file.read(1)) not in (b";", b""):
        if kind == b"!":
            label, block = _exactly(file, 1), _skip_blocks(file)
            if label == b"\xf9":
                delay = 10 * int.from_bytes(block[1:3], "little")
        elif kind == b",":
            left, top, across, down, flags = struct.unpack("<4HB", _exactly(file, 9))
            yield Picture(delay, (max(width, left + across), max(height, top + down)))
            _skip_palette(file, flags)
            _exactly(file, 1)
            _skip_blocks(file)
            delay = 0
        elif kind != b"\0" or (strays := strays + 1) > _MOST_PARTS:  # some programs write a zero too many
            raise Rejected("damaged_video", f"no block of a GIF starts at byte {file.tell() - 1:,}")


def _webp_pictures(file: BinaryIO) -> Iterator[Picture]:
    head = _read(file, 0, 30)
    if head[12:16] != b"VP8X":
        return
    width, height = (int.from_bytes(head[at : at + 3], "little") + 1 for at in (24, 27))
    place, stop = 12, 8 + int.from_bytes(head[4:8], "little")
    while place < stop and (chunk := _read(file, place, 24))[:4].strip(b"\0"):
        if chunk.startswith(b"ANMF"):
            yield Picture(int.from_bytes(chunk[20:23], "little"), (width, height))
        size = int.from_bytes(chunk[4:8], "little")
        place += 8 + size + size % 2


def pictures_in(file: BinaryIO, format: str) -> Iterator[Picture]:
    return _gif_pictures(file) if format == "gif" else _webp_pictures(file)


def has_several_pictures(file: BinaryIO, format: str) -> bool:
    try:
        return len(list(itertools.islice(pictures_in(file, format), 2))) == 2
    except Rejected:  # it is left to the reader of stills to say what is wrong
        return False
