"""Carries what an epoch still owes over from the dataset of a state to the dataset as it is now."""

from collections import defaultdict

import numpy as np

from wdsprep.loader.rosters.roster import Roster


def can_go_on(then: Roster, now: Roster) -> bool:
    """Whether the batches that were planned then can be given now. Samples that have come in since must wait."""
    if then.drops != now.drops or then.is_by_labels or not then.bucketing.serves(now.bucketing, now.reader.manifest):
        return False
    return not any(then.showings(number)[showings == 0].any() for number, showings in now.subset.items())


def _by_shard(roster: Roster, owed: np.ndarray) -> dict[int, dict[str, np.ndarray]]:
    """Cuts the numbers for a census's places into those of each shard and bucket."""
    census, by_shard = roster.census, defaultdict[int, dict[str, np.ndarray]](dict)
    entries = zip(census.shard.tolist(), census.bucket.tolist(), np.split(owed, census.places[1:-1]), strict=False)
    for shard, bucket, counts in entries:
        by_shard[shard][census.buckets[bucket]] = counts
    return by_shard


def _by_row(roster: Roster, number: int, owed: dict[str, np.ndarray]) -> np.ndarray:
    counts, rows = np.zeros(roster.shards[number].samples, np.int64), roster.rows(number)
    for bucket, own in owed.items():
        counts += np.bincount(rows[bucket], own, len(counts)).astype(np.int64)
    return counts.astype(np.min_scalar_type(counts.max()))


def remainder(then: Roster, owed: np.ndarray, now: Roster) -> Roster:
    """`owed` is by the places of the earlier census. Only the shards that were begun need their indexes."""
    by_shard, subset, begun = _by_shard(then, owed), dict[int, np.ndarray](), list[int]()
    for number, past in enumerate(then.shards):
        if past.number is None:
            continue
        if not any(own.any() for own in by_shard[number].values()):
            subset[past.number] = np.zeros(now.shards[past.number].samples, np.uint8)
        elif number in then.subset or not all((own == 1).all() for own in by_shard[number].values()):
            begun.append(number)
    for number in then.each(begun):
        past = then.shards[number]
        assert past.number is not None
        subset[past.number] = _by_row(then, number, by_shard[number])[past.kept]
    for number, allowed in now.subset.items():
        subset[number] = subset[number] * (allowed > 0) if number in subset else allowed
    return Roster(now.reader, now.bucketing, now.repeats, subset)
