"""The writer alone on DINOv2-base's patches of an image and its mirror image, on one core and on two."""

import functools
import os
import tempfile
import time

from benchmarks.kit import Setup, line, race, verdict
from benchmarks.synthetic import RUNTIME, batches, make_plan
from wdsprep.dataset.columns import Column, Role
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.tally import Tally
from wdsprep.recipe import Recipe
from wdsprep.records import Begin, End, Task
from wdsprep.run.device.hardware import keep_large_blocks
from wdsprep.run.writing.writer import Writer
from wdsprep.storage import open_folder

UNITS, SAMPLES = 4, 512
_COLUMNS = [Column.array(f"dino_patches{flip}", Role.PATCHES, "float16", (256, 768)) for flip in ("", "_flip")]


def _rate(cores: int) -> float:
    """Up to the last commit. It writes to memory where it can, since a disk is no faster with two cores."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(os.getppid()))[:cores])
    keep_large_blocks()
    plan, tally = make_plan(UNITS, _COLUMNS, Recipe()), Tally()
    waiting = {unit.index: list(batches(plan, unit.index, SAMPLES)) for unit in plan.units}
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as out:
        tasks = {unit.index: Task(unit) for unit in plan.units}
        writer, start = Writer(plan, Ledger(open_folder(out)), tasks, tally, lambda: RUNTIME), time.perf_counter()
        for unit in waiting:
            writer.put(Begin(unit))
        while waiting:  # as the dispatcher does it: the oldest unit whose thread keeps up
            unit = next(filter(writer.has_room, waiting), next(iter(waiting)))
            batch, arrays = waiting[unit].pop(0)
            writer.put(batch, arrays.copy)
            if not waiting[unit]:
                del waiting[unit]
                writer.put(End(unit, SAMPLES))
        writer.close(None)
        seconds = time.perf_counter() - start
    if tally.written != UNITS * SAMPLES:
        raise SystemExit(f"the writer failed: {tally.failures}")
    return tally.written / seconds


def run(setup: Setup) -> None:
    one, two = race({str(cores): functools.partial(_rate, cores) for cores in (1, 2)}, setup.rounds).values()
    line("one core", f"{one:,.0f} images/s")
    line("two cores", f"{two:,.0f} images/s", verdict(two / one, 1.6))
