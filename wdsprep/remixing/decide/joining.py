"""`--join`: the join of `encode`, with the table's columns that `--where` names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.limits import Limits
from wdsprep.records import Sample
from wdsprep.remixing.decide.facts import Facts
from wdsprep.sources.base import Context
from wdsprep.sources.selection.join import Join, JoinSpec, find_tables, identify
from wdsprep.sources.selection.join_index import build_index, index_name
from wdsprep.sources.spec import SourceSpec
from wdsprep.storage import Folder

JOINED = "join"  # `--where` reaches a column of the table as join.NAME, whatever else has its name


class JoinedTable:
    def __init__(self, spec: JoinSpec, fields: Sequence[str], folder: Folder, warn: Callable[[str], None]) -> None:
        """`fields` are those of the conditions. The table's index is kept in `folder`, for all ranks."""
        self.spec, self._folder, self._warn = spec, folder, warn
        self._files = find_tables(spec, Limits())
        self.version = identify(self._files)
        # The index keeps the cells that a source names as its captions.
        self._source = SourceSpec(captions=tuple(name.removeprefix(f"{JOINED}.") for name in fields) or None)

    def build_index(self) -> None:
        """Unless it is there already."""
        context = Context(self._source, Limits())
        try:
            build_index(self.spec, self._files, self.version, context, self._folder, self._warn)
        except UsageError as error:  # remix has no --set
            fix = "Name the column as the samples name that field, and that name with --join-on"
            raise UsageError(str(error).replace("Name one with --set join.column=NAME", fix)) from None

    @functools.cached_property
    def _join(self) -> Join:
        self.build_index()
        return Join(self.spec, self._source, self._folder.local_copy(index_name(self.spec, self._source, self.version)))

    def cells(self, facts: Facts, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """Raises Rejected if the table has no row for the sample."""
        source_key = facts.record["source_key"]
        sample = Sample(
            key=facts.key,
            url=facts.record["url"],
            fields=fields,
            earlier_keys=[source_key] if source_key else [],
            has_namesake="/" in source_key,  # it may have one
        )
        return self._join.apply(sample, facts.record["source"]).joined
