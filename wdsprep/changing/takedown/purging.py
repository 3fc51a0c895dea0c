"""After a takedown is committed: removes its samples from all else in the folder.

Every step goes by the stored digests alone, and can be repeated. So the same command finishes what a kill has left.
"""

import json
import os
from collections.abc import Collection, Iterator

from wdsprep.changing.current import Current
from wdsprep.changing.takedown.lines import without_names
from wdsprep.dataset import layout, past
from wdsprep.dataset.foreign import ENERGON_FOLDER
from wdsprep.dataset.migrations.stored import OFFSETS
from wdsprep.dataset.takedowns import IN_DROP_LIST, Takedowns, is_of_takedowns
from wdsprep.errors import UsageError
from wdsprep.remixing.decide.lists import spellings
from wdsprep.remixing.index import Workspace
from wdsprep.sources.tables.urls.dropping import purge_downloads
from wdsprep.storage import Folder
from wdsprep.storage.addresses import is_url
from wdsprep.storage.output.names import TEMPORARY
from wdsprep.storage.output.temporary import remove_unless_held

# Work that no job can go on with, since it began before the takedown.
_LEFT_OVER = (layout.NEW_COLUMNS, layout.CAPTIONS, layout.STAGED, layout.FAILURES, OFFSETS)
_URL_LIST = "urls"  # a kind of unit
_OLD_PLAN = b'{"replaced": "A later plan is in force. This one may have named a sample that was dropped."}'


def _clean_skips(current: Current, takedowns: Takedowns) -> None:
    """Each dropped sample also gains the line that `encode` would write for it."""
    folder, units = current.folder, {layout.skips_name(unit.index): unit for unit in current.plan.units}
    counts = {
        layout.skips_name(n): x.skipped[IN_DROP_LIST] for n, x in current.receipts.items() if IN_DROP_LIST in x.skipped
    }
    for name in {f"{layout.SKIPPED}/{name}" for name in folder.names(layout.SKIPPED)} | counts.keys():
        stored, source = folder.read(name) or b"", units[name].source if name in units else ""
        try:
            cleaned = without_names(stored, takedowns, source)
            listed = sum(json.loads(line)["reason"] == IN_DROP_LIST for line in cleaned.splitlines())
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UsageError(f"{folder.url}/{name} is damaged; delete it, and run this command again") from None
        line = json.dumps({"key": "", "reason": IN_DROP_LIST, "detail": "", "source": source}).encode() + b"\n"
        if (cleaned := cleaned + line * (counts.get(name, 0) - listed)) != stored:
            folder.write(name, cleaned)


def _remove_old_past(current: Current, takedowns: Takedowns) -> None:
    """A file that names none of them stays, since a takedown that is under way may have stored it."""
    in_force, folder = set(map(past.name_of, current.manifest.past)), current.folder
    for name in {f"{layout.PAST}/{name}" for name in folder.names(layout.PAST)} - in_force:
        data = folder.read(name) or b""
        if not past.is_sound(name, data) or without_names(data, takedowns) != data:
            folder.remove(name)


def _empty_old_plans(current: Current) -> None:
    """Their files stay, since a job that follows one of them learns from the next that it must stop."""
    for generation in range(current.plan.generation):
        if current.folder.read(name := layout.plan_name(generation)) not in (None, _OLD_PLAN):
            current.folder.write(name, _OLD_PLAN)


def _remove_temporaries(folder: Folder) -> None:
    """Also those of other hosts. A job that was writing one can commit nothing now."""
    for path in folder.spool.glob("*.tmp"):
        remove_unless_held(path, without_locks=True)
    if not folder.spool.is_relative_to(folder.url):
        folder.remove(TEMPORARY)


def purge_dataset(current: Current) -> None:
    takedowns = Takedowns.in_past(current.folder, current.manifest.past)

    def is_private(entry: str) -> bool:
        return any(takedowns.has(name) for word in (entry, *entry.split()) for name in spellings(word))

    with current.ledger.fenced():
        _clean_skips(current, takedowns)
        _remove_old_past(current, takedowns)
        _empty_old_plans(current)
        Workspace(current.folder).forget(is_private)
        for name in _LEFT_OVER:
            current.folder.remove(name)
        _remove_temporaries(current.folder)


def raw_folders(current: Current) -> set[str]:
    """Where its pictures were downloaded to. An earlier step's folder may be among them."""
    plan = current.plan
    readings = [(plan.raw, plan.units), *((origin.reading.raw, origin.units) for origin in plan.origins)]
    named = {raw for raw, units in readings if raw and any(unit.kind == _URL_LIST for unit in units)}
    named = {raw if is_url(raw) else os.path.realpath(raw) for raw in named if is_url(raw) or os.path.isdir(raw)}
    return named | ({f"{current.folder.url}/{layout.RAW}"} if current.folder.names(layout.RAW) else set())


def purge_raw(raw: Folder, current: Current) -> int:
    """Gives the number of downloads that it has removed. A folder that is not the usual one gets the digests too."""
    if raw.url != f"{current.folder.url}/{layout.RAW}":
        for name in filter(is_of_takedowns, map(past.name_of, current.manifest.past)):
            if not raw.exists(name):
                raw.write(name, current.folder.read(name) or b"")
    removed = purge_downloads(raw, Takedowns.in_past(current.folder, current.manifest.past))
    _remove_temporaries(raw)
    return removed


def foreign_files(folder: Folder, own: Collection[str]) -> Iterator[str]:
    """What lies in the folder and is not wdsprep's to change, such as a preview or an export."""
    for name in sorted(folder.names()):
        if not (name in own or name.startswith(layout.STATE) or layout.is_output_name(name) or name == ENERGON_FOLDER):
            yield f"{folder.url}/{name}"
