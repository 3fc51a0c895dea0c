"""manifest.json, which describes a complete dataset."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer, PlainValidator, field_validator

from wdsprep.dataset import layout
from wdsprep.dataset.columns import Column, main_latent
from wdsprep.errors import UsageError, describe

ModelRecord = dict[str, Any]  # `model` and `revision`, and whatever else its library needs to find it again


def _as_column(value: Any) -> Column:
    return value if isinstance(value, Column) else Column.from_json(value)


class Shard(BaseModel, frozen=True):
    name: str
    samples: int
    bytes: int
    sha256: str
    buckets: dict[str, int]
    view_buckets: dict[str, int] = {}  # samples by the sizes of all their views, if those of other views can vary


class ShardEntry(BaseModel, frozen=True):
    name: str
    source: str
    samples: int
    bytes: int
    sha256: str
    buckets: dict[str, int]
    view_buckets: dict[str, int] = {}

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


class Runtime(BaseModel, frozen=True):
    """All besides the recipe and the libraries that a unit's bytes depend on."""

    device: str
    precisions: dict[str, str]  # by encoder
    forms: dict[str, str]
    batch_size: int
    threads: int

    @field_validator("forms")
    @classmethod
    def _name_the_library(cls, forms: dict[str, str]) -> dict[str, str]:
        """The first release wrote "" for the library's form."""
        return {encoder: form or "library" for encoder, form in forms.items()}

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
    examples: dict[str, str] = {}  # for the notes that are warnings
    damaged: list[Damaged]
    recipe: dict[str, Any]  # as JSON, since a reader needs no more
    models: dict[str, ModelRecord]
    columns: dict[str, Annotated[Column, PlainValidator(_as_column), PlainSerializer(Column.as_json)]]
    classes: list[str]
    buckets: dict[str, int]
    latent_statistics: Statistics | None
    runtimes: list[Runtime]
    demonstration: str | None = None
    remix: Remixed | None = None
    versions: dict[str, str] | None = None
    empty_caption: Checksummed | None = None
    past: list[Checksummed] = []  # the lists of the samples that earlier steps left out
    shards: list[ShardEntry]

    @property
    def latent(self) -> Column | None:
        return main_latent(self.columns.values())

    @property
    def total_bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    def as_json(self) -> dict[str, Any]:
        optional = "examples", "demonstration", "remix", "versions", "empty_caption", "past"
        absent = {name for name in optional if not getattr(self, name)}
        document = self.model_dump(exclude=absent)
        for shard in document["shards"]:
            if not shard["view_buckets"]:
                del shard["view_buckets"]
        return document

    @classmethod
    def from_json(cls, document: Mapping[str, Any], where: str) -> "Manifest":
        """`where` is the dataset's folder, for errors."""
        try:
            if document["format_version"] > layout.FORMAT_VERSION:
                raise UsageError(f"a newer wdsprep wrote {where}; upgrade to read it")
            return cls.model_validate(document)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged_manifest(where, error) from None


def damaged_manifest(where: str, error: Exception) -> UsageError:
    return UsageError(f"{where}/{layout.MANIFEST} is damaged, or not wdsprep's ({describe(error)[:200]})")
