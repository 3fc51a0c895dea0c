"""`--dry-run`: a short trial in a temporary folder, and what it says about the whole job."""

import contextlib
import dataclasses
import itertools
import math
import shutil
import tempfile
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

from wdsprep.errors import SourceError
from wdsprep.format.arrays import as_members
from wdsprep.format.shard import stored_size
from wdsprep.pipeline.probe import probe_units
from wdsprep.plan.ledger import Ledger
from wdsprep.records import Batch, Unit
from wdsprep.run.device.engine import Engine, Flight
from wdsprep.run.job import Job
from wdsprep.run.planning import draft_plan
from wdsprep.run.reporting.summary import describe_column, describe_counts
from wdsprep.run.startup import Startup
from wdsprep.sources.join import build_index
from wdsprep.storage import LocalFolder
from wdsprep.text import human_bytes, human_time

_TRIAL_ROWS = 64
_GPU_TRIAL_SECONDS = 2


def _shortened(unit: Unit) -> Unit:
    """A URL list's unit is downloaded whole."""
    if unit.kind != "urls" or not unit.span:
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


def _measure(startup: Startup, units: list[Unit], members: list[str]) -> tuple[float, float, float]:
    """Kept samples per estimated one, bytes per sample, and samples per second."""
    start = time.perf_counter()
    probe = probe_units(units, startup.work, False, 2 * startup.work.batch_size)
    reading, kept = time.perf_counter() - start, sum(len(batch.keys) for batch in probe.batches)
    if not kept:
        raise SourceError("the trial found no sample to keep in the units that are left")
    size, start = 0, time.perf_counter()
    for batch in probe.batches:
        columns = batch.members | as_members(startup.engine.encode(batch))
        size += sum(stored_size(columns[member]) for member in members)
    encoding = time.perf_counter() - start
    if not startup.hardware.is_cpu:  # there, that first turn only paid for plans and allocations
        encoding = kept * _seconds_per_sample(startup.engine, probe.batches)
    seconds = max(encoding, reading / startup.workers)
    last = probe.batches[-1]
    seen = sum(
        unit.estimate * (1 if unit.index < last.unit else last.progress or 1)
        for unit in units
        if unit.index <= last.unit
    )
    return kept / seen, size / kept, kept / seconds


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def dry_run(job: Job) -> None:
    say, recipe, (part, parts) = job.console.say, job.recipe, job.options.part or (0, 1)
    with tempfile.TemporaryDirectory(prefix="wdsprep-") as scratch:
        context, ledger = dataclasses.replace(job.context, raw=f"{scratch}/raw"), Ledger(LocalFolder(scratch))
        draft = draft_plan(job.sources, recipe, context, job.ledger, job.console.warn)
        units = [u for u in draft.plan.units if u.index not in draft.finished and u.index % parts == part]
        sources, kinds = {u.source for u in draft.plan.units}, Counter(u.kind for u in draft.plan.units)
        say(f"Sources: {len(sources):,}. Units: {describe_counts(kinds)}; {len(units):,} to do.")
        if not units:
            return
        if recipe.join:
            build_index(recipe.join, draft.inputs.tables, recipe.limits, ledger.folder)
        with contextlib.closing(
            Startup(draft.plan, ledger, context, job.options, job.console, inheritance=draft.inputs.inheritance)
        ) as startup:
            trial = list(map(_shortened, units))
            probe = startup.probe(draft, trial)
            if not draft.plan.columns:
                raise SourceError("; ".join(f"{name}: {error}" for name, error in list(probe.failures.items())[:3]))
            say("\n".join(["Columns:", *(describe_column(c.name, c.dtype, c.shape) for c in draft.plan.columns)]))
            startup.load_models(startup.make_check(units))  # with the race that the real job would run
            share, size, rate = _measure(startup, trial, [column.member for column in draft.plan.columns])
    samples = min(round(share * sum(unit.estimate for unit in units)), recipe.limit or math.inf)
    say(f"About {samples:,} samples of {human_bytes(size)}: {human_bytes(samples * size)}.")
    say(f"About {human_time(samples / rate)} at {rate:,.1f} images/s on one {startup.hardware.name}.")
    say("Nothing was written.")
    if isinstance(folder := job.ledger.folder, LocalFolder) and samples * size > (free := _free_bytes(folder.root)):
        job.console.warn(f"the disk of {folder.url} is too small: it has {human_bytes(free)} free")
