"""The shapes of a sample's views. Samples of one bucket can differ in them, and a batch must agree in all.

An array of sizes is `[sample, view, side]`. Its sides are the width, the height and the frames, which are 1 in a still.
"""

import io
from collections import Counter
from collections.abc import Sequence

import numpy as np

from wdsprep.dataset.codecs.arrays import ArrayView, Member, npy_data_start, parse_npy_header
from wdsprep.dataset.columns import TIME, TIME_STRIDE, Column
from wdsprep.records import Shape, bucket_name, frames_in, shape_of

NO_SIZE = 0, 0  # of a view that a sample lacks
SIDES = ("width", "height", "frames")


def sides_of(shape: Sequence[int]) -> tuple[int, int, int]:
    """As an array of sizes has them."""
    return shape[0], shape[1], frames_in(shape)


def cells_of(column: Column, shape: Sequence[int]) -> dict[str, int]:
    """The sides, by axis, of a latent or of weights that are made of pixels of this shape."""
    stride = column.settings["stride"]
    cells = {"width": shape[0] // stride, "height": shape[1] // stride}
    if TIME in column.axes:
        cells[TIME] = 1 + (frames_in(shape) - 1) // column.settings[TIME_STRIDE]
    return cells


def size_of(column: Column, member: Member) -> Shape:
    """Of the pixels that a member was made of."""
    if not len(member):
        return NO_SIZE
    if isinstance(member, ArrayView):
        member = member.header
    if not column.is_array:
        from PIL import Image

        return Image.open(io.BytesIO(member), formats=("PNG", "JPEG")).size
    _, shape = parse_npy_header(member[: npy_data_start(member)])
    cells, stride = dict(zip(column.axes, shape, strict=True)), column.settings["stride"]
    frames = 1 + (cells[TIME] - 1) * column.settings[TIME_STRIDE] if TIME in cells else 1
    return shape_of((cells["width"] * stride, cells["height"] * stride), frames)


def _names(sizes: np.ndarray) -> list[str]:
    """Each sample's sizes, as in `256x256 448x576`."""
    return [" ".join(map(bucket_name, sample)) for sample in sizes.tolist()]


def count_buckets(sizes: np.ndarray) -> dict[str, int]:
    """Samples by the shape of their first view."""
    counts = Counter(map(tuple, sizes[:, :1].reshape(-1, len(SIDES)).tolist()))
    return {bucket_name(sides): count for sides, count in sorted(counts.items())}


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
