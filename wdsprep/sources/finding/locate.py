"""Expands what the user named, has each file's kind told, and leaves out what is named twice."""

import contextlib
import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from wdsprep.errors import SourceError, UsageError
from wdsprep.records import Basis
from wdsprep.sources import fields
from wdsprep.sources.arranging.line_lists import is_a_list_of_videos
from wdsprep.sources.arranging.tables import PictureTable, base_name, may_be_a_table
from wdsprep.sources.base import Context, Tree
from wdsprep.sources.conventions import CAPTION_TABLES, METADATA_TABLES, URL_NAMES, VIDEO_LISTS
from wdsprep.sources.finding import detect
from wdsprep.sources.finding.cards import as_its_card_says
from wdsprep.sources.finding.detect import refuse_only_videos
from wdsprep.sources.finding.expand import Expander
from wdsprep.sources.finding.parts import refuse_parts
from wdsprep.sources.kinds import SHARDS, kind_by_name
from wdsprep.sources.unread_videos import VideosFound
from wdsprep.storage.addresses import fingerprint, is_url
from wdsprep.storage.files import File
from wdsprep.storage.streams.compression import read_whole
from wdsprep.text import Decoder

_MAY_HAVE_TABLES = ("zip", "tar")
_MOST_TABLES = 8


class Found(NamedTuple):
    kind: str
    place: File | Tree
    beside: Sequence[File] = ()  # the tables in its folder


def _beside(listing: File, entry: str) -> str:
    """An entry of a list of shards, which may be relative to the list. A remote list cannot name a local file."""
    if entry.startswith("pipe:"):
        raise UsageError(f"{listing.name} lists a pipe: source; only the command line may name a command to run")
    if is_url(entry) and (listing.is_local or not entry.startswith("file:")):
        return entry
    if listing.is_local:
        return os.path.join(os.path.dirname(listing.location), os.path.expanduser(entry))
    return f"{listing.name.rpartition('/')[0]}/{entry.removeprefix('file://').lstrip('/')}"


def _listed_shards(file: File, expander: Expander, context: Context) -> Iterator[Found]:
    with file.open() as handle:
        text = Decoder(context.spec.encoding).decode(read_whole(handle, file.name, context.limits), file.name)
    for shard in expander.expand([_beside(file, entry) for entry in detect.list_entries(text)]):
        if isinstance(shard, Tree):
            raise UsageError(f"{file.name} lists the folder {shard.name}; list its shards instead")
        yield Found(kind_by_name(shard.name) or "tar", shard)


def _names_files(table: File, context: Context) -> bool:
    """Whether its rows name pictures by their paths. A remote one is taken for a list of URLs."""
    if context.spec.url or not (table.is_local or context.spec.image):
        return False
    try:
        with table.open() as handle:
            read = PictureTable.read(handle, table.name, context)
    except UsageError:  # reading it as a list of URLs says what is wrong
        return False
    has_urls = fields.among(dict.fromkeys(read.columns), URL_NAMES) and not context.spec.image
    if not has_urls and not read.names_files(context):
        refuse_only_videos(list(read.first_texts()), table.name, context)
    return not has_urls and read.names_files(context)


def _sources_in(file: File, expander: Expander, context: Context) -> Iterable[Found]:
    try:
        kind = context.spec.kind or detect.kind_of_file(file, context)
    except SourceError as error:
        raise SourceError(f"{file.name}: {error}") from None
    if kind == "folder":
        raise UsageError(f"{file.name} is not a folder; leave out --kind")
    if kind == SHARDS:
        return _listed_shards(file, expander, context)
    if kind == "urls" and context.expects_no_videos and base_name(file.name) in VIDEO_LISTS:
        raise VideosFound(f"what {file.name} lists")
    is_a_list = is_a_list_of_videos(file.name, context)
    if kind == "urls" and not context.spec.kind and (is_a_list or _names_files(file, context)):
        folder, _, name = file.location.rpartition("/")
        if not file.is_local:
            raise UsageError(f"{file.name} names files, not URLs. Name its folder, and add --set source.table={name}")
        (tree,) = expander.expand([folder or "/"])
        assert isinstance(tree, Tree)
        return [Found("folder", dataclasses.replace(tree, table=name))]
    return [Found(kind, file)]


