"""What an epoch's batches follow from."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction

from wdsprep.loader.order.owing import owed_at
from wdsprep.loader.order.schedule import EpochSchedule, Rule, Settings
from wdsprep.loader.order.shares import Place
from wdsprep.loader.rosters.remainder import can_go_on, remainder
from wdsprep.loader.rosters.roster import Roster
from wdsprep.loader.samples import Samples


class Stage:
    """A Loader has its usual stage, with which every epoch begins. A state may bring another for the rest of its own.

    That is the stage in which it was saved, if those batches can still be given. If not, as after a drop, the samples
    that the epoch still owes make a new stage.
    """

    def __init__(self, rosters: Sequence[Roster], weights: Sequence[Fraction] | None, settings: Settings) -> None:
        self.rosters, self.settings = rosters, settings
        self.samples = [Samples(roster) for roster in rosters]
        if settings.before:  # the samples that are owed have the shares already
            weights = None
        self.schedule = EpochSchedule([roster.census for roster in rosters], weights, settings)

    def _rest(self, place: Place, window: int, usual: "Stage") -> "Stage":
        """None of its samples comes more often than it is owed, but as a filler."""
        owed = owed_at(self.schedule, place, window)
        rosters = [remainder(*each) for each in zip(self.rosters, owed, usual.rosters, strict=True)]
        rule = Rule.FILL if self.settings.rule is Rule.FILL else Rule.TRIM
        before = self.settings.before + sum(leg.world_size * leg.steps for leg in place.legs)
        return Stage(rosters, None, dataclasses.replace(self.settings, rule=rule, before=before))

    def going_on(self, place: Place, window: int, usual: "Stage") -> tuple["Stage", Place]:
        """For the stage and the place of a state: where a Loader with that usual stage goes on."""
        if all(map(can_go_on, self.rosters, usual.rosters)):
            return self, place
        if not place.legs and not self.settings.before:
            return usual, place
        return self._rest(place, window, usual), Place(place.epoch)
