"""From the loose files of a folder, a zip or a tar to rows.

names --companions--> pictures with their files --table_choice, rows--> rows --suspects--> a stop, if in doubt
"""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.records import Account, picture_name
from wdsprep.sources.arranging import companions, repeats, rows, suspects, thumbnails
from wdsprep.sources.arranging.account import account_for
from wdsprep.sources.arranging.files import Files
from wdsprep.sources.arranging.pairing import SampleFiles
from wdsprep.sources.arranging.table_choice import TableChoice, choose_tables
from wdsprep.sources.arranging.tables import may_be_a_table
from wdsprep.sources.base import Context
from wdsprep.sources.span_doubts import refuse_unknown_fields
from wdsprep.sources.splits import choose_split, split_folders
from wdsprep.sources.unread_videos import look_for_animations


@dataclass
class Arrangement:
    groups: list[SampleFiles]  # in the order of their pictures. Some have a problem, and become skips.
    absent: list[SampleFiles]  # the rows whose pictures are not there
    tables: list[str]  # the names of those that are read
    account: Account


def _of_the_chosen_split(
    groups: list[SampleFiles], files: Files, context: Context
) -> tuple[list[SampleFiles], set[str]]:
    """Also the folders that hold their pictures."""
    folders = {group.folder for group in groups if not group.problem}
    if not (splits := split_folders(folders)):
        return groups, folders
    is_wanted = choose_split(splits, files.source, context)
    return [group for group in groups if is_wanted(group.folder)], set(filter(is_wanted, folders))


def _absent(choice: TableChoice, present: int, files: Files) -> list[SampleFiles]:
    absent = list({row.key: row for naming in choice.namings for row in naming.absent}.values())
    is_of_all_shards = files.is_a_shard and len(absent) > present
    return [] if is_of_all_shards else absent


def _check_spans(choice: TableChoice, groups: Sequence[SampleFiles], files: Files, context: Context) -> None:
    """Their fields may also be a joined table's, or in the files beside the videos."""
    for doubt in filter(None, (naming.doubt for naming in choice.namings)):
        raise doubt
    elsewhere = {"json", *context.spec.text_files}
    if context.video and not context.is_joined and all(elsewhere.isdisjoint(x.sidecars) for x in groups):
        columns = {column: None for naming in choice.namings for column in naming.columns}
        refuse_unknown_fields(files.whole_name(choice.namings[0].table), columns, context)


def arrange(files: Files, context: Context) -> Arrangement:
    """Raises UsageError if the files seem to be meant otherwise than the recipe would read them."""
    groups = companions.pair(files.names, context, only_if_it_fits=True)
    if context.seeks_videos:
        is_near = bool(files.local) or files.is_a_shard
        look_for_animations([files.names[x.first] for x in groups if not x.problem], files.open, is_near)
    choice = choose_tables(groups, files, context)
    if tables := choice.files:
        groups = rows.with_rows(groups, choice, files, context)
        _check_spans(choice, groups, files, context)
    if context.view_files:
        groups = rows.with_views_from_fields(groups, files, context)
    if in_rows := {x.row.split: x.row.split for x in groups if x.row and x.row.split} if tables else {}:
        is_wanted = choose_split(in_rows, files.source, context)
        groups = [group for group in groups if not group.row or is_wanted(group.row.split)]
    groups, folders = _of_the_chosen_split(groups, files, context)
    if stated := repeats.by_folder(folders, files.source, context):
        for group in groups:
            group.repeats = stated.get(group.folder)
    unnamed = [x for x in groups if not x.row] if tables and not context.seeks_controls else groups
    suspects.check(unnamed, files.names, files.source, context)
    if context.video and context.spec.samples == "rows":
        thumbnails.skip_those_elsewhere(groups, files.names, context.spec)
    account = account_for(groups, files.names, tables, context)
    account.unread = suspects.unread_captions(groups, files.names, context) or choice.unread
    return Arrangement(groups, _absent(choice, len(groups), files), tables, account)


def seems_simple(groups: Sequence[SampleFiles], names: Sequence[str], context: Context) -> bool:
    """For the start of a stream: whether these pairs of its files are what `arrange` would give."""
    if len(set(split_folders({group.folder for group in groups}).values())) > 1 - bool(context.spec.splits):
        return False
    strays = [names[at] for group in groups for at in group.strays]
    has_captions = any(group.has_caption_file(context.spec) for group in groups)
    if any(map(may_be_a_table, strays)) and not (has_captions or context.is_joined):
        return False
    views = set(map(picture_name, context.view_files))
    if any("json" in group.sidecars and not views <= group.sidecars.keys() for group in groups[:1]):
        return False  # its fields may name them
    if context.video and context.spec.samples == "rows":
        thumbnails.skip_those_elsewhere(groups, names, context.spec)
        if any(group.problem and group.problem[0] == thumbnails.THUMBNAIL for group in groups):
            return False
    return not (suspects.find(groups, names, context) or suspects.unread_captions(groups, names, context))
