"""The frozen plan: the recipe, the models' revisions, the columns and the numbered units."""

import dataclasses
import functools
import json
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import wdsprep
from wdsprep.dataset import layout
from wdsprep.dataset.columns import Column
from wdsprep.dataset.manifest import Checksummed, Gap, ModelRecord, Remixed, without_servers
from wdsprep.dataset.migrations import places
from wdsprep.dataset.migrations.runs import known_faults, plan_as_today
from wdsprep.dataset.takedowns import Takedowns, is_of_takedowns
from wdsprep.errors import UsageError
from wdsprep.plan.origins import Origin, Reading
from wdsprep.recipe import Recipe
from wdsprep.records import Basis, Unit, Version
from wdsprep.sources.kinds import PREPARED, REVISIT, VOID
from wdsprep.sources.trees.beginnings import without_dropped_names
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint

# These fields of a plan are stored as they are.
_PLAIN_FIELDS = (
    *("generation", "models", "classes", "join", "join_bytes", "raw"),
    *("view_files_version", "wanted", "is_to_be_redone", "revision", "is_revised", "first_recipe"),
    "dropped_columns",
)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    models: dict[str, ModelRecord]
    columns: list[Column]
    classes: list[str]
    units: list[Unit]
    join: str = ""  # the version of the joined table
    sources: Sequence[str] = ()  # as they were named, less their credentials
    generation: int = 0  # counts up when a later run changes the plan
    raw: str = ""  # where URL lists are downloaded to, if that is not the usual place
    join_bytes: int | None = None  # the joined table's size, if it is one file
    class_sources: Sequence[str] = ()  # those whose folders are classes
    # By unit: the version that its receipt states, where its source has another one now and still the same content.
    encoded_as: Mapping[int, str] = field(default_factory=dict)
    stored_digest: str = ""  # empty until the plan has been saved
    is_checked: bool = True  # its finished units are known to be as today's code reads them; see run/rereading.py
    expects_no_videos: bool = False  # it holds stills only because none was found; see run/finding_videos.py
    # For a dataset that is made from prepared ones:
    origins: Sequence[Origin] = ()
    kept: Sequence[Column] = ()  # the columns that it takes over from them
    view_files_version: str = ""  # of their sources, if a new column is made from a view's file
    wanted: str = ""  # the index of the samples whose pictures are looked for
    is_to_be_redone: bool = False  # its units are not those of the parents' shards, so a change starts it over
    remix: Remixed | None = None  # only in a dataset that `remix` makes
    # What `add` and `drop` have done:
    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)  # as in the manifest, like the next two
    drops: Sequence[Sequence[Gap]] = ()
    past: Sequence[Checksummed] = ()
    revision: str = ""  # the file that says what is left to do, if one of them saved this generation
    is_revised: bool = False  # in a way that its inputs cannot tell, so that no unit can be made again
    first_recipe: Mapping[str, Any] | None = None  # from before they changed it
    dropped_columns: list[str] = field(default_factory=list)  # as they were named, so that `drop` can be run again

    @functools.cached_property
    def digest(self) -> str:
        """Of what a shard holds. Each receipt states it. It is stored, so no later release computes it otherwise."""
        return self.stored_digest or fingerprint(str([self.recipe.digest(), *(x.member for x in self.columns)]), 16)

    @property
    def pins(self) -> dict[str, str]:
        return {name: model["revision"] for name, model in self.models.items()}

    @property
    def is_demonstration(self) -> bool:
        """Whether its latents come from the stand-in that `make encode` falls back on."""
        return any(model.get("stand_in") for model in self.models.values())

    @property
    def class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    @property
    def is_derived(self) -> bool:
        """Whether `encode` makes it from prepared datasets."""
        return any(unit.kind in (PREPARED, REVISIT) for unit in self.units)

    @property
    def kept_encoders(self) -> set[str]:
        return {column.encoder for column in self.kept if column.encoder}

    @property
    def copies_known_faults(self) -> bool:
        copied = self.models if self.remix else self.kept_encoders
        return not known_faults(self.models).keys().isdisjoint(copied)

    def begun_anew(self) -> "Plan":
        """With a digest that none of its receipts has. Its columns must be final."""
        units = list(map(places.keyed_anew, self.units))
        digest = fingerprint(str([self.digest, *(column.member for column in self.columns)]), 16)
        return dataclasses.replace(self, units=units, stored_digest=digest, encoded_as={}, is_checked=True)

    def means_the_same_as(self, other: "Plan") -> bool:
        """Notes that only a later change needs are no reason to save a new plan, which would stop other jobs."""
        is_alike = self.units == other.units and self.encoded_as == other.encoded_as
        return is_alike and dataclasses.replace(self, join_bytes=other.join_bytes).outline() == other.outline()

    def outline(self) -> dict[str, Any]:
        """As JSON, without the units."""
        return dataclasses.replace(self, units=[], encoded_as={}, class_sources=(), origins=(), drops=()).as_json()

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": layout.FORMAT_VERSION,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "digest": self.digest,
            "checked_by": wdsprep.__version__ if self.is_checked else "",
            "recipe": self.recipe.model_dump(mode="json"),
            "columns": [column.as_json() for column in self.columns],
            "class_sources": list(self.class_sources),
            "encoded_as": sorted(self.encoded_as.items()),
            "sources": list(self.sources),
            "units": list(map(unit_as_json, self.units)),
            "origins": list(map(_origin_as_json, self.origins)),
            "kept": [column.as_json() for column in self.kept],
            "groups": {name: list(columns) for name, columns in self.groups.items()},
            "drops": [[gap.model_dump() for gap in gaps] for gaps in self.drops],
            "past": [entry.model_dump() for entry in self.past],
            **({"remix": self.remix.model_dump()} if self.remix else {}),
            **({"expects_no_videos": True} if self.expects_no_videos else {}),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Plan":
        if data["format_version"] > layout.FORMAT_VERSION:
            raise UsageError("a newer wdsprep started this dataset; upgrade to go on with it")
        data = plan_as_today(data)
        recipe, expects_no_videos = without_servers(data["recipe"]), data.get("expects_no_videos", False)
        if expects_no_videos:  # its call did not say `video: none`
            recipe = {name: value for name, value in recipe.items() if name != "video"}
        return cls(
            **{name: data[name] for name in _PLAIN_FIELDS},
            recipe=Recipe.model_validate(recipe),
            expects_no_videos=expects_no_videos,
            columns=list(map(Column.from_json, data["columns"])),
            units=[unit_from_json(index, row) for index, row in enumerate(data["units"])],
            sources=data["sources"],
            class_sources=data["class_sources"],
            encoded_as=dict(data["encoded_as"]),
            stored_digest=data["digest"],
            is_checked=data["checked_by"] == wdsprep.__version__,
            origins=list(map(_origin, data["origins"])),
            kept=list(map(Column.from_json, data["kept"])),
            remix=Remixed.model_validate(data["remix"]) if "remix" in data else None,
            groups=data["groups"],
            drops=[list(map(Gap.model_validate, gaps)) for gaps in data["drops"]],
            past=list(map(Checksummed.model_validate, data["past"])),
        )


