"""manifest.json, which describes a complete dataset."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, PlainValidator, field_validator

from wdsprep.dataset import layout
from wdsprep.dataset.columns import RECORD, Column, Role, main_latent, sized_views, with_role
from wdsprep.dataset.migrations.stored import manifest_as_today
from wdsprep.errors import UsageError, describe
from wdsprep.storage.addresses import fingerprint

WAY_TO_A_SERVER = ("url", "key_env", "requests", "timeout")  # the fields of a captioner that are never stored
ModelRecord = dict[str, Any]  # `model` and `revision`, and whatever else its library needs to find it again


def _as_column(value: Any) -> Column:
    return value if isinstance(value, Column) else Column.from_json(value)


Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]  # it names a file in the cache
GroupName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # it names a folder


class TarRecord(NamedTuple):
    """What is known of one tar before it is opened."""

    name: str  # its path in the dataset's folder
    samples: int
    bytes: int
    sha256: str
    index_digest: str  # empty if no index was written with it


class GroupTar(BaseModel, frozen=True):
    """One shard's part of a group of columns."""

    bytes: int
    sha256: Sha256
    index_digest: str


class Shard(BaseModel, frozen=True):
    """As a receipt records it."""

    name: str
    samples: int
    bytes: int
    sha256: str
    index_digest: str = ""
    buckets: dict[str, int]
    view_buckets: dict[str, int] = {}  # samples by the sizes of all their views, if those of other views can vary
    showings: dict[str, int] = {}  # the same with each sample counted as often as it repeats, if any does
    missing: dict[str, int] = {}  # by column: how many samples have no value in it
    groups: dict[str, GroupTar] = {}
    first_sha256: str = ""  # from before `add` or `drop` rewrote it, if its samples are in the same order and buckets

    @property
    def showings_by_sizes(self) -> dict[str, int]:
        """How many samples an epoch takes from the shard, by the sizes that its index has."""
        return self.showings or self.view_buckets or self.buckets

    @property
    def tars(self) -> list[TarRecord]:
        """Its own, and then its part of each group."""
        return [self.tar(group) for group in (None, *self.groups)]

    def tar(self, group: str | None = None) -> TarRecord:
        if group is None:
            return TarRecord(self.name, self.samples, self.bytes, self.sha256, self.index_digest)
        own = self.groups[group]
        return TarRecord(layout.group_tar(group, self.name), self.samples, own.bytes, own.sha256, own.index_digest)


class ShardEntry(Shard, frozen=True):
    """As a manifest records it."""

    sha256: Sha256
    source: str

    @field_validator("name")
    @classmethod
    def _is_a_shards_name(cls, name: str) -> str:
        """Any other name might lead out of the dataset's folder."""
        if layout.unit_of_shard(name) is None:
            raise ValueError("this is not the name of a shard")
        return name

    @property
    def unit(self) -> int:
        return layout.unit_of_shard(self.name) or 0

    @property
    def total_bytes(self) -> int:
        return self.bytes + sum(group.bytes for group in self.groups.values())

    @property
    def digests(self) -> list[str]:
        """Of the shard, and of its part of each group."""
        return [self.sha256, *(group.sha256 for group in self.groups.values())]


class Gap(BaseModel, frozen=True):
    """Where a dropped sample was, which a Loader needs to go on from a state that was saved before."""

    shard: str
    first_sha256: str  # of that shard
    row: int  # just before the drop
    sizes: dict[str, str]  # such as 512x384, for each of the manifest's `sized_views` at that time
    repeats: int = 1


def columns_by_tar(
    columns: Mapping[str, Column], groups: Mapping[str, Collection[str]]
) -> dict[str | None, list[Column]]:
    """The columns of the shards themselves under None, and then each group's, in the order of their members."""
    group_of = {name: group for group, names in groups.items() for name in names}
    by_tar: dict[str | None, list[Column]] = {group: [] for group in (None, *groups)}
    for name, column in columns.items():
        by_tar[group_of.get(name)].append(column)
    return by_tar


def without_servers(recipe: dict[str, Any]) -> dict[str, Any]:
    """Where a captioner's server is, is never stored. A file that says so anyway must not direct a key there."""
    captioners = recipe.get("captioners")
    for entry in captioners.values() if isinstance(captioners, dict) else ():
        for name in WAY_TO_A_SERVER if isinstance(entry, dict) else ():
            entry.pop(name, None)
    return recipe


class Runtime(BaseModel, frozen=True):
    """All besides the recipe and the libraries that a unit's bytes depend on."""

    device: str
    precisions: dict[str, str]  # by encoder
    forms: dict[str, str]
    batch_size: int
    threads: int

    def __str__(self) -> str:
        parts = [self.device, *(f"{name} {x} {self.forms[name]}" for name, x in self.precisions.items())]
        parts.append(f"batch {self.batch_size}")
        if self.device == "cpu":
            parts.append(f"{self.threads} threads")
        return ", ".join(parts)


class Damaged(BaseModel, frozen=True):
    source: str
    error: str
    samples_kept: int


class Statistics(BaseModel, frozen=True):
    """Of each channel of the stored latents."""

    mean: list[float]
    std: list[float]


