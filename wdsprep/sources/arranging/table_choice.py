"""Which of a source's tables are read: the one that the user names, the usual ones, or those that are needed."""

import dataclasses
import functools
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from wdsprep.errors import Rejected, SourceError, UsageError, describe
from wdsprep.records import picture_name
from wdsprep.sources.arranging import line_lists
from wdsprep.sources.arranging.files import Files
from wdsprep.sources.arranging.namings import Naming, read_naming, refuse_misfits
from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.arranging.tables import Misfit, base_name, may_be_a_table
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import ABOUT_CAPTIONS, CAPTION_TABLES, METADATA_TABLES
from wdsprep.sources.roles import Companions, as_flags
from wdsprep.sources.splits import choose_split, splits_of_files

Opener = Callable[[], BinaryIO]
_MOST_MISSES = 32  # a source may have a JSON file of some other kind for each sample


@dataclass
class TableChoice:
    namings: list[Naming] = field(default_factory=list)
    is_a_selection: bool = False  # the user has chosen them, so what they do not name is not wanted
    unread: str = ""  # for an error: a table that may hold the captions that are missing

    @property
    def files(self) -> list[str]:
        return [name for naming in self.namings for name in (naming.table, *naming.further_lists)]


def how_to_join(table: str) -> str:
    return f"To take them from it, add {shlex.join(['--join', table, '--join-on', 'key', '--join-caption', 'COLUMN'])}"


def _read_all(tables: Sequence[str], files: Files, context: Context) -> list[Naming]:
    namings = [read_naming(name, functools.partial(files.open, name), files, context) for name in tables]
    refuse_misfits(namings, files)
    return namings


def _named(table: str, files: Files) -> list[str]:
    found = [table] if table in files.names else [name for name in files.names if name.endswith(f"/{table}")]
    if not found:
        raise UsageError(f"source.table is {table}, and {files.source} has no such file")
    return found


def _lacks_pictures(pictures: Sequence[SampleFiles], files: Files, context: Context) -> bool:
    """Whether `source.image` or a view's `file` fits no file's name, so that only a table can give it."""
    main = context.pattern(context.spec.image)
    if context.spec.image and not (main and any(map(main.stem, files.names))):
        return True
    return not all(any(picture_name(file) in x.sidecars for x in pictures) for file in context.view_files)


def _that_fit(candidates: dict[str, Opener], needs_pictures: bool, files: Files, context: Context) -> TableChoice:
    """Those that name the pictures and give what is needed. Any other may be about something else."""
    choice = TableChoice()
    for number, (name, open) in enumerate(candidates.items()):
        if number - len(choice.namings) >= _MOST_MISSES:
            break
        try:
            refuse_misfits([naming := read_naming(name, open, files, context)], files)
        except Companions:
            raise
        except (UsageError, SourceError, Rejected) as error:
            if isinstance(error, Misfit) or ABOUT_CAPTIONS.search(base_name(name)):
                choice.unread = choice.unread or describe(error)
            continue
        gives_pictures = naming.has_views or (needs_pictures and bool(context.spec.image))
        if naming.entries and (naming.has_captions or gives_pictures or base_name(name) in CAPTION_TABLES):
            choice.namings.append(naming)
    return choice


def _of_the_chosen_split(namings: Sequence[Naming], files: Files, context: Context) -> TableChoice:
    """Only the tables' own names count here. The names of their folders count for the pictures."""
    is_wanted = choose_split(splits_of_files({base_name(x.table) for x in namings}), files.source, context)
    wanted = [naming for naming in namings if is_wanted(base_name(naming.table))]
    return TableChoice(wanted, is_a_selection=len(wanted) < len(namings))


def _refuse_conflicts(namings: Sequence[Naming], described: set[int], files: Files) -> None:
    owners = dict.fromkeys(described, "caption files")
    for naming in namings:
        if (shared := next((at for at in naming.entries if at in owners), None)) is not None:
            raise UsageError(
                f"in {files.source}, both {owners[shared]} and {naming.table} describe {files.names[shared]}. "
                f"To read that table, add {as_flags([('source.table', naming.table)])}. "
                f"To leave it out, add {as_flags([('source.ignore', naming.table)])}"
            )
        owners |= dict.fromkeys(naming.entries, naming.table)


def _if_needed(tables: Sequence[str], groups: Sequence[SampleFiles], files: Files, context: Context) -> TableChoice:
    """Tables of other names are read only for what the pictures' own files do not give."""
    beside = {x.name: x.open for x in files.beside if not context.ignores(x.name)}
    candidates: dict[str, Opener] = {name: functools.partial(files.open, name) for name in tables}
    candidates |= beside
    if not candidates or context.is_joined:
        return TableChoice()
    pictures, only_describes = [x for x in groups if not x.problem], context.spec.samples == "pictures"
    described = {group.first for group in pictures if group.has_caption_file(context.spec)}
    needs_pictures = _lacks_pictures(pictures, files, context)
    if only_describes:
        usual = () if described else (*METADATA_TABLES, *CAPTION_TABLES)
        candidates = {name: open for name, open in candidates.items() if base_name(name) in usual}
    elif len(described) == len(pictures) and not needs_pictures:
        return TableChoice()
    fitting = _that_fit(candidates, needs_pictures, files, context)
    if not fitting.namings:
        return fitting
    choice = _of_the_chosen_split(fitting.namings, files, context)
    for naming in choice.namings:
        if naming.table in beside or only_describes:  # it may be that of several archives
            naming.absent = []
    if context.asks and not only_describes:
        _refuse_conflicts(choice.namings, set() if needs_pictures else described, files)
    return choice


def _lists_of_videos(groups: Sequence[SampleFiles], files: Files, context: Context) -> list[str]:
    """Only those that have captions beside them."""
    strays = (files.names[at] for group in groups for at in group.strays) if context.video else ()
    lists = [name for name in strays if line_lists.is_a_list_of_videos(name, context)]
    return [name for name in lists if "caption" in line_lists.lists_beside(name, files.names, context)]


def choose_tables(groups: Sequence[SampleFiles], files: Files, context: Context) -> TableChoice:
    """`groups` are the files as their names pair them."""
    if chosen := files.table or context.spec.table:
        for file in (file for file in files.beside if file.name.endswith(f"/{chosen}") or file.name == chosen):
            naming = read_naming(file.name, file.open, files, context)
            return TableChoice([dataclasses.replace(naming, absent=[])], is_a_selection=True)
        return TableChoice(_read_all(_named(chosen, files), files, context), is_a_selection=True)
    tables = [name for group in groups for at in group.strays if may_be_a_table(name := files.names[at])]
    usual = [name for name in tables if base_name(name) in METADATA_TABLES]
    if not usual and (lists := _lists_of_videos(groups, files, context)):
        return TableChoice(_read_all(lists, files, context))
    if not usual:
        return _if_needed(tables, groups, files, context)
    choice = TableChoice(_read_all(usual, files, context))
    for other in (files.whole_name(x) for x in tables if x not in usual and ABOUT_CAPTIONS.search(base_name(x))):
        choice.unread = f"{other} is not read beside {usual[0]}. {how_to_join(other)}"
    return choice
