"""What an epoch holds: how many batches, from which dataset and of which samples. Nothing here reads a shard."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from wdsprep.dataset.manifest import Manifest
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.mix import Mix, quotas
from wdsprep.loader.order.passes import Order, count_batches
from wdsprep.loader.order.shares import Place, Shares

# Each use of the seed has a number of its own. `Order` has 0, 1 and 2.
_DRAWS, _LATER_PASSES, _MIX = 3, 4, 5


@dataclasses.dataclass(frozen=True)
class Settings:
    batch_size: int
    shuffle: bool
    seed: int
    every_sample: bool


def _totals(shards: Sequence[Mapping[str, int]]) -> Counter[str]:
    totals = Counter[str]()
    for counts in shards:
        totals.update(counts)
    return totals


class EpochSchedule:
    def __init__(
        self,
        manifests: Sequence[Manifest],
        bucketings: Sequence[Bucketing],
        shares: Sequence[Fraction] | None,
        settings: Settings,
    ) -> None:
        self.settings, self.weights = settings, shares
        self.bucketings = bucketings
        self._counts = [  # by dataset, shard and bucket
            [bucketing.counts(shard) for shard in manifest.shards]
            for manifest, bucketing in zip(manifests, bucketings, strict=True)
        ]
        self._buckets = [_totals(shards) for shards in self._counts]
        self._showings = sum(each.total() for each in self._buckets)  # the samples, each as often as it repeats
        self.batches = [count_batches(each, settings.batch_size, settings.every_sample) for each in self._buckets]
        self._quotas = quotas(self.batches, shares)
        self._total = sum(self._quotas)
        digests = (hashlib.sha256("".join(x.sha256 for x in each.shards).encode()).hexdigest() for each in manifests)
        self.fingerprint = "+".join(digest[:16] for digest in digests)

    def _shuffling(self, *stream: int) -> tuple[int, ...] | None:
        if self.settings.shuffle:
            return self.settings.seed, *stream
        return None

    def mix(self, epoch: int) -> Mix:
        return Mix(self._quotas, self._shuffling(epoch, _MIX))

    def order(self, epoch: int, dataset: int, lap: int, window: int) -> Order:
        """`lap` counts the passes over a dataset within an epoch. Only a mix by weight has more than one."""
        seed = self._shuffling(epoch)
        if dataset or lap:
            seed = self._shuffling(epoch, _LATER_PASSES, dataset, lap)
        return Order(self._counts[dataset], self.settings.batch_size, window, seed, self.settings.every_sample)

    def draws_seed(self, epoch: int, number: int) -> tuple[int, ...]:
        return self.settings.seed, epoch, _DRAWS, number

    def steps(self, world_size: int) -> int:
        """Of a whole epoch."""
        return self.shares(Place(0), world_size).steps

    def shares(self, place: Place, world_size: int) -> Shares:
        """How these ranks share what other numbers of ranks have left of the epoch."""
        earlier, _ = place.split(world_size)
        if self.is_finished(Place(place.epoch, earlier)):  # its leftovers are not shared out again
            *before, last = earlier
            shares = Shares.after(before, self._total, last.world_size, self.settings.every_sample)
            shares.steps = 0
            return shares
        return Shares.after(earlier, self._total, world_size, self.settings.every_sample)

    def is_finished(self, place: Place) -> bool:
        if not place.legs:
            return False
        *earlier, last = place.legs
        return last.steps == Shares.after(earlier, self._total, last.world_size, self.settings.every_sample).steps

    def check(self, place: Place) -> None:
        """Raises ValueError if no training can have come to this place."""
        Shares.after(place.legs, self._total, 1, self.settings.every_sample)

    def leftovers(self, place: Place, world_size: int) -> int:
        if self.settings.every_sample:
            return 0
        batched = sum(self.batches) - self.shares(place, world_size).unshared
        return self._showings - batched * self.settings.batch_size

    def never_drawn(self, world_size: int) -> int:
        """How many samples come in no epoch at all."""
        size = self.settings.batch_size
        if self.settings.every_sample:
            return 0
        if self.settings.shuffle:
            return sum(count for each in self._buckets for count in each.values() if count < size)
        mix, taken = self.mix(0), self.steps(world_size) * world_size
        drawn = sum(min(batches, mix.given_before(taken, dataset)) for dataset, batches in enumerate(self.batches))
        return self._showings - drawn * size
