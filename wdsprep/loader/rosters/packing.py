"""A small number for each sample of some shards, as plain values for a state."""

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from wdsprep.loader.rosters.versions import PastShard

Packed = list[list[Any]]  # pairs of a shard's number and a text


def _to_text(values: np.ndarray) -> str:
    """One plane of bits after another, and no more planes than the highest number needs."""
    planes = [np.packbits(values >> bit & 1).tobytes() for bit in range(int(values.max()).bit_length())]
    return base64.b64encode(zlib.compress(b"".join(planes), 1)).decode() if planes else ""


def _from_text(text: str, count: int) -> np.ndarray:
    if not text:
        return np.zeros(count, np.uint8)
    width, most_planes = -(-count // 8), 63
    data = zlib.decompressobj().decompress(base64.b64decode(text), most_planes * width)
    planes = np.unpackbits(np.frombuffer(data, np.uint8).reshape(-1, width), 1, count)
    values: np.ndarray = np.zeros(count, np.uint8 if len(planes) <= 8 else np.int64)
    for bit, plane in enumerate(planes):
        values |= plane.astype(values.dtype) << bit
    return values


def pack(by_shard: Mapping[int, np.ndarray]) -> Packed:
    return [[number, _to_text(by_shard[number])] for number in sorted(by_shard)]


def unpack(packed: Iterable[Sequence[Any]], shards: Sequence[PastShard]) -> dict[int, np.ndarray]:
    try:
        return {number: _from_text(text, shards[number].samples) for number, text in packed}
    except zlib.error as error:
        raise ValueError(error) from None
