"""A table of captions inside a tar. Only a worker comes upon it, so its warnings travel with a sample."""

import dataclasses
import io
from collections.abc import Callable, Sequence
from typing import BinaryIO

from wdsprep.errors import Rejected, SourceError, UsageError, describe
from wdsprep.records import Sample, Skip
from wdsprep.sources import fields
from wdsprep.sources.base import Context, Listing
from wdsprep.sources.names import spelling
from wdsprep.sources.pairing import SampleFiles
from wdsprep.sources.remarks import ABOUT_A_TAR, UNREAD_TABLE, describe_remark
from wdsprep.sources.tables import metadata
from wdsprep.sources.tables.described import Described

_TAR = "a tar"  # its name in warnings


def may_describe_images(name: str) -> bool:
    return name.endswith((".csv", ".tsv", ".jsonl")) or metadata.has_a_tables_name(name)


class TablesInside:
    def __init__(
        self, described: Described, names: Sequence[str], origins: dict[str, str], warning: str, context: Context
    ) -> None:
        self._described, self._origins, self._warning, self._context = described, origins, warning, context
        self.groups = [group for group in described.groups if names[group.first] not in described.tables]

    @classmethod
    def read(cls, names: Sequence[str], read: Callable[[int], bytes], context: Context) -> "TablesInside":
        warnings: list[str] = []
        listing = Listing(warnings.append)

        def open(name: str) -> BinaryIO:
            return io.BufferedReader(io.BytesIO(read(names.index(name))))

        try:
            described = Described(_TAR, names, open, context, listing)
        except (UsageError, SourceError, Rejected) as error:
            warnings.append(describe_remark(UNREAD_TABLE, 1, describe(error)))
            described = Described(_TAR, names, None, context, listing)
        if described.rows and described.rows.keys().isdisjoint(map(spelling, described.images)):
            described.rows = metadata.fitted(described.rows, described.images)
            if not described.rows:
                described.unread(f"{_TAR}/{described.tables[0]}", "it names none of the tar's images")
        strays = [names[at] for group in described.groups for at in group.strays]
        for name in strays:
            if may_describe_images(name) and not metadata.has_a_tables_name(name):
                described.unread(f"{_TAR}/{name}")
        return cls(described, names, listing.origins, next(iter(warnings), ""), context)

    def apply(self, sample: Sample | Skip, group: SampleFiles) -> Sample | Skip:
        if isinstance(sample, Skip):
            return sample
        row, remarks = self._described.row(group), dict(sample.remarks)
        label = fields.whole_number(row.label)
        if label is None and str(row.label).strip().lower() not in (*fields.GAPS, "none"):
            remarks[ABOUT_A_TAR] = f"the label {row.label} of a table in a tar is not a number, so it is only metadata"
        if self._warning:
            remarks[ABOUT_A_TAR] = self._warning
        origins = {**sample.origins, **self._origins}
        if label is not None:
            sample, origins["labels"] = dataclasses.replace(sample, label=label), "the metadata table"
        return metadata.with_row(dataclasses.replace(sample, remarks=remarks, origins=origins), row, self._context)
