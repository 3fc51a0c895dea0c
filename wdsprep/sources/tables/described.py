"""Pairs the files of a folder, a zip or a tar, and gives each image its row of the tables among them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import BinaryIO

from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.records import picture_name
from wdsprep.sources import companions
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.names import CAPTION_SUFFIXES, spelling
from wdsprep.sources.pairing import SampleFiles
from wdsprep.sources.remarks import UNREAD_TABLE, describe_remark
from wdsprep.sources.tables import metadata

_NO_ROW = metadata.Row()


class Described:
    """`folders` are those that a table beside an archive may put before the paths inside it. Without `open`,
    no table is read.
    """

    def __init__(
        self,
        source: str,
        names: Sequence[str],
        open: Callable[[str], BinaryIO] | None,
        context: Context,
        listing: Listing,
        folders: Sequence[str] = (),
    ) -> None:
        self._source, self._names, self._context, self._listing = source, names, context, listing
        self.groups = companions.pair(names, context)
        self.rows: dict[str, metadata.Row] = {}
        self.tables: list[str] = []  # those that are read
        if not open:
            return
        self.tables += [name for name in names if metadata.base_name(name) in metadata.TABLES]
        for name in self.tables:
            with open(name) as handle:
                metadata.add_rows(self.rows, handle, source, name, context, listing)
        self._try_likely_tables(open, folders)
        if self.rows and context.view_files:
            self._take_views_from_columns()

    @property
    def images(self) -> list[str]:
        return [self._names[group.first] for group in self.groups if not group.problem]

    def row(self, group: SampleFiles) -> metadata.Row:
        if not self.rows:
            return _NO_ROW
        return self.rows.get(spelling(self._names[group.first]), _NO_ROW)

    def has_sidecars(self, *suffixes: str) -> bool:
        return any(suffix in group.sidecars for group in self.groups for suffix in suffixes)

    def unread(self, table: str, why: str = "") -> None:
        if not self._context.is_joined:
            self._listing.warn(describe_remark(UNREAD_TABLE, 1, f"{table} ({why})" if why else table))

    def _try_likely_tables(self, open: Callable[[str], BinaryIO], folders: Sequence[str]) -> None:
        strays = [self._names[at] for group in self.groups for at in group.strays]
        inside = [name for name in strays if metadata.base_name(name) in metadata.LIKELY_TABLES]
        has_captions = bool(self.rows) or self.has_sidecars(*CAPTION_SUFFIXES, "json")
        for name in inside:
            if has_captions or self._context.is_joined:
                self.unread(f"{self._source}/{name}", "the images have other captions or metadata")
            elif self._try(self._source, name, open, ()):
                self.tables.append(name)
        for file in self._listing.beside:
            folder, _, name = file.name.rpartition("/")
            if has_captions or self._context.is_joined or not metadata.has_a_tables_name(name):
                self.unread(file.name)
            else:
                self._try(folder, name, lambda _, file=file: file.open(), folders)  # type: ignore[misc]

    def _try(self, folder: str, name: str, open: Callable[[str], BinaryIO], folders: Sequence[str]) -> bool:
        rows, trial = dict[str, metadata.Row](), dataclasses.replace(self._listing, origins={})
        try:
            with open(name) as handle:
                metadata.add_rows(rows, handle, folder, name, self._context, trial)
        except (UsageError, SourceError) as error:
            self.unread(f"{folder}/{name}", describe(error))
            return False
        found = metadata.fitted(rows, self.images, folders)
        if not found:
            self.unread(f"{folder}/{name}", f"it names none of the images of {self._source}")
            return False
        self.rows = found | self.rows
        self._listing.captions |= trial.captions
        self._listing.origins |= trial.origins
        return True

    def _take_views_from_columns(self) -> None:
        """A file that only such a column names is no sample. One that has a row of its own is both."""
        positions = {spelling(name): at for at, name in enumerate(self._names)}
        taken = set()
        for group in self.groups:
            for file, path in metadata.pictures_named_by(self.row(group), self._names[group.first], self._context):
                if path in positions:
                    group.sidecars[picture_name(file)] = positions[path]
                    taken.add(positions[path])
        self.groups = [x for x in self.groups if x.first not in taken or self.row(x) is not _NO_ROW]