def by_source(units: Sequence[Unit]) -> dict[str, list[Unit]]:
    """Without the void ones."""
    sources = defaultdict(list)
    for unit in units:
        if unit.kind != VOID:
            sources[unit.source].append(unit)
    return dict(sources)


def unit_as_json(unit: Unit) -> list[Any]:
    version = unit.version.stamp, unit.version.size, unit.version.basis
    return [
        unit.kind,
        unit.source,
        *version,
        unit.span,
        unit.estimate,
        unit.first,
        unit.namesake,
        unit.is_keyed_by_place,
    ]


def unit_from_json(index: int, row: Sequence[Any]) -> Unit:
    kind, source, stamp, size, basis, span, estimate, *rest = row
    return Unit(kind, source, Version(stamp, Basis(basis), size), span and tuple(span), estimate, index, None, *rest)


def _origin_as_json(origin: Origin) -> dict[str, Any]:
    return {
        "names": list(origin.names),
        "reading": dataclasses.asdict(origin.reading) | {"view_files": list(origin.reading.view_files)},
        "units": list(map(unit_as_json, origin.units)),
        "written": sorted(origin.written.items()),
        "cut_short": list(origin.cut_short),
        "keeps_keys": origin.keeps_keys,
    }


def _origin(data: dict[str, Any]) -> Origin:
    units = [unit_from_json(index, row) for index, row in enumerate(data["units"])]
    return Origin(
        data["names"], Reading(**data["reading"]), units, dict(data["written"]), data["cut_short"], data["keeps_keys"]
    )


def load_plan(folder: Folder) -> Plan | None:
    generations = [int(name[:-5]) for name in folder.names(layout.PLANS) if name[:-5].isdigit()]
    if not generations:
        return None
    name = layout.plan_name(max(generations))
    try:
        return Plan.from_json(json.loads(folder.read(name) or b""))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder.url}/{name} is damaged; restore it, or start anew in another --out") from error


def save_plan(folder: Folder, plan: Plan) -> bool:
    """False if another job saved this generation first."""
    if any(is_of_takedowns(entry.name) for entry in plan.past):
        takedowns = Takedowns.in_folder(folder)
        origins = [origin.without_dropped_names(takedowns) for origin in plan.origins]
        plan = dataclasses.replace(plan, units=without_dropped_names(plan.units, takedowns), origins=origins)
    return folder.create(layout.plan_name(plan.generation), json.dumps(plan.as_json()).encode())


def check_unused(folder: Folder) -> None:
    """A new dataset must not take names that the user's own files have."""
    taken = sorted(name for name in folder.names() if layout.is_output_name(name))
    if taken and not folder.names(layout.PLANS):
        raise UsageError(f"{folder.url} already holds a {taken[0]} that no run here wrote; choose another --out")


def refusal(folder: Folder, what: str, changes: Sequence[tuple[str, Any, Any]], advice: str = "") -> UsageError:
    pairs = "; ".join(f"{name}: stored {json.dumps(a)}, now {json.dumps(b)}" for name, a, b in changes[:4])
    more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
    way_back = f"Go back to the stored {what}"
    if what == "recipe" and not more:  # it may be a default that has changed, which the user never wrote
        flags = [word for name, stored, _ in changes for word in ("--set", f"{name}={json.dumps(stored)}")]
        way_back += f" with {shlex.join(flags)}"
    return UsageError(
        f"{folder.url} was started with another {what} ({pairs}{more}). {way_back}, or choose another --out{advice}"
    )
