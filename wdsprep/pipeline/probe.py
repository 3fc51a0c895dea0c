"""A look at the first samples, before a plan is frozen or a model is loaded."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from wdsprep.images.decode import pillow_settings
from wdsprep.pipeline.skips import is_hopeless, note_example
from wdsprep.pipeline.stages.read import Sightings
from wdsprep.pipeline.unit import run_unit
from wdsprep.pipeline.work import Work
from wdsprep.plugins import PluginError
from wdsprep.records import Batch, Begin, End, Task, Unit
from wdsprep.sources.base import Damage
from wdsprep.sources.kinds import source_of

SAMPLES = 3


def _only_looking(work: Work, samples: int) -> Work:
    context = work.context
    if context.damage:
        context = dataclasses.replace(context, damage=Damage.OVERLOOKED)
    return dataclasses.replace(work, context=context, batch_size=min(samples, work.batch_size))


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
        """Reads a unit until it has given `samples` or, unless `patient`, until too many are skipped."""
        batches, skipped_before = list[Batch](), self.skipped
        events = run_unit(Task(unit, samples), _only_looking(work, samples), self.seen, thorough)
        with pillow_settings(), contextlib.closing(events):
            for event in events:
                match event:
                    case Begin():
                        batches, self.skipped = [], skipped_before.copy()
                    case Batch():
                        self._note_skips(event)
                        if event.keys:
                            batches.append(event)
                        if not (batches or patient) and self._gives_up(work) and not self._may_yet_pair(unit):
                            break
                    case End(ends_job=True):
                        raise PluginError(event.error)
                    case End(error=""):
                        self.units += 1
                    case End():
                        self.failures[unit.label], batches, self.skipped = event.error, [], skipped_before
        self.batches += batches
        self.hopeless = not self.batches and self._gives_up(work)

    def _note_skips(self, batch: Batch) -> None:
        for skip in batch.skips:
            self.skipped[skip.reason] += 1
            note_example(self.examples, skip)

    def _gives_up(self, work: Work) -> bool:
        return is_hopeless(0, self.skipped, self.units, work.recipe.limits.skipped)

    def _may_yet_pair(self, unit: Unit) -> bool:
        """A streamed tar may hold all its captions first and its images after them."""
        ((commonest, _),) = self.skipped.most_common(1)
        return source_of(unit.kind).may_be_scattered and commonest in ("no_image", "no_caption")


def _candidates(units: Sequence[Unit], findings: Findings) -> Iterator[Unit]:
    """In order, but in growing strides once many have failed: with the network down, each takes long."""
    position = 0
    while position < len(units):
        yield units[position]
        position += 2 ** max(0, len(findings.failures) - 8)


def probe_units(units: Sequence[Unit], work: Work, thorough: bool, samples: int = SAMPLES) -> Findings:
    """Reads until a unit yields samples. `thorough` also makes sure whether the data has captions."""
    findings = Findings()
    for unit in _candidates(units, findings):
        findings.look(unit, work, thorough, samples)
        if findings.batches or findings.hopeless:
            break
    if thorough and findings.batches and not findings.seen.captions and not work.recipe.limit:
        for unit in {units[len(units) // 2], units[-1]} - {units[0]}:
            if not source_of(unit.kind).is_opened_to_list:
                Findings(seen=findings.seen).look(unit, work, False)
    return findings
