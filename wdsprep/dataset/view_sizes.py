"""The sizes of a sample's other views. Samples of one bucket can differ in them, and a batch must agree in all."""

import io
from collections import Counter
from collections.abc import Iterable

import numpy as np

from wdsprep.dataset.codecs.arrays import ArrayView, Member, npy_data_start, parse_npy_header
from wdsprep.dataset.columns import Column, Role, with_role
from wdsprep.records import MAIN, Size


def sized_columns(columns: Iterable[Column]) -> list[Column]:
    """For each view but the main one whose size may vary, a column that shows that size."""
    by_view: dict[str | None, Column] = {}
    for column in with_role(columns, Role.LATENT, Role.WEIGHTS, Role.IMAGE):
        if column.view != MAIN:
            by_view.setdefault(column.view, column)
    return [column for column in by_view.values() if not column.is_array or None in column.shape]


def size_of(column: Column, member: Member) -> Size:
    """The width and height of the pixels that a member was made of."""
    if isinstance(member, ArrayView):
        member = member.header
    if not column.is_array:
        from PIL import Image

        return Image.open(io.BytesIO(member), formats=("PNG", "JPEG")).size
    _, shape = parse_npy_header(member[: npy_data_start(member)])
    cells, stride = dict(zip(column.axes, shape, strict=True)), column.settings["stride"]
    return cells["width"] * stride, cells["height"] * stride


def count_view_buckets(sizes: np.ndarray) -> dict[str, int]:
    """Samples by all their sizes, as in `256x256 448x576`. Empty if `[sample, view, side]` has only the main view."""
    if sizes.shape[1] <= 1:
        return {}
    counts = Counter(" ".join(f"{width}x{height}" for width, height in sample) for sample in sizes.tolist())
    return dict(sorted(counts.items()))
