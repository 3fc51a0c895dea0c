"""Which samples an epoch still owes, when training has stopped in it."""

from collections.abc import Iterable

import numpy as np

from wdsprep.loader.order.schedule import EpochPlan, EpochSchedule
from wdsprep.loader.order.shares import Place


def _unseen(plan: EpochPlan, dataset: int, samples: int, taken: Iterable[range], window: int) -> np.ndarray:
    """That includes the samples that were to sit the epoch out."""
    owed, order = np.ones(samples, bool), plan.order(dataset, 0, window)
    for run in taken:
        for places in order.places_in(plan.numbers_in(dataset, run)):
            owed[places] = False
    return owed


def _still_to_come(plan: EpochPlan, dataset: int, samples: int, untaken: Iterable[range], window: int) -> np.ndarray:
    """A whole lap owes each sample once, so only the laps at the two ends of a run are looked into."""
    owed, laps = np.zeros(samples, np.int64), plan.laps[dataset]
    for numbers in filter(None, (plan.numbers_in(dataset, run) for run in untaken)):
        first, last = laps.lap_of(numbers.start), laps.lap_of(numbers[-1])
        owed += max(0, last - first - 1)
        for lap in {first, last}:
            order, start = plan.order(dataset, lap, window), laps.start_of(lap)
            for places in order.places_in(range(max(0, numbers.start - start), min(len(order), numbers.stop - start))):
                np.add.at(owed, places, 1)
    return owed


def owed_at(schedule: EpochSchedule, place: Place, window: int) -> list[np.ndarray]:
    """For each dataset, how often each place of its census is still to come."""
    if schedule.is_finished(place):
        return [np.zeros(len(census), bool) for census in schedule.censuses]
    plan, untaken, owed = schedule.plan(place, 1), schedule.untaken(place), []
    for dataset, census in enumerate(schedule.censuses):
        if plan.laps[dataset].count > 1:
            owed.append(_still_to_come(plan, dataset, len(census), untaken.runs, window))
        else:
            owed.append(_unseen(plan, dataset, len(census), untaken.gaps(plan.batches), window))
    return owed
