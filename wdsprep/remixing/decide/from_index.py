"""A shard's samples as a takedown needs them, from its indexes alone. So no shard is fetched that loses no sample."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from wdsprep.dataset.columns import MEASURES, RECORD
from wdsprep.dataset.field_columns import METADATA, OBJECT, as_values, inside
from wdsprep.dataset.identity import IDENTITY_FIELD
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.dataset.tar_reader import TarReader
from wdsprep.remixing.decide.facts import NAMES_IN_METADATA, Facts

_OF_THE_RECORD = ("source", "source_key", "url", "sha256", "width", "height", "first_key", IDENTITY_FIELD)


def _objects(tar: TarReader, name: str, keys: Sequence[str]) -> list[dict[str, Any]]:
    """For each sample: those of these keys that it has in that JSON."""
    objects: list[dict[str, Any]] = [{} for _ in range(tar.record.samples)]
    for key in keys:
        column = tar.field(inside(name, key))
        if column is None or column.type == OBJECT:
            continue
        for own, value in zip(objects, as_values(column), strict=True):
            if value is not None:
                own[key] = value
    return objects


def _metadata(tar: TarReader) -> list[Any]:
    """Metadata with very many keys lies in one column."""
    whole = tar.field(METADATA)
    return _objects(tar, METADATA, NAMES_IN_METADATA) if whole is None or whole.type == OBJECT else as_values(whole)


def indexed_facts(shard: ShardReader) -> Iterator[Facts]:
    """They tell all that a sample's `line` does, if it has only one picture."""
    own, measured = shard.tars[0], shard.tars_for({MEASURES.name} & shard.columns.keys())[-1]
    records, measures = _objects(own, RECORD.member, _OF_THE_RECORD), _objects(measured, MEASURES.member, ["sha256"])
    for key, record, metadata, its_measures in zip(shard.keys, records, _metadata(own), measures, strict=True):
        members = {RECORD.member: record | {"meta": json.dumps(metadata or {})}, MEASURES.member: its_measures}
        yield Facts(key, {name: json.dumps(value).encode() for name, value in members.items()})
