"""The pass of `download`: the units of URL lists are fetched into the raw folder, and nothing is encoded."""

import functools
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from wdsprep.errors import SourceError, UsageError, blame_for, describe
from wdsprep.jobs.console import Console
from wdsprep.jobs.job import run_job
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.outcome import Result, describe_failures, errors_of
from wdsprep.jobs.passes import JobPart, UnitQueue, is_in_part
from wdsprep.jobs.progress import Progress
from wdsprep.processes import in_background
from wdsprep.records import Failure, Unit
from wdsprep.run.coordination.posting import UnitPass
from wdsprep.run.reporting.summary import describe_counts
from wdsprep.sources import fetch_unit, list_units
from wdsprep.sources.base import Context, Listing


class DownloadPass(UnitPass):
    """Fetching a unit commits it, and a unit that is committed already costs only a look at its receipt."""

    def __init__(self, context: Context, workers: int) -> None:
        super().__init__()
        self._context, self._workers = context, workers

    def work(self, units: UnitQueue[Unit]) -> None:
        running: dict[futures.Future[Any], Unit] = {}
        while not units.must_stop():
            while len(running) < self._workers and (number := units.claims.take(held=len(running))) is not None:
                unit = units.fetch(number)
                running[in_background(functools.partial(fetch_unit, unit, self._context))] = unit
            if not running:
                return
            for call in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                self._count(running.pop(call), call)
                units.claims.finish()

    def _count(self, unit: Unit, call: futures.Future[Any]) -> None:
        try:
            download = call.result()
        except (SourceError, OSError) as error:
            self.tally.failures[unit.label] = Failure(blame_for(error), describe(error))
            return
        with self.tally.lock:
            self.tally.units += 1
            self.tally.written += download.images
            self.tally.skipped.update(reason for reason, _ in download.failures.values())


def download_lists(lists: Sequence[str], context: Context, part: JobPart | None, workers: int) -> Result:
    """Fills `context.raw`. `workers` is the number of units that each rank fetches at once."""
    work, console, out = DownloadPass(context, workers), Console(), context.raw

    def lead(leader: Leader) -> Result:
        listing = Listing(console.warn)
        list_units(lists, context, listing)
        units = [unit for number, unit in enumerate(listing.units) if is_in_part(number, part)]
        totals = leader.run(work, units, Progress(len(units), 0, None))
        images, skipped, left = totals.written, totals.skipped, len(units) - totals.units
        if units and not images and not left:
            raise UsageError(f"no image was downloaded ({describe_counts(skipped)}); the reasons are in {out}/*.json")
        console.say(f"{'Incomplete' if left else 'Complete'}: {images:,} images in {out}.")
        if skipped:
            console.say(f"Not downloaded: {describe_counts(skipped)}. Each is listed in the JSON beside its tar.")
        if left:
            console.say("\n".join(describe_failures(leader.failures, left)))
        return Result(complete=not left, samples=images, skipped=dict(skipped), failures=errors_of(leader.failures))

    return run_job(lead, lambda: [work], console, out)
