"""`videos.txt` and `prompts.txt`, whose lines go together. CogVideoX's scripts and finetrainers read such lists."""

import posixpath
from collections.abc import Sequence

from wdsprep.errors import UsageError
from wdsprep.sources.arranging.files import Files
from wdsprep.sources.base import Context
from wdsprep.sources.conventions import CAPTION_LISTS, IMAGE_LISTS, VIDEO_LISTS
from wdsprep.sources.tables.table import Row
from wdsprep.storage.streams.compression import read_whole
from wdsprep.text import Decoder


def is_a_list_of_videos(path: str, context: Context) -> bool:
    return bool(context.video) and path.rpartition("/")[2].lower() in VIDEO_LISTS


def lists_beside(videos: str, names: Sequence[str], context: Context) -> dict[str, str]:
    """By the column that each gives."""
    folder, found = posixpath.dirname(videos), dict[str, str]()
    beside = {
        name.rpartition("/")[2].lower(): name
        for name in names
        if name.lower().endswith(".txt") and posixpath.dirname(name) == folder and not context.ignores(name)
    }
    for column, usual in ("caption", CAPTION_LISTS), ("image", IMAGE_LISTS):
        own = [beside[name] for name in usual if name in beside]
        if len(own) > 1:
            raise UsageError(
                f"both {own[0]} and {own[1]} may go with {videos}; leave one out with --set source.ignore={own[1]}"
            )
        if own:
            found[column] = own[0]
    return found


def _lines(name: str, files: Files, context: Context) -> list[str]:
    with files.open(name) as handle:
        text = Decoder(context.spec.encoding).decode(read_whole(handle, name, context.limits), name)
    # `splitlines` would also break a caption at a form feed or a Unicode separator.
    return [line.strip() for line in text.rstrip().replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def rows_of(videos: str, files: Files, context: Context) -> list[Row]:
    """Nothing but its place says whose a line is, so lists of different lengths are refused."""
    paths = _lines(videos, files, context)
    columns = {"video": list(filter(None, paths))}
    for column, name in lists_beside(videos, files.names, context).items():
        lines = _lines(name, files, context)
        if len(lines) == len(paths) and not any(line and not path for line, path in zip(lines, paths, strict=True)):
            columns[column] = [line for line, path in zip(lines, paths, strict=True) if path]
        elif len(filled := list(filter(None, lines))) == len(columns["video"]):
            columns[column] = filled
        else:
            raise UsageError(
                f"{files.whole_name(videos)} has {len(columns['video']):,} lines and {name} has {len(filled):,}, so "
                "nothing says which go together; give each video one line in both"
            )
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
