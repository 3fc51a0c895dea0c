"""`--dry-run`: a short trial in a temporary folder, and what it says about the whole job."""

import dataclasses
import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from wdsprep.dataset.codecs.arrays import as_members
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.shard import stored_size
from wdsprep.encoders.captioner.served import ServedCaptioner
from wdsprep.errors import SourceError
from wdsprep.jobs.job import check_timeouts
from wdsprep.pipeline.probe import probe_units
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Unit
from wdsprep.run import sizing
from wdsprep.run.device.engine import Engine, Flight
from wdsprep.run.drafting import Draft
from wdsprep.run.first_look import look_at_data, make_check
from wdsprep.run.foresight import list_changes
from wdsprep.run.job import EncodeJob
from wdsprep.run.reporting.summary import describe_column, describe_counts
from wdsprep.run.startup import Setup, start_first_rank
from wdsprep.sources import is_downloaded
from wdsprep.text import human_time

_TRIAL_ROWS = 64
_GPU_TRIAL_SECONDS = 2


def _shortened(unit: Unit) -> Unit:
    """Only the first rows of a unit that is downloaded whole."""
    if not (is_downloaded(unit) and unit.span):
        return unit
    span = unit.span[0], min(unit.span[1], unit.span[0] + _TRIAL_ROWS)
    return dataclasses.replace(unit, span=span, estimate=span[1] - span[0])


def _seconds_per_sample(engine: Engine, batches: Sequence[Batch]) -> float:
    """Sends the batches round for a while, overlapped as in a run."""
    start, samples, flying = time.perf_counter(), 0, deque[Flight]()
    for batch in itertools.cycle(batches):
        flying.append(engine.launch(batch))
        samples += len(batch.keys)
        if len(flying) > 1:
            engine.land(flying.popleft())
        if time.perf_counter() - start > _GPU_TRIAL_SECONDS:
            break
    engine.land(flying.pop())
    return (time.perf_counter() - start) / samples


class Estimate(NamedTuple):
    samples: int
    sample_bytes: float
    samples_per_second: float


def _measure(setup: Setup, plan: Plan, trial: list[Unit], units: list[Unit]) -> Estimate:
    """`trial` holds the `units`, some of them shortened."""
    work, engine = setup.work_for(plan), setup.models.engine
    start = time.perf_counter()
    batches = probe_units(trial, work, False, 2 * work.batch_size).batches
    reading, kept = time.perf_counter() - start, sum(len(batch.keys) for batch in batches)
    if not kept:
        raise SourceError("the trial found no sample to keep in the units that are left")

    size, start = 0, time.perf_counter()
    for batch in batches:
        members = batch.members | as_members(engine.encode(batch))
        size += sum(stored_size(members[column.member]) for column in plan.columns)
    encoding = time.perf_counter() - start
    if setup.hardware.kind.queues_work:  # there, that first turn only paid for plans and allocations
        encoding = kept * _seconds_per_sample(engine, batches)
    samples = sizing.likely_samples(plan, batches, trial, units)
    return Estimate(samples, size / kept, kept / max(encoding, reading / setup.workers))


def _report(job: EncodeJob, estimate: Estimate, device: str) -> None:
    (samples, each, rate), say = estimate, job.console.say
    say(sizing.describe_total(samples, each))
    say(f"About {human_time(samples / rate)} at {rate:,.1f} images/s on one {device}.")
    say("Nothing was written.")
    sizing.check_room(job.ledger.folder, samples * each, job.console)


def _left_after_listing(job: EncodeJob, setup: Setup, draft: Draft, old: Manifest) -> list[Unit]:
    """An update names its samples. Only the units that it does not read for that are estimated."""
    share = job.share(draft.plan)
    if draft.has_new_captions:
        look_at_data(setup, draft, [unit for unit in share if unit.access is not None], lambda line: None)
        draft.has_new_captions = False
    return list_changes(setup, draft, old, job.ledger.folder.location(""), share)


def dry_run(job: EncodeJob) -> None:
    check_timeouts()
    say = job.console.say
    with job.site.in_scratch() as site:
        context = dataclasses.replace(site.context, missing=site.context.missing or "drop")  # only to list it
        site = dataclasses.replace(site, context=context)
        if not (tried := job.to_try(site)):
            say("Nothing is left to do.")
            return
        draft = tried.draft(site)
        for line in draft.changes:
            say(line)
        units = [unit for unit in draft.pending(tried.share(draft.plan)) if unit.access is not None]
        sources, kinds = {u.source for u in draft.plan.units}, Counter(u.kind for u in draft.plan.units)
        say(f"Sources: {len(sources):,}. Units: {describe_counts(kinds)}; {len(units):,} to do.")
        old = job.ledger.manifest() if site.options.update and tried is job else None
        if not (units or old):
            return
        with start_first_rank(draft, site) as setup:
            if old and not (units := _left_after_listing(job, setup.reusing(job.stocks(draft)), draft, old)):
                say("Nothing was written.")
                return
            trial = list(map(_shortened, units))
            batches = look_at_data(setup, draft, trial, say)
            say("\n".join(["Columns:", *map(describe_column, draft.plan.columns)]))
            setup.models.load(make_check(setup, batches, units))  # with the race that the real job would run
            for name, spec in setup.work.captioners.items():
                if spec.served:
                    ServedCaptioner(f"captioners.{name}", job.recipe.captioners[name]).check()
                say(f"The time below is without the captioner {name}. To try that, encode with a small --limit.")
            estimate = _measure(setup, draft.plan, trial, units)
    _report(job, estimate, setup.hardware.name)
