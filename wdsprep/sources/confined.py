"""The local files that a row may name: those inside its source, or inside a folder that the user has named."""

import functools
import os
from collections.abc import Sequence

from wdsprep.errors import Rejected
from wdsprep.records import SampleFile, refusing
from wdsprep.sources.base import Context
from wdsprep.sources.names import media_suffixes, tidy_slashes
from wdsprep.sources.references import ANY_PICTURE
from wdsprep.sources.streamed import Recent, on_disk

_VIDEOS_TO_REMEMBER = 4096  # one on a disk costs only its digests


def outside(path: str) -> Rejected:
    return Rejected("outside_source", f"{path} lies outside the source")


def _is_in(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, ""))


def _read(path: str, context: Context) -> bytes:
    context.check_size(path, os.path.getsize(path))
    with open(path, "rb") as file:
        return file.read()


def _video(path: str, context: Context) -> SampleFile:
    status = os.stat(path)
    return on_disk(path, path, status.st_size, status.st_mtime_ns, context)


def in_real_folder(path: str) -> str:
    """With the links among its folders resolved. The file itself may be a link."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


class LocalFiles:
    def __init__(self, bases: Sequence[str], context: Context) -> None:
        """`bases` are the source's own folders. A relative path is tried in each."""
        self._bases, self._context, self._videos = bases, context, Recent(_VIDEOS_TO_REMEMBER)
        written = [x.partition("{")[0].rpartition("/")[0] for x in self._patterns()]
        named = [os.path.abspath(os.path.join(base, folder)) for base in bases for folder in written if folder]
        folders = [*bases, *context.spec.folders, *named]
        self._allowed = {*folders, *map(os.path.realpath, folders)}

    def _patterns(self) -> list[str]:
        named = filter(None, (self._context.spec.image, *self._context.view_files))
        return [pattern.text if (pattern := self._context.pattern(x)) else x for x in named]

    def allows(self, path: str) -> bool:
        """`path` is absolute and normal. The source's own links are followed, as they are when it is listed."""
        real = in_real_folder(path)
        return any(_is_in(path, folder) or _is_in(real, folder) for folder in self._allowed)

    def locate(self, path: str) -> str | None:
        """Where the file is, if it is there. Raises Rejected for one that only lies outside."""
        start, path = path.removesuffix(ANY_PICTURE), tidy_slashes(path)
        spellings = [path]
        if path.endswith(ANY_PICTURE):
            suffixes = media_suffixes(self._context.takes_videos)
            spellings = [f"{start}.{x}" for suffix in suffixes for x in (suffix, suffix.upper())]
        bases = self._bases or self._context.spec.folders
        places = [os.path.normpath(os.path.join(base, x)) for base in bases for x in spellings if "\0" not in x]
        allowed = list(filter(self.allows, places))
        if places and not allowed:
            raise outside(path)
        return next(filter(os.path.isfile, allowed), None)

    def find(self, path: str) -> SampleFile | None:
        """For `Sample.find`."""
        try:
            place = self.locate(path)
        except Rejected as rejected:
            return refusing(rejected.reason, rejected.detail)
        if place and self._context.is_video(place):
            return self._videos.get(place, functools.partial(_video, place, self._context))
        return SampleFile(functools.partial(_read, place, self._context)) if place else None
