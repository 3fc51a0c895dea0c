"""Holds the units that a call lists against those that are already planned.

A finished unit stands as long as its source gives the content that its receipt states. Reading it is spared where the
listing's version can tell: another size means a change, and the same version means none. An update does not take a
local file's word for that.
"""

import dataclasses
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from wdsprep.dataset.migrations import places
from wdsprep.errors import UsageError
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan import gone
from wdsprep.plan.moves import find_moves
from wdsprep.plan.namesakes import with_namesakes
from wdsprep.plan.plan import Plan, by_source, refusal
from wdsprep.records import Basis, Unit, Version
from wdsprep.sources import looking
from wdsprep.sources.base import Context, Listing, source_of
from wdsprep.sources.kinds import VOID
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import is_http
from wdsprep.storage.versions import ADVICE_ON_REPLICAS, ignores_etags
from wdsprep.text import first_few

_SAMPLES_TO_FIND_A_PICTURE = 1000


@dataclass
class Merged:
    """The planned units, brought up to date, and then the new ones."""

    units: list[Unit]
    moves: dict[str, str]  # the planned name of each source that has moved, by its new name
    changed: dict[int, Unit] = field(default_factory=dict)  # the finished units that must go, as they were planned
    added: list[Unit] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # the sources that are gone, with their stored samples

    def describe(self) -> list[str]:
        changed = [unit.label for unit in self.changed.values() if unit.source not in self.dropped]
        parts = {
            "Changed": changed and first_few(changed),
            "New": self.added and first_few([unit.label for unit in self.added]),
            "Gone": self.dropped and gone.describe_gone(self.dropped),
        }
        return [f"{what}: {text}." for what, text in parts.items() if text]


def numbered(listed: Sequence[Unit], start: int = 0) -> list[Unit]:
    return [dataclasses.replace(unit, index=index) for index, unit in enumerate(listed, start)]


def emptied(unit: Unit) -> Unit:
    """A unit keeps its number for good, since the others' shards are named by theirs."""
    return Unit(VOID, unit.source, Version("no such slice"), unit.span, index=unit.index)


def _has_another_size(old: Unit, new: Unit) -> bool:
    sizes = old.version.size, new.version.size
    return new.kind == VOID or (None not in sizes and sizes[0] != sizes[1])


def _tells_nothing(unit: Unit) -> bool:
    """Of a listed unit's stamp. A server may not have answered, and a command says nothing of what it prints."""
    is_ignored = is_http(unit.source) and ignores_etags()
    return not unit.version.stamp or unit.version.basis is Basis.COMMAND or is_ignored


def _looks_unchanged(old: Unit, new: Unit) -> bool:
    if _has_another_size(old, new):
        return False
    was_unknown = not old.version.stamp and (new.version.basis is not Basis.DIGEST or old.estimate == new.estimate)
    return old.version == new.version or was_unknown or _tells_nothing(new)


def _must_be_read(old: Unit, new: Unit, receipt: Receipt | None, is_doubted: bool) -> bool:
    if not (receipt and receipt.content) or receipt.damage or _has_another_size(old, new):
        return False
    if _looks_unchanged(old, new):
        return is_doubted and looking.may_change_unseen(new)
    return looking.can_be_read_again(new)


def _unchanged(
    pairs: Sequence[tuple[Unit, Unit]], copied: Collection[str], receipts: Mapping[int, Receipt], context: Context
) -> set[int]:
    """Takes each planned unit with the listed one in its place. `copied` sources are still in their old places too."""

    def is_as_encoded(unit: Unit) -> bool:
        receipt = receipts[unit.index]
        return bool(receipt.content and looking.gives(unit, receipt.content, receipt.partial, context))

    def must_be_read(old: Unit, new: Unit) -> bool:
        is_doubted = context.updating or (old.source in copied and not old.version.is_unique)
        return _must_be_read(old, new, receipts.get(old.index), is_doubted)

    verdicts = {old.index: _looks_unchanged(old, new) for old, new in pairs}
    to_read = [new for old, new in pairs if must_be_read(old, new)]
    with ThreadPoolExecutor(looking.THREADS) as pool:
        verdicts.update(zip((unit.index for unit in to_read), pool.map(is_as_encoded, to_read), strict=True))
    return {index for index, is_unchanged in verdicts.items() if is_unchanged}


