"""`--join`: the join of `encode`, with the table's columns that `--where` names."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from wdsprep.dataset.fields import Fields
from wdsprep.errors import UsageError
from wdsprep.limits import Limits
from wdsprep.media.video.spec import VideoSpec
from wdsprep.pipeline.stored_join import join_stored
from wdsprep.sources.base import Context
from wdsprep.sources.references import fields_in
from wdsprep.sources.selection.join import Join, JoinSpec, find_tables, identify
from wdsprep.sources.selection.join_index import build_index, index_name
from wdsprep.sources.spec import SourceSpec
from wdsprep.storage import Folder


class JoinedTable:
    def __init__(self, spec: JoinSpec, fields: Sequence[str], folder: Folder, video: VideoSpec | None) -> None:
        """`fields` are those of the conditions. The table's index is kept in `folder`, for all ranks."""
        spans = fields_in(video.span_references.values()) if video else []
        self.spec, self._fields, self._folder = spec, [*fields, *spans], folder
        self._context = Context(SourceSpec(), Limits(), video=video, asks=False)
        self._files = find_tables(spec, Limits())
        self.version = identify(self._files)

    def build_index(self) -> None:
        """Unless it is there already."""
        try:
            build_index(self.spec, self._files, self.version, self._context, self._folder, self._fields)
        except UsageError as error:  # remix has no --set
            fix = "Name the column as the samples name that field, and that name with --join-on"
            raise UsageError(str(error).replace("Name one with --set join.column=NAME", fix)) from None

    @functools.cached_property
    def _join(self) -> Join:
        self.build_index()
        name = index_name(self.spec, SourceSpec(), self.version, self._fields)
        return Join(self.spec, SourceSpec(), self._folder.local_copy(name), self._context.video)

    def cells(self, fields: Fields, first_key: str) -> Mapping[str, Any]:
        """Raises Rejected if the table has no row for the sample."""
        return join_stored(self._join, fields, first_key, self._context).joined
