"""The sizes of a sample's other views. Samples of one bucket can differ in them, and a batch must agree in all."""

import io
from collections import Counter

import numpy as np

from wdsprep.dataset.codecs.arrays import ArrayView, Member, npy_data_start, parse_npy_header
from wdsprep.dataset.columns import Column
from wdsprep.records import Size

NO_SIZE = 0, 0  # of a view that a sample lacks


def size_of(column: Column, member: Member) -> Size:
    """The width and height of the pixels that a member was made of."""
    if not len(member):
        return NO_SIZE
    if isinstance(member, ArrayView):
        member = member.header
    if not column.is_array:
        from PIL import Image

        return Image.open(io.BytesIO(member), formats=("PNG", "JPEG")).size
    _, shape = parse_npy_header(member[: npy_data_start(member)])
    cells, stride = dict(zip(column.axes, shape, strict=True)), column.settings["stride"]
    return cells["width"] * stride, cells["height"] * stride


def _names(sizes: np.ndarray) -> list[str]:
    """Each sample's sizes, as in `256x256 448x576`, from `[sample, view, side]`."""
    return [" ".join(f"{width}x{height}" for width, height in sample) for sample in sizes.tolist()]


def count_view_buckets(sizes: np.ndarray) -> dict[str, int]:
    """Samples by all their sizes. Empty if there is only the main view's."""
    if sizes.shape[1] <= 1:
        return {}
    return dict(sorted(Counter(_names(sizes)).items()))


def count_showings(sizes: np.ndarray, repeats: np.ndarray | None) -> dict[str, int]:
    """The samples' repeats, added up by all their sizes. Empty if no sample has any."""
    if repeats is None:
        return {}
    counts = Counter[str]()
    for name, count in zip(_names(sizes), repeats.tolist(), strict=True):
        counts[name] += count
    return dict(sorted(counts.items()))
