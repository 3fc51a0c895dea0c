"""What an epoch holds: how many batches, from which dataset and of which samples."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from wdsprep.loader.order.census import Census
from wdsprep.loader.order.laps import EqualLaps, FairLaps, Laps
from wdsprep.loader.order.mix import Mix, epoch_length, quotas
from wdsprep.loader.order.passes import Arcs, Order, count_batches
from wdsprep.loader.order.rota import Rota, claims_of
from wdsprep.loader.order.shares import Place, Runs, Shares

# Each use of the seed has a number of its own. `Order` has 0, 1 and 2.
_DRAWS, _LATER_PASSES, _MIX, _ROTA, _OTHER_DRAWS = 3, 4, 5, 6, 7


class Rule(enum.StrEnum):
    """What becomes of the samples that fill no batch, or no step of all ranks."""

    FAIR = "fair"  # they take turns over the epochs, as rota.py says
    FILL = "fill"  # fillers make their batches and steps whole
    TRIM = "trim"  # they sit the epoch out


@dataclasses.dataclass(frozen=True)
class Settings:
    batch_size: int
    shuffle: bool
    seed: int
    rule: Rule
    same_draws: bool = False  # in every epoch
    before: int = 0  # the batches that the epoch gave before the data changed, if this is the rest of it

    def shuffling(self, *stream: int) -> tuple[int, ...] | None:
        return (self.seed, *stream) if self.shuffle else None

    def draws_seed(self, epoch: int, number: int, partner: int = 0) -> tuple[int, ...]:
        if self.same_draws:
            epoch = 0
        if self.before or partner:
            return self.seed, epoch, _OTHER_DRAWS, self.before, partner, number
        return self.seed, epoch, _DRAWS, number


class EpochPlan:
    """One epoch's batches. Their numbers do not say which rank takes them."""

    def __init__(self, settings: Settings, epoch: int, laps: Sequence[Laps]) -> None:
        self.settings, self.epoch, self.laps = settings, epoch, laps
        self.batches = sum(each.batches for each in laps)
        self.mix = Mix([each.batches for each in laps], settings.shuffling(epoch, _MIX))

    def order(self, dataset: int, lap: int, window: int) -> Order:
        seed = self.settings.shuffling(self.epoch)
        if dataset or lap:
            seed = self.settings.shuffling(self.epoch, _LATER_PASSES, dataset, lap)
        return self.laps[dataset].order(lap, window, seed)

    def numbers_in(self, dataset: int, run: range) -> range:
        """Which of a dataset's batches lie in that run of the epoch's."""
        if len(self.laps) == 1:
            return run
        return range(self.mix.given_before(run.start, dataset), self.mix.given_before(run.stop, dataset))


class EpochSchedule:
    def __init__(self, censuses: Sequence[Census], weights: Sequence[Fraction] | None, settings: Settings) -> None:
        self.censuses, self.weights, self.settings = censuses, weights, settings
        self._fills = settings.rule is Rule.FILL
        self.pass_lengths = [int(count_batches(x, settings.batch_size, self._fills).sum()) for x in censuses]
        self._rotas: dict[int, tuple[Rota, list[int]]] = {}  # by the number of ranks, with each dataset's laps
        self._steps: dict[int, int] = {}  # by the number of ranks
        self._last_plan: dict[tuple[int, int], EpochPlan] = {}

    def _make_rota(self, world_size: int) -> tuple[Rota, list[int]]:
        """The epoch has as many whole steps as its samples would fill if they had one size, and at least one."""
        size = self.settings.batch_size
        claims = [claims_of(census.totals, size).tolist() for census in self.censuses]
        passes = [Fraction(sum(own), size) for own in claims]
        shares = self.weights or [each / sum(passes) for each in passes]
        batches = max(1, epoch_length(passes, shares) // world_size) * world_size
        laps = [batches * share / each for share, each in zip(shares, passes, strict=True)]
        rates = [count * Fraction(claim, size) for count, own in zip(laps, claims, strict=True) for claim in own]
        totals = np.concatenate([census.totals for census in self.censuses])
        return Rota(totals, rates, size, (self.settings.seed, 0, _ROTA)), list(map(math.ceil, laps))

    def _fair_laps(self, epoch: int, world_size: int) -> Iterator[Laps]:
        if world_size not in self._rotas:
            self._rotas[world_size] = self._make_rota(world_size)
        rota, counts = self._rotas[world_size]
        starts, batches = rota.arcs(epoch)
        bounds = itertools.pairwise(itertools.accumulate((len(x.buckets) for x in self.censuses), initial=0))
        for census, count, (low, high) in zip(self.censuses, counts, bounds, strict=True):
            yield FairLaps(census, self.settings.batch_size, Arcs(starts[low:high], batches[low:high]), count)

    def _equal_laps(self) -> Iterator[Laps]:
        for census, batches in zip(self.censuses, quotas(self.pass_lengths, self.weights), strict=True):
            yield EqualLaps(census, self.settings.batch_size, self._fills, batches)

    def plan(self, place: Place, world_size: int) -> EpochPlan:
        """The ranks that began the epoch decide its length."""
        key = place.epoch, place.legs[0].world_size if place.legs else world_size
        if key not in self._last_plan:
            laps = self._fair_laps(*key) if self.settings.rule is Rule.FAIR else self._equal_laps()
            self._last_plan = {key: EpochPlan(self.settings, place.epoch, list(laps))}
        return self._last_plan[key]

    def steps(self, world_size: int) -> int:
        """Of a whole epoch."""
        if world_size not in self._steps:
            self._steps[world_size] = self.shares(Place(0), world_size).steps
        return self._steps[world_size]

    def shares(self, place: Place, world_size: int) -> Shares:
        """How these ranks share what other numbers of ranks have left of the epoch."""
        earlier, _ = place.split(world_size)
        batches = self.plan(place, world_size).batches
        if earlier and self.is_finished(Place(place.epoch, earlier)):  # its leftovers are not shared out again
            *before, last = earlier
            shares = Shares.after(before, batches, last.world_size, self._fills)
            shares.steps = 0
            return shares
        return Shares.after(earlier, batches, world_size, self._fills)

    def is_finished(self, place: Place) -> bool:
        if not place.legs:
            return not any(self.censuses)
        *earlier, last = place.legs
        return last.steps == Shares.after(earlier, self.plan(place, 1).batches, last.world_size, self._fills).steps

    def untaken(self, place: Place) -> Runs:
        """The batches that no rank has had. Raises ValueError if no training can have come to this place."""
        return Shares.after(place.legs, self.plan(place, 1).batches, 1, self._fills).batches

    def leftovers(self, place: Place, world_size: int) -> int:
        unshared = self.shares(place, world_size).unshared * self.settings.batch_size
        return unshared + sum(laps.sitting_out for laps in self.plan(place, world_size).laps)
