"""Cuts a batch's clips in time where that is exact, and tells their frames and rates."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from wdsprep.dataset.codecs.arrays import from_npy
from wdsprep.dataset.codecs.members import Fetched, Members, UnreadArray
from wdsprep.dataset.columns import CUT_FROM, CUT_STEP, RECORD, TIME, TIME_STRIDE, Column
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.loader.order.lengths import cut_length
from wdsprep.records import CLIP, bucket_shape, frames_in

_USUAL_RATE = 25.0  # of LTX's pipelines. A still is told it where the clips have no common one


def _longest_clip(manifest: Manifest) -> int:
    return max(frames_in(bucket_shape(bucket)) for bucket in manifest.buckets)


def _check_exact(reader: Reader, columns: Sequence[Column], length: int) -> None:
    longest = _longest_clip(reader.manifest)
    good = set(range(1, longest))
    for column in columns:
        step = column.settings.get(CUT_STEP)
        good &= set(range(1 + column.settings[CUT_FROM] * step, longest, step)) if step else set()
    if length >= longest or length in good:
        return
    nearest = [cut_length(length, good), min(x for x in [*good, longest] if x > length)]
    raise UsageError(
        f"frames={length}: the start of a longer clip's latent in {reader.url} is not what its VAE gives for "
        f"a clip of that length; choose {' or '.join(str(x) for x in nearest if x != length)}"
    )


def check_lengths(readers: Sequence[Reader], names: Sequence[Collection[str]], lengths: Sequence[int]) -> None:
    """`names` has the columns that are read of each dataset."""
    if not lengths:
        return
    for reader, own in zip(readers, names, strict=True):
        if not reader.manifest.video:
            raise UsageError(f"frames cuts clips, and {reader.url} is a dataset of stills; leave frames out")
        columns = [reader.columns[name] for name in own if TIME in reader.columns[name].axes]
        if not columns:
            raise UsageError("frames cuts the columns that have an axis for time, so add latent to columns")
        for length in lengths:
            _check_exact(reader, columns, length)
    longest = max(_longest_clip(reader.manifest) for reader in readers)
    if lengths[-1] > longest:
        raise UsageError(f"frames={lengths[-1]}: no clip is that long, and none is padded; choose {longest} or fewer")


def _start_of(column: Column, shape: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    """The part of one sample's array that stays. It goes by the array's own length, since a control may be a still."""
    axis, stride = column.axes.index(TIME), column.settings[TIME_STRIDE]
    frames = cut_length(1 + (shape[axis] - 1) * stride, lengths)
    return tuple(slice(1 + (frames - 1) // stride if at == axis else side) for at, side in enumerate(shape))


def _cut_member(column: Column, member: Fetched, lengths: Sequence[int]) -> Fetched:
    if not member:
        return member
    stored = member if isinstance(member, UnreadArray) else from_npy(member)
    start = _start_of(column, stored.shape, lengths)
    shape = tuple(part.stop for part in start)
    if shape == stored.shape:
        return member

    def read_into(values: np.ndarray) -> None:
        whole = stored.read() if isinstance(stored, UnreadArray) else stored  # the checksum is of all of it
        values[...] = whole[start]

    return UnreadArray(stored.dtype, shape, read_into)


def cut_in_time(column: Column, members: Members, lengths: Sequence[int]) -> Members:
    """As they are stored, so that clips of several lengths can then be stacked."""
    if TIME not in column.axes:
        return members
    if isinstance(members, np.ndarray):
        return np.ascontiguousarray(members[:, *_start_of(column, members.shape[1:], lengths)])
    return [_cut_member(column, member, lengths) for member in members]


def add_timing(batch: dict[str, Any], manifest: Manifest, records: Sequence[Any], lengths: Sequence[int]) -> None:
    """`records` are the samples' members of that name. Those in the batch are told the new lengths too."""
    rate = (manifest.video or {}).get("fps")
    still = {"frames": 1, "fps": _USUAL_RATE if rate in (None, "native") else rate}
    clips = [json.loads(record).get(CLIP, still) for record in records]
    frames = [cut_length(clip["frames"], lengths) for clip in clips]
    batch["frames"], batch["fps"] = np.array(frames, np.int64), np.array([clip["fps"] for clip in clips], np.float32)
    for record, length in zip(batch.get(RECORD.name, ()), frames, strict=False):
        if CLIP in record:
            record[CLIP]["frames"] = length
