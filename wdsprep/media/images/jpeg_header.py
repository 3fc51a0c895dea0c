"""The header of an ordinary JPEG, which Pillow takes ten times as long to read."""

import struct

from wdsprep.records import Size

_START, _SCAN, _EXIF_OR_XMP, _PROFILE_OR_MPO = b"\xff\xd8", 0xDA, 0xE1, 0xE2
_FRAMES = (0xC0, 0xC1, 0xC2)
_SAY_NOTHING = frozenset({0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}) - {_EXIF_OR_XMP, _PROFILE_OR_MPO}
_WHOLE_PROFILE = b"ICC_PROFILE\0\x01\x01"  # the first of one part
_MODES = {(8, 1): "L", (8, 3): "RGB"}  # by bits and channels


def plain_header(file: bytes) -> tuple[Size, str, bytes | None] | None:
    """The size, the mode and the colour profile. None for any file that may have an orientation, or is unusual."""
    at, size, mode, profile = len(_START), (0, 0), None, None
    while file.startswith(_START) and at + 10 <= len(file) and file[at] == 0xFF:
        marker, end = file[at + 1], at + 2 + int.from_bytes(file[at + 2 : at + 4])
        if marker == _SCAN:
            return (size, mode, profile) if mode and all(size) else None
        if marker in _FRAMES and not mode:
            bits, height, width, channels = struct.unpack_from(">BHHB", file, at + 4)
            size, mode = (width, height), _MODES.get((bits, channels))
        elif marker == _PROFILE_OR_MPO and not profile and file.startswith(_WHOLE_PROFILE, at + 4):
            profile = file[at + 4 + len(_WHOLE_PROFILE) : end]
        elif marker not in _SAY_NOTHING:
            return None
        at = end
    return None
