"""The Loader's state, as the plain values that go into a checkpoint."""

from collections.abc import Mapping
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.loader.order.bucketing import Bucketing
from wdsprep.loader.order.schedule import EpochSchedule
from wdsprep.loader.order.shares import Leg, Place

# A state leaves these out where they have these values.
_DEFAULTS: dict[str, Any] = {"weights": None, "every_sample": False, "repeats": True, "bucketing": None, "earlier": []}


def _fixed(schedule: EpochSchedule) -> dict[str, Any]:
    """What must stay the same for a state to mean the same batches."""
    settings, weights, bucketing = schedule.settings, None, None
    if schedule.weights:
        weights = [float(share) for share in schedule.weights]
    if any(each.views != Bucketing().views for each in schedule.bucketings):
        bucketing = " + ".join(f"by the sizes of [{', '.join(each.views)}]" for each in schedule.bucketings)
    return {
        "dataset": schedule.fingerprint,
        "weights": weights,
        "batch_size": settings.batch_size,
        "shuffle": settings.shuffle,
        "seed": settings.seed,
        "every_sample": settings.every_sample,
        "repeats": all(each.repeats for each in schedule.bucketings),
        "bucketing": bucketing,
    }


def to_state(schedule: EpochSchedule, place: Place, world_size: int, window: int) -> dict[str, Any]:
    """`world_size` and `step` are the last leg, and `earlier` has the legs before it."""
    *earlier, last = place.legs or [Leg(world_size, 0)]
    state = _fixed(schedule) | {"window": window, "epoch": place.epoch}
    state |= {"world_size": last.world_size, "step": last.steps, "earlier": [list(leg) for leg in earlier]}
    return {name: value for name, value in state.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}


def from_state(schedule: EpochSchedule, state: Mapping[str, Any]) -> tuple[Place, int]:
    """The place, and the window. The default of that depends on the cache and the ranks, which may differ now."""
    if not isinstance(state, Mapping) or "dataset" not in state:
        raise UsageError("this is not a Loader's state; give load_state_dict just what the Loader's state_dict gave")
    stored = _DEFAULTS | dict(state)
    for name, value in _fixed(schedule).items():
        if stored.get(name) != value:
            raise UsageError(
                f"the state has another {name} (stored {stored.get(name)}, now {value}); "
                "go back to it, or start a new epoch with set_epoch instead"
            )
    try:
        pairs = [*stored["earlier"], (stored["world_size"], stored["step"])]
        place = Place(int(stored["epoch"]), tuple(Leg(int(ranks), int(steps)) for ranks, steps in pairs if steps))
        window = int(stored["window"])
        if place.epoch < 0 or window < 1:
            raise ValueError("its epoch or window is out of range")
        schedule.check(place)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(f"the state is damaged ({error!r}); load it just as state_dict gave it") from None
    return place, window