def _carried_over(old: Unit, new: Unit) -> Unit:
    """An unchanged unit keeps its KEYs, and its version too unless the listing has a better one."""
    if _tells_nothing(new) and _looks_unchanged(old, new):
        new = dataclasses.replace(new, version=old.version, estimate=old.estimate)
    return places.carried_over(old, new)


def _warn_of_doubts(planned: Sequence[Unit], listing: Listing, merged: Merged, finished: Mapping[int, Receipt]) -> None:
    if merged.moves:
        listing.warn("{} is taken for {}, which the plan knows".format(*next(iter(merged.moves.items()))))
    commands = {unit.source: unit.version for unit in listing.units if unit.version.basis is Basis.COMMAND}
    if any(unit.index in finished and commands.get(unit.source, unit.version) != unit.version for unit in planned):
        listing.warn("a pipe: command has changed, and is taken to give the tar of the same name that it gave before")


def _check_namesakes(merged: Merged, listing: Listing, finished: Mapping[int, Receipt], context: Context) -> None:
    """A new source that has the name of one which the call leaves out may be its copy. Only pictures can tell."""
    left_out = [unit for unit in merged.units if unit.access is None and unit.kind != VOID]
    twins = {os.path.basename(unit.source): unit.source for unit in left_out}
    receipts = [(unit.source, finished[unit.index]) for unit in left_out if unit.index in finished]
    stored = {source for source, receipt in receipts if receipt.written}
    known = {source for source, receipt in receipts if receipt.content and receipt.content.pictures}
    pairs = [(unit, twin) for unit in merged.added if (twin := twins.get(os.path.basename(unit.source)))]
    for unit, twin in pairs if not context.missing else ():
        was_compared = twin in known and looking.can_be_read_again(unit)
        if twin in stored and not was_compared:
            raise UsageError(
                f"{unit.source} may be a copy of {twin}, whose samples {context.out} holds, and they would count "
                "twice. If these are two sources, name both, or add --missing keep"
            )
    for unit, twin in pairs[:1]:
        listing.warn(f"{unit.source} is added as new data, beside {twin}")


def match(planned: Sequence[Unit], listing: Listing, receipts: Mapping[int, Receipt], context: Context) -> Merged:
    """A source that has moved keeps its name in the plan, and in its samples. One that is not listed stays as it is."""
    moves = find_moves(planned, listing.units, receipts, context)
    listed = [dataclasses.replace(x, source=moves[x.source]) if x.source in moves else x for x in listing.units]
    now, named = {(unit.source, unit.span): unit for unit in listed}, {unit.source for unit in listed}
    pairs = [
        (old, dataclasses.replace(now.pop((old.source, old.span), emptied(old)), index=old.index))
        for old in planned
        if old.kind != VOID and old.source in named
    ]
    copied = {old for new, old in moves.items() if gone.is_another_file(old, new)}
    added = numbered(list(now.values()), len(planned))
    merged, unchanged = Merged([*planned, *added], moves, added=added), _unchanged(pairs, copied, receipts, context)
    for old, new in pairs:
        merged.units[old.index] = _carried_over(old, new) if old.index in unchanged else new
        if old.index in receipts and old.index not in unchanged:
            merged.changed[old.index] = old
    return merged


def _refuse_changes(merged: Merged, receipts: Mapping[int, Receipt], folder: Folder) -> None:
    """A unit that was damaged may have been repaired, and needs no flag."""
    new_names, refused = {old: new for new, old in merged.moves.items()}, []
    changed = [unit for index, unit in merged.changed.items() if not receipts[index].damage]
    for unit in changed:
        where = f" at {new_names[unit.source]}" if unit.source in new_names else ""
        refused.append((unit.label, unit.version.text, merged.units[unit.index].version.text + where))
    if not refused:
        return
    advice, first = ", or add --update to encode again what has changed", changed[0]
    if first.source in new_names:
        advice += ". If these are two sources, name both"
    elif is_http(first.source) and not _has_another_size(first, merged.units[first.index]):
        advice += ADVICE_ON_REPLICAS
    raise refusal(folder, "source", refused, advice)


def _refuse_a_replacement(merged: Merged, stored_names: Sequence[str]) -> None:
    """A source that differs from one that is still there may be an edited copy of it, or another source.

    One whose name is stored has been taken for it before.
    """
    changed = {unit.source for unit in merged.changed.values()}
    for new, old in merged.moves.items():
        is_known = any(gone.stands_for(name, new) and not gone.stands_for(name, old) for name in stored_names)
        if old in changed and gone.is_another_file(old, new) and not is_known:
            raise UsageError(
                f"{new} begins with the same pictures as {old}, but is not the same. To store both, name both. "
                f"To replace the samples of {old}, add --missing drop"
            )


