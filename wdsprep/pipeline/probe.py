"""A look at the first samples, before a plan is frozen or a model is loaded."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field

from wdsprep.errors import UsageError
from wdsprep.jobs.claims import Claims
from wdsprep.pipeline.dispatcher import Dispatcher
from wdsprep.pipeline.skips import is_hopeless, note_example
from wdsprep.pipeline.work import Work
from wdsprep.records import Batch, Begin, End, Event, Failure, Sightings, Task, Unit
from wdsprep.sources.base import Damage, source_of

SAMPLES = 3


def _only_looking(work: Work, samples: int) -> Work:
    context = work.context
    if context.damage:
        context = dataclasses.replace(context, damage=Damage.OVERLOOKED)
    return dataclasses.replace(work, context=context, batch_size=min(samples, work.batch_size), is_a_look=True)


def events_of(task: Task, work: Work) -> Generator[Event, None, None]:
    """From a worker, since a sample may crash whoever decodes it, and a source may stall whoever reads it."""
    dispatcher = Dispatcher(
        Claims(1), lambda number: task, work, workers=1, cores=1, share=False, warn=lambda text: None
    )
    with dispatcher.running():
        while not dispatcher.is_over:
            event = dispatcher.next_event(prefer=lambda unit: True)
            if isinstance(event, Batch) and event.keys:
                yield dataclasses.replace(event, tensors=dict(event.tensors))
                dispatcher.release(event)
            elif event:
                yield event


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
        events = events_of(Task(unit, samples, thorough=thorough), _only_looking(work, samples))
        with contextlib.closing(events):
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
                    case End(failure=None):
                        self.seen.add(event.seen)
                        self.units += 1
                    case End(failure=Failure(error=error)):
                        if event.ends_job:
                            raise UsageError(error)
                        self.seen.add(event.seen)
                        self.failures[unit.label], batches, self.skipped = error, [], skipped_before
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
