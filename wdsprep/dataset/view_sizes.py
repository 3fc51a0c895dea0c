"""The sizes of a sample's other views. Samples of one bucket can differ in them, and a batch must agree in all."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from wdsprep.dataset.codecs.arrays import ArrayView, Member, npy_data_start, parse_npy_header
from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.records import MAIN, Size

NO_SIZE = 0, 0  # of a view that a sample lacks


def sized_columns(columns: Iterable[Column]) -> list[Column]:
    """For each view but the main one whose size may vary, or that may be absent, a column that shows that size."""
    by_view: dict[str | None, Column] = {}
    for column in with_role(columns, Role.LATENT, Role.WEIGHTS, Role.IMAGE):
        if column.view != MAIN:
            by_view.setdefault(column.view, column)
    return [column for column in by_view.values() if column.optional or not column.is_array or None in column.shape]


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


def count_absent(columns: Iterable[Column], view_buckets: Iterable[Mapping[str, int]]) -> Counter[str]:
    """How many samples lack each view. `view_buckets` has each shard's."""
    views, counts = [str(column.view) for column in sized_columns(columns)], Counter[str]()
    for sizes, count in (item for shard in view_buckets for item in shard.items()):
        counts.update({view: count for view, size in zip(views, sizes.split()[1:], strict=True) if size == "0x0"})
    return counts
