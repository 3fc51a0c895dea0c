"""The Loader's state, as the plain values that go into a checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset.migrations.states import STATE_VERSION, state_as_today
from wdsprep.errors import UsageError
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.schedule import Rule
from wdsprep.loader.order.shares import Leg, Place
from wdsprep.loader.rosters.packing import unpack
from wdsprep.loader.rosters.roster import Roster
from wdsprep.loader.rosters.versions import fingerprint, shards_after
from wdsprep.loader.stage import Stage

_START_ANEW = "start a new epoch with set_epoch instead"


class Terms(NamedTuple):
    """The Loader's arguments that must stay the same for a state to mean the same samples."""

    weights: list[float] | None
    paired: bool
    batch_size: int
    shuffle: bool
    seed: int
    every_sample: bool | None  # None takes a state with either value
    repeats: bool
    where: list[str]


def _describe(roster: Roster) -> list[Any]:
    subset, labels = ([list(pair) for pair in packed] for packed in (roster.packed_subset, roster.packed_labels))
    return [list(roster.bucketing.views), roster.census.digest, subset, labels, *roster.bucketing.lengths]


def to_state(
    terms: Terms, everything: Sequence[Roster], stage: Stage, place: Place, world_size: int, window: int
) -> dict[str, Any]:
    """`everything` has the partners too. `world_size` and `step` are the last leg, and `earlier` has those before."""
    *earlier, last = place.legs or [Leg(world_size, 0)]
    return {
        "version": STATE_VERSION,
        "dataset": "+".join(roster.fingerprint for roster in everything),
        "drops": [roster.drops for roster in everything],
        **terms._asdict(),
        "rule": stage.settings.rule.value,
        "same_draws": stage.settings.same_draws,
        "before": stage.settings.before,
        "rosters": [_describe(roster) for roster in stage.rosters],
        "window": window,
        "epoch": place.epoch,
        "world_size": last.world_size,
        "step": last.steps,
        "earlier": [list(leg) for leg in earlier],
    }


def _another(name: str, stored: Any, now: Any) -> UsageError:
    return UsageError(f"the state has another {name} (stored {stored}, now {now}); go back to it, or {_START_ANEW}")


def _check_datasets(everything: Sequence[Roster], state: Mapping[str, Any]) -> None:
    """Each must be the state's, or have come from it by changes in place."""
    found = [roster.fingerprint for roster in everything]
    for at, (roster, drops) in enumerate(zip(everything, state["drops"], strict=False)):
        if drops < roster.drops:
            found[at] = fingerprint(shards_after(roster.reader.manifest, drops))
    if state["dataset"] != "+".join(found):
        raise _another("dataset", state["dataset"], "+".join(found))
    for roster, drops in zip(everything, state["drops"], strict=True):
        if drops > roster.drops:
            raise UsageError(
                f"the state was saved after a drop that {roster.reader.url} has not had, so it may be an old copy; "
                f"name the dataset that was changed, or {_START_ANEW}"
            )


def _check_terms(terms: Terms, state: Mapping[str, Any]) -> None:
    for name, value in terms._asdict().items():
        is_free = name in ("every_sample", "repeats") and None in (value, state[name])
        if state[name] != value and not is_free:
            raise _another(name, state[name], value)


def _by_sizes(
    now: Roster, views: Sequence[str], lengths: Sequence[int], subset: Mapping[int, Any], drops: int
) -> Roster | None:
    """None if the sizes of one of those views are not known for all the samples."""
    manifest = now.reader.manifest
    known = [manifest.sized_views, *(gap.sizes for gaps in manifest.drops[drops:] for gap in gaps)]
    if not all(view in each for each in known for view in views):
        return None
    return Roster(now.reader, Bucketing.by(manifest, views, lengths), now.repeats, subset, drops)


def _roster_then(now: Roster, drops: int, described: Sequence[Any]) -> Roster:
    views, digest, packed_subset, labels, *lengths = described
    is_bucketed_alike = (tuple(views), tuple(lengths)) == (now.bucketing.views, now.bucketing.lengths)
    if is_bucketed_alike and (drops, packed_subset) == (now.drops, now.packed_subset):
        roster: Roster | None = now
        subset = now.subset
    else:
        subset = unpack(packed_subset, shards_after(now.reader.manifest, drops))
        roster = _by_sizes(now, views, lengths, subset, drops)
    if roster and digest in ("", roster.census.digest):
        return roster
    if labels:
        by_row = unpack(labels, shards_after(now.reader.manifest, drops))
        return Roster(now.reader, Bucketing(), now.repeats, subset, drops, by_row)
    raise UsageError(
        f"the state's batches were formed by the sizes of {' and '.join(views)}, and {now.reader.url} no longer has "
        f"those sizes; add that view again as it was, or {_START_ANEW}"
    )


def _restore(usual: Stage, state: Mapping[str, Any]) -> tuple[Stage, Place, int]:
    pairs = [*state["earlier"], (state["world_size"], state["step"])]
    place = Place(int(state["epoch"]), tuple(Leg(int(ranks), int(steps)) for ranks, steps in pairs if steps))
    window, before = int(state["window"]), int(state["before"])
    if min(place.epoch, before) < 0 or min([window, *(leg.world_size for leg in place.legs)]) < 1:
        raise ValueError("one of its numbers is out of range")
    changes: dict[str, Any] = {"rule": Rule(state["rule"]), "same_draws": bool(state["same_draws"]), "before": before}
    parts = zip(usual.rosters, state["drops"][: len(usual.rosters)], state["rosters"], strict=True)
    rosters = [_roster_then(*each) for each in parts]
    stage = Stage(rosters, usual.schedule.weights, dataclasses.replace(usual.settings, **changes))
    stage.schedule.untaken(place)
    return stage, place, window


def from_state(
    terms: Terms, everything: Sequence[Roster], usual: Stage, state: Mapping[str, Any]
) -> tuple[Stage, Place, int]:
    """As they were when it was saved, with the window. The default of that depends on the cache and the ranks."""
    if not isinstance(state, Mapping) or "dataset" not in state:
        raise UsageError("this is not a Loader's state; give load_state_dict just what the Loader's state_dict gave")
    try:
        state = state_as_today(state)
        if state["version"] > STATE_VERSION:
            raise UsageError("a newer wdsprep saved this state; upgrade to load it")
        _check_datasets(everything, state)
        _check_terms(terms, state)
        return _restore(usual, state)
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"the state is damaged ({error!r}); load it just as state_dict gave it") from None
