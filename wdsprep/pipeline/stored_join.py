"""Finds a stored sample's row in a joined table. `remix` and `encode` of a prepared dataset both go by this."""

from collections.abc import Mapping
from typing import Any

from wdsprep.dataset.fields import Fields
from wdsprep.errors import Rejected
from wdsprep.records import Sample
from wdsprep.sources.selection.join import Join


def _looked_up(join: Join, own: Mapping[str, Any], cells: Mapping[str, Any], first_key: str) -> Sample:
    sample = Sample(
        key=own["source_key"] or own["key"],
        url=own["url"] or "",
        fields=cells,
        earlier_keys=list(filter(None, (own["key"], first_key))),
        has_namesake="/" in own["source_key"],  # it may have one
    )
    return join.apply(sample, own["source"])


def join_stored(join: Join, fields: Fields, first_key: str) -> Sample:
    """A sample with only the row's cells and captions. Raises Rejected if the table has no row for it.

    `key` stands for its KEY, for its KEY before a merge and for its source key, in that order. Any other field means
    what it does in a condition, and else what the metadata says: a table may have been made from that, whose `sha256`
    is of the file before img2dataset resized it.
    """
    on = join.spec.on
    try:
        return _looked_up(join, fields.own, {**fields.metadata, on: fields.value(on)}, first_key)
    except Rejected:
        if on not in fields.own or on not in fields.metadata:
            raise
        return _looked_up(join, fields.own, fields.metadata, first_key)