class Checksummed(BaseModel, frozen=True):
    name: str
    sha256: str


class RemixedDataset(BaseModel, frozen=True):
    path: str  # empty in an anonymous dataset
    samples: int
    digest: str  # of its shards, columns and classes


class Remixed(BaseModel, frozen=True):
    """How `remix` made a dataset."""

    datasets: list[RemixedDataset]
    settings: dict[str, Any]  # the flags that decide the result
    side: str = ""  # of a split, such as `train`


class Manifest(BaseModel, frozen=True, defer_build=True):
    format_version: int = layout.FORMAT_VERSION
    samples: int
    read: int
    skipped: dict[str, int]
    notes: dict[str, int]
    examples: dict[str, str] = {}  # of what earlier releases' notes warned of
    damaged: list[Damaged]
    recipe: Annotated[dict[str, Any], AfterValidator(without_servers)]  # as JSON, since a reader needs no more
    models: dict[str, ModelRecord]
    columns: dict[str, Annotated[Column, PlainValidator(_as_column), PlainSerializer(Column.as_json)]]
    groups: dict[GroupName, list[str]] = {}  # the columns that lie beside the shards, by the name of their group
    classes: list[str]
    buckets: dict[str, int]
    latent_statistics: Statistics | None
    runtimes: list[Runtime]
    demonstration: str | None = None
    remix: Remixed | None = None
    versions: dict[str, str] | None = None
    empty_caption: Checksummed | None = None
    past: list[Checksummed] = []  # the lists of the samples that earlier steps left out
    drops: list[list[Gap]] = []  # for each time that samples were dropped in place, the oldest first
    shards: list[ShardEntry]

    @property
    def latent(self) -> Column | None:
        return main_latent(self.columns.values())

    @property
    def video(self) -> dict[str, Any] | None:
        """The recipe's section. None in a dataset of stills."""
        return self.recipe.get("video")

    @property
    def clips(self) -> int:
        """The other samples are stills."""
        return sum(count for bucket, count in self.buckets.items() if bucket.count("x") > 1)

    @property
    def total_bytes(self) -> int:
        return sum(shard.total_bytes for shard in self.shards)

    @property
    def sized_views(self) -> list[str]:
        """Those whose sizes the indexes have, in the order of the sizes in a shard's `view_buckets`."""
        return sized_views(self.columns.values())

    @property
    def absent_views(self) -> Counter[str]:
        """How many samples lack each optional view."""
        views, counts = self.sized_views[1:], Counter[str]()
        for sizes, count in (item for shard in self.shards for item in shard.view_buckets.items()):
            counts.update({view: count for view, size in zip(views, sizes.split()[1:], strict=True) if size == "0x0"})
        return counts

    @property
    def missing(self) -> Counter[str]:
        """How many samples have no value in each column."""
        return sum((Counter(shard.missing) for shard in self.shards if shard.missing), Counter[str]())

    @property
    def tag_variants(self) -> list[int]:
        """The numbers of the captions that are variants of the first, which is among them. Empty without `tags`."""
        tags = self.recipe.get("source", {}).get("tags")
        count = len(with_role(self.columns.values(), Role.CAPTION))
        return [0, *range(count - tags["variants"] + 1, count)] if tags and count >= tags["variants"] else []

    @property
    def has_repeats(self) -> bool:
        return any(shard.showings for shard in self.shards)

    @property
    def digest(self) -> str:
        """The same wherever the dataset lies. It changes with any sample, column or class."""
        checksums = [digest for shard in self.shards for digest in shard.digests]
        return fingerprint(json.dumps([checksums, [x.as_json() for x in self.columns.values()], self.classes]), 16)

    def as_json(self) -> dict[str, Any]:
        optional = "examples", "groups", "demonstration", "remix", "versions", "empty_caption", "past", "drops"
        absent = {name for name in optional if not getattr(self, name)}
        document = self.model_dump(exclude=absent)
        for shard in document["shards"]:
            for name in ("index_digest", "view_buckets", "showings", "missing", "groups", "first_sha256"):
                if not shard[name]:
                    del shard[name]
        return document

    def _check_groups(self) -> None:
        grouped = [name for names in self.groups.values() for name in names]
        if not all(self.groups.values()) or len(grouped) != len((self.columns.keys() - {RECORD.name}) & set(grouped)):
            raise ValueError("its groups do not fit its columns")
        if any(shard.groups.keys() != self.groups.keys() for shard in self.shards):
            raise ValueError("its groups do not fit its shards")

    @classmethod
    def from_json(cls, document: Mapping[str, Any], where: str) -> "Manifest":
        """`where` is the dataset's folder, for errors."""
        try:
            if document["format_version"] > layout.FORMAT_VERSION:
                raise UsageError(f"a newer wdsprep wrote {where}; upgrade to read it")
            manifest = cls.model_validate(manifest_as_today(document))
            manifest._check_groups()
            return manifest
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged_manifest(where, error) from None


def damaged_manifest(where: str, error: Exception) -> UsageError:
    return UsageError(f"{where}/{layout.MANIFEST} is damaged, or not wdsprep's ({describe(error)[:200]})")
