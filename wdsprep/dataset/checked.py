"""Every read of a tar, held against its index or its digest. Each function gives right bytes or raises Mismatch.

A `row` is a sample's row of `TarIndex.table`, and a `place` is where a member's fields begin in it.
"""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsprep.dataset.codecs.arrays import npy_data_start, parse_npy_header
from wdsprep.dataset.files import Mismatch, OpenFile
from wdsprep.dataset.index import length_in
from wdsprep.storage.tar import BLOCK

ONE_READ_BYTES = 2**15  # a sample's members are read together, with whatever lies between, if they span no more
_NPY_HEADER_BYTES = 512  # at most


def span_of(row: list[int], first: int, last: int) -> tuple[int, int]:
    """Where the members from one place to another begin and end, with their headers and padding."""
    stop = row[last] + row[last + 1]
    return row[first] - BLOCK, stop + -stop % BLOCK


def members_in(data: bytes, start: int, row: list[int], places: Sequence[int]) -> list[bytes]:
    """`data` is the part of the tar that begins at `start`."""
    view, members = memoryview(data), []
    for place in places:
        offset = row[place] - start
        stop = offset + row[place + 1]
        if xxh3_64_intdigest(view[offset - BLOCK : stop + -stop % BLOCK]) != row[place + 2]:
            raise Mismatch
        members.append(data[offset:stop])
    return members


def read_members(file: OpenFile, row: list[int], places: Sequence[int], first: int, last: int) -> list[bytes]:
    """`first` and `last` are the lowest and the highest of the places."""
    start, stop = span_of(row, first, last)
    if stop - start <= ONE_READ_BYTES or first == last:
        return members_in(file.pread(stop - start, start), start, row, places)
    return [read_members(file, row, (place,), place, place)[0] for place in places]


def peek_at_array(file: OpenFile, row: list[int], place: int) -> bytes:
    """An array's .npy header. It fits the member's size, but only `read_array` proves it."""
    data = file.pread(_NPY_HEADER_BYTES, row[place])
    header = data[: npy_data_start(data)]
    try:
        dtype, shape = parse_npy_header(header)
    except Exception:  # NumPy evaluates the header as a Python literal, which can fail in many ways
        raise Mismatch from None
    if len(header) + dtype.itemsize * math.prod(shape) != row[place + 1] or min(shape, default=0) < 0:
        raise Mismatch
    return header


def read_array(file: OpenFile, row: list[int], place: int, npy_header: bytes, array: np.ndarray) -> None:
    """Reads the values straight into `array`, which was made as `npy_header` says."""
    start, stop = span_of(row, place, place)
    parts = bytearray(BLOCK + len(npy_header)), array.data, bytearray(-row[place + 1] % BLOCK)
    is_whole = os.preadv(file.descriptor, parts, start) == stop - start
    checksum = xxh3_64()
    for part in parts:
        checksum.update(part)
    if not is_whole or checksum.intdigest() != row[place + 2] or parts[0][BLOCK:] != npy_header:
        raise Mismatch


def read_packed(file: OpenFile, spans: Sequence[tuple[int, int, int]]) -> list[bytes]:
    """Samples in tar form. Each span has a start, a length, and the XOR of the checksums of the members in it."""
    samples = []
    for start, length, expected in spans:
        data, at = file.pread(length, start), 0
        view = memoryview(data)
        while at < length:
            try:
                stop = at + length_in(data, at)
            except ValueError:
                raise Mismatch from None
            expected ^= xxh3_64_intdigest(view[at:stop])
            at = stop
        if expected or len(data) != length:
            raise Mismatch
        samples.append(data)
    return samples


def read_chunks(file: OpenFile, sha256: str) -> Iterator[bytes]:
    """The whole file. This alone raises only at its end."""
    digest = hashlib.sha256()
    for chunk in file.chunks():
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != sha256:
        raise Mismatch


def check_digest(file: OpenFile, sha256: str) -> None:
    for _ in read_chunks(file, sha256):
        pass
