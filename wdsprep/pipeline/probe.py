"""A look at the first samples, before a plan is frozen or a model is loaded."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from wdsprep.images.decode import pillow_settings
from wdsprep.pipeline.stages import Sightings, run_unit
from wdsprep.pipeline.work import Work
from wdsprep.records import Batch, Begin, End, Task, Unit

SAMPLES = 3
# The user asked for these, so even a high rate says little, as long as something is kept.
_SELECTION = frozenset({"not_in_join", "filtered", "too_small", "aspect_ratio", "no_caption"})
_FIXES = {
    "no_image": "If the images have an unusual suffix, name it with --set source.image=SUFFIX",
    "no_caption": "Say where the captions are with --caption-col",
    "not_in_join": "Check --join-on and --set join.column",
    "missing_field": "Check the field's name in filter.where",
}


def is_hopeless(kept: int, skipped: Mapping[str, int], units: int, threshold: float) -> bool:
    """Whether so much has been skipped for one reason that the job must be broken."""
    read = kept + sum(skipped.values())
    if not skipped or threshold == 1:
        return False
    reason = max(skipped, key=skipped.__getitem__)
    if reason in _SELECTION:
        return not kept and (read >= 50_000 or (read >= 100 and units >= 3))
    return skipped[reason] >= threshold * read and (read >= 1000 or (read >= 100 and units >= 3))


def explain_skips(kept: int, skipped: Mapping[str, int], examples: Mapping[str, str], early: bool) -> str:
    if not skipped:
        return "the sources hold no samples"
    reason = max(skipped, key=skipped.__getitem__)
    read = kept + sum(skipped.values())
    example = f" (such as {examples[reason]})" if reason in examples else ""
    return (
        f"{skipped[reason]:,} of {'the first ' if early else ''}{read:,} samples are skipped as {reason}{example}. "
        + _FIXES.get(reason, "Check the sources and the recipe's filters")
        + (". To go on regardless, add --set limits.skipped=1" if early else "")
    )


@dataclass
class Findings:
    batches: list[Batch] = field(default_factory=list)
    seen: Sightings = field(default_factory=Sightings)
    skipped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    units: int = 0
    hopeless: bool = False

    def look(self, unit: Unit, work: Work, thorough: bool, samples: int = SAMPLES, patient: bool = False) -> None:
        batches, before = list[Batch](), self.skipped
        context = dataclasses.replace(work.context, looking=True)
        work = dataclasses.replace(work, context=context, batch_size=min(samples, work.batch_size))
        with pillow_settings(), contextlib.closing(run_unit(Task(unit, samples), work, self.seen, thorough)) as events:
            for event in events:
                if isinstance(event, Begin):
                    batches, self.skipped = [], before.copy()
                elif isinstance(event, Batch):
                    batches += [event] if event.keys else []
                    for skip in event.skips:
                        self.skipped[skip.reason] += 1
                        self.examples.setdefault(skip.reason, f"{skip.key}: {skip.detail}".rstrip(": "))
                    if not (batches or patient) and self._gives_up(work) and not _may_be_scattered(unit, self.skipped):
                        break
                elif isinstance(event, End):
                    if event.error:
                        self.failures[unit.label], batches, self.skipped = event.error, [], before
                    self.units += not event.error
        self.batches += batches
        self.hopeless = not self.batches and self._gives_up(work)

    def _gives_up(self, work: Work) -> bool:
        return is_hopeless(0, self.skipped, self.units, work.recipe.limits.skipped)


def _may_be_scattered(unit: Unit, skipped: Counter[str]) -> bool:
    """A streamed tar may hold all its captions first and its images after them."""
    return unit.kind == "tar" and skipped.most_common(1)[0][0] in ("no_image", "no_caption")


def _candidates(units: Sequence[Unit], probe: Findings) -> Iterator[Unit]:
    """In order, but in growing strides once many have failed: with the network down, each takes long."""
    position = 0
    while position < len(units):
        yield units[position]
        position += 2 ** max(0, len(probe.failures) - 8)


def probe_units(units: Sequence[Unit], work: Work, thorough: bool, samples: int = SAMPLES) -> Findings:
    """Reads until a unit yields samples. `thorough` also makes sure whether the data has captions."""
    probe = Findings()
    for unit in _candidates(units, probe):
        probe.look(unit, work, thorough, samples)
        if probe.batches or probe.hopeless:
            break
    if thorough and probe.batches and not probe.seen.captions and not work.recipe.limit:
        for unit in {units[len(units) // 2], units[-1]} - {units[0]}:
            if unit.kind == "tar":
                Findings(seen=probe.seen).look(unit, work, False)
    return probe
