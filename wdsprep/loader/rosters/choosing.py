"""Leaves out the samples that fail the Loader's conditions, or have no value in a column that it reads."""

from collections.abc import Collection, Sequence

import numpy as np

from wdsprep.dataset.reader import Reader
from wdsprep.errors import UsageError
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.rosters.indexes import with_indexes
from wdsprep.loader.rosters.roster import Roster


def _complete_rows(reader: Reader, names: Collection[str]) -> dict[int, np.ndarray]:
    """Of the shards in which a sample lacks one of these columns."""
    lacking = [number for number, shard in enumerate(reader.shards) if shard.missing.keys() & names]
    masks = {}
    for at in with_indexes(reader, lacking, names):
        shard = reader.shard(lacking[at])
        masks[lacking[at]] = np.all([shard.member_sizes(name) for name in shard.record.missing if name in names], 0)
    return masks


def _why_empty(reader: Reader, names: Collection[str], where: Sequence[str]) -> str:
    if lacking := [name for name in reader.manifest.missing if name in names]:
        chosen = " that meets the conditions" if where else ""
        return f"no sample of {reader.url}{chosen} has a value in {' and in '.join(lacking)}; leave it out of columns"
    return f"{reader.url} has no samples"


def _meeting_rows(reader: Reader, where: Sequence[str]) -> dict[int, np.ndarray]:
    """Of the shards in which a sample fails a condition."""
    from wdsprep.dataset.subsets import masks_where, why_none  # without conditions, the start need not load it

    masks = masks_where(reader, where)
    if not any(mask.any() for mask in masks):
        raise UsageError(
            f"no sample of {reader.url} meets where={list(where)}; in the first, {why_none(reader, where)}"
        )
    return {number: mask for number, mask in enumerate(masks) if not mask.all()}


def choose(reader: Reader, bucketing: Bucketing, repeats: bool, names: Collection[str], where: Sequence[str]) -> Roster:
    """`names` are the columns that are read."""
    masks = _meeting_rows(reader, where) if where else {}
    for number, is_complete in _complete_rows(reader, names).items():
        masks[number] = is_complete & masks.get(number, True)
    roster = Roster(reader, bucketing, repeats, {})
    if masks:
        roster = Roster(reader, bucketing, repeats, {x: roster.showings(x) * mask for x, mask in masks.items()})
    if not roster.census:
        raise UsageError(_why_empty(reader, names, where))
    return roster