def _address(place: File | Tree) -> str:
    """Equal for two names of one thing."""
    file = place
    if isinstance(file, Tree):
        file = file.file(file.table) if file.table else file.root
    if file.stamp.basis in (Basis.ETAG, Basis.DIGEST):  # the same file may come under two signatures
        return f"{file.name} {file.version.text}"
    if file.is_local:
        return os.path.realpath(file.location)
    return file.location


def _once_each(found: Sequence[Found], warn: Callable[[str], None]) -> list[Found]:
    unique: dict[str, Found] = {}
    repeated = []
    for item in found:
        if unique.setdefault(_address(item.place), item) is not item:
            repeated.append(item.place.name)
    if repeated:
        named = repeated[0]
        if len(repeated) > 1:
            named += f" (and {len(repeated) - 1} more)"
        warn(f"{named} is named twice and is read once")
    folders = {address for address, item in unique.items() if isinstance(item.place, Tree)}
    for folder in folders:
        for outer in folders.intersection(map(str, PurePath(folder).parents)):
            raise UsageError(f"{folder} lies inside {outer}, so its images would count twice; name only one of them")
    return list(unique.values())


def _with_distinct_names(found: Sequence[Found]) -> Iterator[Found]:
    """URLs or commands may differ only in what their public names leave out."""
    uses = Counter(place.name for _, place, _ in found if isinstance(place, File))
    for kind, place, beside in found:
        if isinstance(place, File) and uses[place.name] > 1:
            place = dataclasses.replace(place, name=f"{place.name}#{fingerprint(place.location)}")
        yield Found(kind, place, beside)


@functools.lru_cache(1)
def _local_tables(folder: str, modified: int) -> list[str]:
    return sorted(name for name in os.listdir(folder) if base_name(name) in (*METADATA_TABLES, *CAPTION_TABLES))


def _with_tables_beside(item: Found) -> Found:
    """For an archive on disk that is named by itself. Only a table with a usual name is likely to be about it."""
    if item.kind not in _MAY_HAVE_TABLES or not (isinstance(item.place, File) and item.place.is_local):
        return item
    folder = os.path.dirname(item.place.location)
    with contextlib.suppress(OSError):  # the folder may not be listed
        names = _local_tables(folder, os.stat(folder).st_mtime_ns)
        return item._replace(beside=[File.local(f"{folder}/{name}") for name in names])
    return item


def _in_tree(tree: Tree, context: Context) -> list[Found]:
    names = as_its_card_says(tree.files, lambda name: tree.file(name).open(), tree.name, context)
    if len(names) < len(tree.files):
        tree = Tree(tree.root, {name: tree.files[name] for name in names})
    kind, places = detect.contents_of(tree, context)
    tables = []
    if kind in _MAY_HAVE_TABLES:
        tables = [tree.file(name) for name in sorted(filter(may_be_a_table, tree.files))[:_MOST_TABLES]]
    return [
        Found(kind, x, [table for table in tables if x.name.startswith(table.name.rpartition("/")[0] + "/")])
        for x in places
    ]


def locate(names: Sequence[str], context: Context, warn: Callable[[str], None]) -> list[Found]:
    expander, found = Expander(context.limits, context.out), list[Found]()
    places = expander.expand(names)
    refuse_parts(place for place in places if isinstance(place, File))
    for place in places:
        if isinstance(place, File):
            found += map(_with_tables_beside, _sources_in(place, expander, context))
        else:
            found += _in_tree(place, context)
    return list(_with_distinct_names(_once_each(found, warn)))
