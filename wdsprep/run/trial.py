"""`--dry-run`: a short trial in a temporary folder, and what it says about the whole job."""

import dataclasses
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from wdsprep.dataset.codecs.arrays import as_members
from wdsprep.dataset.columns import TIME
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.shard import stored_size
from wdsprep.encoders.captioner.served import ServedCaptioner
from wdsprep.errors import SourceError
from wdsprep.jobs.job import check_timeouts
from wdsprep.pipeline.probe import probe_units
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Shape, Unit
from wdsprep.run import sizing
from wdsprep.run.clip_count import ClipCount, count_clips
from wdsprep.run.device.engine import Engine, Flight
from wdsprep.run.device.probes import probes_in_a_clip
from wdsprep.run.device.race import seconds_per_sample
from wdsprep.run.device.runner import Runner
from wdsprep.run.drafting import Draft
from wdsprep.run.first_look import look_at_data, make_check
from wdsprep.run.foresight import list_changes
from wdsprep.run.job import EncodeJob
from wdsprep.run.reporting.summary import describe_column, describe_counts
from wdsprep.run.startup import Setup, start_first_rank
from wdsprep.sources import is_downloaded
from wdsprep.text import human_rate, human_time

_TRIAL_ROWS = 64
_GPU_TRIAL_SECONDS = 2
_NOTHING_KEPT = "the trial found no sample to keep in the units that are left"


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
        raise SourceError(_NOTHING_KEPT)

    size, start = 0, time.perf_counter()
    for batch in batches:
        members = batch.members | as_members(engine.encode(batch))
        size += sum(stored_size(members[column.member]) for column in plan.columns)
    encoding = time.perf_counter() - start
    if setup.hardware.kind.queues_work:  # there, that first turn only paid for plans and allocations
        encoding = kept * _seconds_per_sample(engine, batches)
    samples = sizing.likely_samples(plan, batches, trial, units)
    return Estimate(samples, size / kept, kept / max(encoding, reading / setup.workers))


def _voxels(shapes: Counter[Shape]) -> float:
    return sum(math.prod(shape) * count for shape, count in shapes.items()) / shapes.total()


def _seconds_for_a_longest_clip(runner: Runner) -> float:
    """From the start of one, since a whole clip may take an hour on a CPU."""
    probe, view = runner.chooser.probes[0], runner.encoder.view
    assert view
    return seconds_per_sample(runner.model, probe) * probes_in_a_clip(probe, view)


def _measure_clips(setup: Setup, plan: Plan, batches: Sequence[Batch], clips: ClipCount) -> Estimate:
    """`batches` are the first few. What grows with a clip is scaled from them to the clips that were counted."""
    if not (batches and clips.buckets and plan.recipe.video):
        raise SourceError(_NOTHING_KEPT)
    engine, seen = setup.models.engine, Counter(batch.size for batch in batches for _ in batch.keys)
    of_clips = [runner for runner in engine.runners if runner.encoder.takes_clips]
    others = Engine([runner for runner in engine.runners if runner not in of_clips], engine.hardware)
    start = time.perf_counter()
    for batch in batches:
        others.encode(batch)
    seconds = (time.perf_counter() - start) / seen.total()
    share_of_longest = _voxels(clips.buckets) / (plan.recipe.video.longest * math.prod(plan.recipe.image.size))
    seconds += share_of_longest * sum(map(_seconds_for_a_longest_clip, of_clips))

    growing = [column for column in plan.columns if TIME in column.axes]
    size = sizing.sample_bytes(engine, growing, batches) * _voxels(clips.buckets) / _voxels(seen)
    size += sizing.sample_bytes(engine, [column for column in plan.columns if column not in growing], batches)
    reading = clips.seconds / clips.buckets.total() / setup.workers
    samples = round(clips.buckets.total() / max(clips.share, 1e-9))
    return Estimate(min(samples, plan.recipe.limit or samples), size, 1 / max(seconds, reading))


def _report(job: EncodeJob, estimate: Estimate, device: str) -> None:
    (samples, each, rate), say = estimate, job.console.say
    say(sizing.describe_total(samples, each))
    say(f"About {human_time(samples / rate)} at {human_rate(rate)} on one {device}.")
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
            clips = count_clips(setup.work_for(draft.plan), trial) if draft.plan.recipe.video else None
            if clips:
                say("\n".join(clips.lines()))
            setup.models.load(make_check(setup, batches, units))  # with the race that the real job would run
            for name, spec in setup.work.captioners.items():
                if spec.served:
                    ServedCaptioner(f"captioners.{name}", job.recipe.captioners[name]).check()
                say(f"The time below is without the captioner {name}. To try that, encode with a small --limit.")
            if clips:
                estimate = _measure_clips(setup, draft.plan, batches, clips)
            else:
                estimate = _measure(setup, draft.plan, trial, units)
    _report(job, estimate, setup.hardware.name)
