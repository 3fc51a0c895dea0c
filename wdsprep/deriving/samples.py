"""A parent's samples as the workers' stages take them, and the source that reads them from its shards."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from wdsprep.dataset import keys
from wdsprep.dataset.columns import Role, with_role
from wdsprep.dataset.fields import StoredFields, parse_metadata
from wdsprep.dataset.manifest import Manifest
from wdsprep.dataset.migrations.captions import before_the_template
from wdsprep.dataset.reader import Reader
from wdsprep.errors import NotDamage
from wdsprep.records import MAIN, Earlier, Sample, Unit
from wdsprep.sources.base import Context, Listing, Source
from wdsprep.sources.choosing import Scope, captions_in
from wdsprep.sources.spec import SourceSpec

Described = dict[str, Any]  # all but the pixels that the stages need of a stored sample, as JSON


def tag_of(key: str, parent: int) -> str:
    """What a sample is called until it is copied. Two parents may have the same KEY."""
    return keys.distinct(key, -parent) if parent else key


class Describer:
    def __init__(self, manifest: Manifest, parent: int) -> None:
        self._fields, self._manifest, self._parent = StoredFields(manifest), manifest, parent
        captions, variants = with_role(manifest.columns.values(), Role.CAPTION), manifest.tag_variants[1:]
        self._captions = [column for column in captions if column.caption not in variants]
        self.names = [column.name for column in self._fields.columns]  # of the columns to read

    def describe(self, key: str, members: list[bytes], home: str = "") -> Described:
        """`home` is the sample's shard, as its unit names it."""
        by_member = {column.member: data for column, data in zip(self._fields.columns, members, strict=False)}
        own, record = dict(self._fields.of(key, by_member).own), json.loads(by_member["json"])
        captions = [own[column.name] for column in self._captions]
        if recovered := before_the_template(record, captions, self._manifest.recipe):
            record["source_captions"] = recovered
        return {"tag": tag_of(key, self._parent), "own": own, "record": record, "captions": captions, "home": home}


def _captions(sample: Sample, described: Described, spec: SourceSpec) -> list[str]:
    """A new template starts from the source's own captions, so that trigger words do not pile up."""
    if spec.caption or spec.caption_names:
        return captions_in(Scope(sample, spec))[0]
    stored = described["captions"]
    if spec.caption_template:
        stored = described["record"].get("source_captions", stored)
    if len(stored) >= spec.own_caption_count or not spec.captions:
        return stored
    first, listed = "".join(stored[:1]).strip(), captions_in(Scope(sample, spec))[0]
    return listed if listed and first in ("", listed[0].strip()) else stored  # the metadata may list more of them


def as_sample(described: Described, spec: SourceSpec, progress: float, crops: Mapping[str, bytes]) -> Sample:
    own, record = described["own"], described["record"]
    metadata, home = parse_metadata(record), described.get("home", "")
    sample = Sample(
        key=record["source_key"] or own["key"],
        label=own["class"] or (own["cls"] if own["cls"] >= 0 else None),  # the new dataset may number them otherwise
        url=record["url"],
        meta=record["meta"],
        fields={**record, **metadata, "source_key": record["source_key"]},
        earlier=Earlier(described["tag"], record, own, record.get("first_key", own["key"]), crops, home=home),
        progress=progress,
    )
    return dataclasses.replace(sample, captions=_captions(sample, described, spec))


@dataclass(frozen=True, slots=True)
class ParentAccess:
    location: str
    digest: str
    number: int  # among the parents


def open_parent(parent: ParentAccess) -> Reader:
    reader = Reader.open(parent.location)
    if reader.manifest.digest != parent.digest:
        raise NotDamage(f"{reader.url} has changed while the job was running")
    return reader


@functools.lru_cache(maxsize=1)
def _opened_by(process: int, parent: ParentAccess) -> Reader:
    """A worker reads a parent's manifest once, and not for each of its shards."""
    return open_parent(parent)


@dataclass(frozen=True, slots=True)
class ShardAccess:
    parent: ParentAccess
    shard: int
    crops: list[str]  # the columns of kept images that new encoders see
    rows: int | None = None  # only so many of its first samples


class PreparedShards(Source[ShardAccess]):
    access_type = ShardAccess

    def list_units(self, found: Any, context: Context, listing: Listing) -> None:
        """planning.py lists them from the parents' manifests."""

    def read(self, unit: Unit, access: ShardAccess, context: Context) -> Iterator[Sample]:
        try:
            reader = _opened_by(os.getpid(), access.parent)
            describer = Describer(reader.manifest, access.parent.number)
            views = [reader.columns[name].view or MAIN for name in access.crops]
            needed = [view for view, name in zip(views, access.crops, strict=True) if not reader.columns[name].optional]
            stored = reader.shard(access.shard).scan(describer.names + access.crops)
            for count, (key, members) in enumerate(itertools.islice(stored, access.rows), 1):
                crops = dict(zip(views, members[len(describer.names) :], strict=True))
                if all(crops[view] for view in needed):  # else its picture was gone when that crop was added
                    described = describer.describe(key, members, unit.source)
                    yield as_sample(described, context.spec, count / unit.estimate, crops)
        except OSError as error:  # a parent is mended with `verify --repair`, and is never given up as damaged
            raise NotDamage(str(error)) from None
