"""A takedown from its lists to the last purged file. `TakedownJob.lead` is the whole story."""

import dataclasses
from collections.abc import Mapping, Sequence

from wdsprep.changing import reporting
from wdsprep.changing.committing import Change
from wdsprep.changing.current import Current
from wdsprep.changing.dropping import take_out
from wdsprep.changing.takedown import lines, purging, report
from wdsprep.changing.takedown.hashing import hashes_from_sources
from wdsprep.changing.takedown.matching import Found, Matches, match
from wdsprep.dataset import past
from wdsprep.dataset.foreign import remove_energon_index
from wdsprep.dataset.identity import IDENTITY_FIELD, Identity
from wdsprep.dataset.manifest import Checksummed
from wdsprep.dataset.past import Line
from wdsprep.dataset.splits import sides_of
from wdsprep.dataset.takedowns import BARS, STEP, Takedowns
from wdsprep.errors import Overtaken, UsageError
from wdsprep.jobs.console import Console
from wdsprep.jobs.job import run_job
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.outcome import Result, of_all_sides
from wdsprep.sources.tables.urls.dropping import downloads_in
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import scrub


def _tombstone(found: Found, hashes: Mapping[str, str], in_use: set[str]) -> Line:
    """`hashes` are those of files of format 1, by KEY."""
    if found.line.get("step") == STEP and not found.is_main_sought:
        return found.line
    line = lines.tombstone(*found, in_use)
    bars = {*line[BARS], *found.line.get(BARS, ())}
    if sha256 := hashes.get(found.line.get("key", "")):
        bars |= lines.digests_of([str(Identity.of_file(sha256))])
    elif not found.line.get(IDENTITY_FIELD):
        bars |= lines.name_bars(found.line, in_use)
    return line | {BARS: sorted(bars)}


def _tombstones(matches: Matches, sides: Mapping[str, Current]) -> list[Line]:
    """The lines that every side's past must have, each once."""
    unproved = {x.found.line["key"] for x in matches.stored if not x.found.line[IDENTITY_FIELD]}
    only = sides.get("") if unproved else None
    hashes = hashes_from_sources(only.plan, unproved, only.folder.url) if only else {}
    found = [*(sample.found for sample in matches.stored), *matches.in_past]
    tombstones = (_tombstone(each, hashes, matches.in_use) for each in found)
    return list({tuple(line[BARS]): line for line in tombstones}.values())


def _next_past(current: Current, tombstones: Sequence[Line]) -> list[Checksummed]:
    """Stores the files that the past gains, and those that lose a name. The old ones stay until the purge."""
    folder = current.folder
    stored = [entry for entry in current.manifest.past if folder.exists(past.name_of(entry))]
    known = Takedowns.in_past(folder, stored)
    new = [line for line in tombstones if not all(known.has_digest(bytes.fromhex(x)) for x in line[BARS])]
    added = past.add(new, folder)
    takedowns = Takedowns.in_past(folder, [*stored, *added])
    amended = (past.amended(entry, folder, lambda data: lines.without_names(data, takedowns)) for entry in stored)
    return [*filter(None, amended), *added]


class TakedownJob:
    def __init__(self, dataset: str, lists: Sequence[str], raw: str | None, trust_names: bool, quiet: bool) -> None:
        self._dataset, self._lists, self._raw, self._trust_names = dataset, lists, raw, trust_names
        self.console = Console(quiet)

    def _matches(self) -> Matches:
        """Raises UsageError if the takedown cannot be made."""
        if self._raw and not downloads_in(open_folder(self._raw)):
            raise UsageError(f"--raw {scrub(self._raw)} holds no downloads of wdsprep; name the folder that does")
        matches = match(self._dataset, self._lists, self._trust_names, self.console.quiet)
        report.check(matches, scrub(self._dataset))
        for warning in matches.warnings:
            self.console.warn(warning)
        return matches

    def dry_run(self) -> Result:
        matches = self._matches()
        text = [*report.list_all(matches), *report.describe(matches, "Would be dropped")]
        self.console.say("\n".join([*text, "This was a dry run, so nothing was changed."]))
        return report.of_a_dry_run(matches)

    def run(self) -> Result:
        return run_job(self.lead, list, self.console, scrub(self._dataset))

    def lead(self, leader: Leader) -> Result:
        """The sides are changed one after another. After a kill, those that are done tell the others what to drop."""
        sides = self._open_sides()
        matches = self._matches()
        if matches.manifests != {name: current.manifest for name, current in sides.items()}:
            raise Overtaken(f"another job has changed {scrub(self._dataset)}, so nothing was dropped")

        tombstones = _tombstones(matches, sides)
        for name, current in sides.items():
            rows, new_past = matches.rows(name), _next_past(current, tombstones)
            if rows or new_past != current.manifest.past:
                alone = Leader.alone(self.console, current.folder.url)  # few shards are rewritten
                if not take_out(current, Change(dataclasses.replace(current.plan, past=new_past)), rows, alone):
                    return reporting.not_committed(self.console, alone.failures)

        sides = self._open_sides()
        with self.console.if_long("Still removing the samples from the rest of the folder"):
            downloads = self._purge(sides)
        self.console.say("\n".join(report.describe(matches, "Dropped", downloads)))
        results = {
            name: reporting.as_it_stands(x.folder, self.console, report.heading(name)) for name, x in sides.items()
        }
        return dataclasses.replace(of_all_sides(results), unmatched=report.unmatched_counts(matches))

    def _open_sides(self) -> dict[str, Current]:
        return {side.name: Current.open(side.location) for side in sides_of(self._dataset)}

    def _purge(self, sides: Mapping[str, Current]) -> int:
        """Gives the number of downloads that it has removed, and names all that it has left alone."""
        top, first = open_folder(self._dataset), next(iter(sides.values()))
        for current in sides.values():
            purging.purge_dataset(current)
        folders = list({folder.url: folder for folder in (top, *(side.folder for side in sides.values()))}.values())
        for note in filter(None, map(remove_energon_index, folders)):
            self.console.warn(note)

        named = {location for current in sides.values() for location in purging.raw_folders(current)}
        inside = [location.removeprefix(f"{top.url}/") for location in named if location.startswith(f"{top.url}/")]
        raws = {raw.url: raw for raw in map(open_folder, filter(None, [*map(top.location, inside), self._raw]))}
        downloads = sum(purging.purge_raw(raw, first) for raw in raws.values())

        own = {*sides, *(name.partition("/")[0] for name in inside)}
        foreign = [name for folder in folders for name in purging.foreign_files(folder, own)]
        for warning in report.of_what_is_left_alone(sides, sorted(named - raws.keys()), foreign):
            self.console.warn(warning)
        return downloads
