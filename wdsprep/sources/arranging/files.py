"""The files of a folder, a zip or a tar, and how a table's paths lead to them."""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from wdsprep.errors import Rejected
from wdsprep.records import SampleFile
from wdsprep.sources.base import Context
from wdsprep.sources.confined import LocalFiles, in_real_folder, outside
from wdsprep.sources.conventions import METADATA_TABLES
from wdsprep.sources.kinds import without_archive_suffix
from wdsprep.sources.names import has_video_suffix, is_image, is_media, spelling, without_image_suffix
from wdsprep.sources.references import ANY_PICTURE
from wdsprep.storage.files import File

Way = Callable[[str], int | None]  # from a path to the position of its file
_PATHS_TO_TRY = 1000
_SEVERAL = -1


def _unique(pairs: Sequence[tuple[str, int]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, at in pairs:
        found[name] = _SEVERAL if name in found else at
    return found


def _not_opened(name: str) -> BinaryIO:
    raise FileNotFoundError(name)


@dataclass
class Files:
    source: str
    names: list[str]  # for a local folder, any file outside it that a table names is added, as ../other/a.jpg
    open: Callable[[str], BinaryIO] = _not_opened
    folder: str = ""  # a local folder's path, or the one folder that holds all of an archive
    local: LocalFiles | None = None  # for a local folder
    table: str = ""  # the one that the user has named as the source
    beside: Sequence[File] = ()  # the tables that lie beside an archive
    is_a_shard: bool = False  # so a table in it may be that of all shards
    takes_videos: bool = False

    def whole_name(self, table: str) -> str:
        if table == self.table:
            return self.source
        return table if any(table == file.name for file in self.beside) else f"{self.source}/{table}"

    def _by_stem(self, paths: Sequence[tuple[str, int]]) -> dict[str, int]:
        """A path with no suffix means a video rather than its thumbnail."""
        videos = [(x.rpartition(".")[0], at) for x, at in paths if has_video_suffix(x)] if self.takes_videos else []
        return _unique([(without_image_suffix(x), at) for x, at in paths if is_image(x)]) | _unique(videos)

    @functools.cached_property
    def _by_path(self) -> dict[str, int]:
        paths = [(spelling(name), at) for at, name in enumerate(self.names)]
        return {stem: at for stem, at in self._by_stem(paths).items() if at != _SEVERAL} | dict(paths)

    @functools.cached_property
    def _by_last_name(self) -> dict[str, int]:
        media = ((name, at) for at, name in enumerate(self.names) if is_media(name, self.takes_videos))
        names = [(spelling(name).rpartition("/")[2], at) for name, at in media]
        found = _unique([*names, *self._by_stem(names).items()])
        return {name: at for name, at in found.items() if at != _SEVERAL}

    def _on_disk(self, path: str) -> int | None:
        """Raises Rejected for a path that leads outside."""
        if not (self.local and (place := self.local.locate(path))):
            return None
        real = in_real_folder(place)
        inside = os.path.relpath(place, self.folder)
        name = os.path.relpath(real, os.path.realpath(self.folder)) if inside.startswith("../") else inside
        if spelling(name) not in self._by_path:
            self._by_path[spelling(name)] = len(self.names)
            self.names.append(name)
        return self._by_path[spelling(name)]

    def at(self, path: str) -> int | None:
        """`path` is absolute, or relative to the source. Raises Rejected if it leads outside."""
        exact = spelling(path).removesuffix(ANY_PICTURE)
        if not exact.startswith(("/", "../")):
            start, _, suffix = exact.rpartition(".")
            spellings = exact, f"{start}.{suffix.upper()}", f"{start}.{suffix.lower()}"
            return next((self._by_path[x] for x in spellings if x in self._by_path), None)
        if not self.local:
            raise outside(path)
        return self._on_disk(path)

    def _behind_own_name(self, path: str) -> int | None:
        """For a table that was written beside the source, or for a source that was packed or moved since."""
        if self.local and path.startswith("/") and os.path.exists(path):  # that is another file
            return None
        for own in filter(None, (self.folder, without_archive_suffix(self.source))):
            _, found, rest = f"/{spelling(path)}".partition(f"/{own.rpartition('/')[2]}/")
            if found and (at := self.at(rest)) is not None:
                return at
            if found and not self.local and (at := self.at(f"{own.rpartition('/')[2]}/{rest}")) is not None:
                return at
        return None

    def _by_name_alone(self, path: str, table: str) -> int | None:
        """A folder's own table speaks only of what lies in that folder."""
        at, (folder, _, name) = self._by_last_name.get(spelling(path).removesuffix(ANY_PICTURE)), table.rpartition("/")
        is_elsewhere = (
            at is not None
            and folder
            and spelling(table) in self._by_path
            and not self.names[at].startswith(f"{folder}/")
        )
        return None if is_elsewhere and name.lower() in METADATA_TABLES else at

    def _moved(self, depth: int, path: str) -> int | None:
        """For the absolute paths of another machine, whose folders down to `depth` are not the source's."""
        if not re.match(r"/|[A-Za-z]:/", path := spelling(path)) or (self.local and os.path.exists(path)):
            return None
        return self._by_path.get("/".join(path.split("/")[depth + 1 :]))

    def way_for(self, paths: Sequence[str], table: str, folder: str = "") -> Way:
        """How a table's paths are meant: all of them alike, or a missing file would pass for its namesake elsewhere.

        `folder` is where the recipe says that such files are.
        """
        ways: list[Way] = [
            lambda path: self.at(posixpath.join(posixpath.dirname(table), spelling(path))),
            self.at,
            self._behind_own_name,
            lambda path: self.at(posixpath.join(posixpath.dirname(table), folder, spelling(path))),
            lambda path: self._by_name_alone(path, table),
        ]
        some = paths[:: len(paths) // _PATHS_TO_TRY + 1]
        ways += [
            functools.partial(self._moved, depth) for path in some[:1] for depth in range(spelling(path).count("/"))
        ]
        return next((way for way in ways if any(_finds(way, path) for path in some)), ways[0])

    def find(self, path: str) -> int | None:
        """For a single path from elsewhere. Raises Rejected if it leads outside."""
        behind = self._behind_own_name(path)
        if behind is not None and path.startswith("/"):
            return behind
        return behind if (at := self.at(path)) is None else at


def _finds(way: Way, path: str) -> bool:
    try:
        return way(path) is not None
    except Rejected:
        return False


def finder(
    files: Callable[[], Files], file_at: Callable[[int], SampleFile], context: Context
) -> Callable[[str], SampleFile | None]:
    """`Sample.find` for an archive. A path that it lacks may lead into one of `source.folders`."""
    elsewhere = LocalFiles([], context)

    def find(path: str) -> SampleFile | None:
        with contextlib.suppress(Rejected):
            if (at := files().find(path)) is not None:
                return file_at(at)
        return elsewhere.find(path)

    return find