def _without_pictures(merged: Merged, receipts: Mapping[int, Receipt], context: Context) -> list[str]:
    """The sources that give no picture any more, as a table does whose pictures lie on a disk that is not mounted."""

    def has_all_changed(units: Sequence[Unit]) -> bool:
        finished = [unit for unit in units if unit.index in receipts]
        return bool(finished) and all(x.index in merged.changed and looking.can_be_read_again(x) for x in finished)

    return [
        source
        for source, units in by_source(merged.units).items()
        if has_all_changed(units)
        and not any(looking.first_pictures(units, context, count) for count in (1, _SAMPLES_TO_FIND_A_PICTURE))
    ]


def check_downloads_are_kept(redone: Sequence[Unit], context: Context) -> None:
    """Without its downloads, a list that is read again would lose the samples whose links have died."""
    lists = [unit.source for unit in redone if source_of(unit.kind).is_downloaded and context.missing != "drop"]
    if lists and not any(name.endswith(".tar") for name in open_folder(context.raw).names()):
        raise UsageError(
            f"{lists[0]} must be read again, and its downloads are no longer in the raw folder. Name their place with "
            "--raw. To download all again, and drop the samples whose links have died, add --missing drop"
        )


def _may_have_moved_unseen(merged: Merged, receipts: Mapping[int, Receipt]) -> set[str]:
    """Local sources that no picture tells from a new one of their kind, had they been moved and edited."""
    new_kinds = {unit.kind for unit in merged.added}
    # A folder may have lost its first pictures, or have been put into another, which renames them all.
    without_pictures = {x.kind for x in merged.added if x.kind == "folder" or not looking.can_be_read_again(x)}
    finished = ((merged.units[index], receipt) for index, receipt in receipts.items())
    return {
        unit.source
        for unit, receipt in finished
        if os.path.isabs(unit.source) and unit.kind in (without_pictures if receipt.content else new_kinds)
    }


def _settle_what_is_gone(
    merged: Merged, stored: Plan, names: Sequence[str], receipts: Mapping[int, Receipt], context: Context
) -> None:
    """Without --update, a source that the call merely leaves out is seldom looked for."""
    unlisted = dict.fromkeys(unit.source for unit in merged.units if unit.access is None and unit.kind != VOID)
    in_doubt = unlisted.keys() if context.updating else _may_have_moved_unseen(merged, receipts)
    doubtful = [x for x in unlisted if x in in_doubt or gone.would_be_listed(x, names, stored.sources)]
    sources = dict.fromkeys([*filter(gone.is_gone, doubtful), *_without_pictures(merged, receipts, context)])
    held = Counter[str]()
    for index, receipt in receipts.items():
        if receipt.written and stored.units[index].source in sources:
            held[stored.units[index].source] += receipt.written
    kept = held if held and not gone.may_drop(held, context) else {}
    if context.updating:
        merged.dropped = {source: held[source] for source in sources if source not in kept}
    for index, unit in enumerate(merged.units):
        if unit.source in kept and index < len(stored.units):  # as if the call had left it out
            merged.changed.pop(index, None)
            merged.units[index] = stored.units[index]
        elif (unit.source in kept or unit.source in merged.dropped) and unit.kind != VOID:
            merged.units[index] = emptied(unit)


def merge(
    stored: Plan, names: Sequence[str], listing: Listing, receipts: Mapping[int, Receipt], context: Context, out: Folder
) -> Merged:
    """Refuses a finished unit that has changed, unless this is an update. `names` are this call's sources."""
    merged = match(stored.units, listing, receipts, context)
    if not context.updating:
        _refuse_changes(merged, receipts, out)
    elif context.missing != "drop":
        _refuse_a_replacement(merged, stored.sources)
        check_downloads_are_kept([unit for index, unit in merged.changed.items() if receipts[index].written], context)
    _settle_what_is_gone(merged, stored, names, receipts, context)
    if merged.dropped:
        listing.warn(f"dropping what is gone: {gone.describe_gone(merged.dropped)}")
    _check_namesakes(merged, listing, receipts, context)
    _warn_of_doubts(stored.units, listing, merged, receipts)
    merged.units = with_namesakes(merged.units, stored.units)
    return merged
