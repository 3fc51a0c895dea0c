"""The frozen plan: the recipe, the models' revisions, the columns and the numbered units."""

import contextlib
import dataclasses
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.format import layout
from wdsprep.recipe import Recipe
from wdsprep.records import Column, Unit
from wdsprep.sources import VOID
from wdsprep.storage import Folder


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    models: dict[str, dict[str, Any]]
    columns: list[Column]
    classes: list[str]
    units: list[Unit]
    join: str = ""  # the identity of the joined table
    sources: Sequence[str] = ()  # as they were named, less their credentials
    copied: Sequence[str] = ()  # the encoders whose columns come from a prepared dataset
    generation: int = 0  # counts up when a later run changes the plan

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
    def copied_members(self) -> list[str]:
        if not any(unit.kind == "prepared" for unit in self.units[:1]):
            return []
        return [c.member for c in self.columns if c.info.get("encoder") in self.copied or c.dtype == "image"]

    def stores(self, member: str) -> bool:
        return any(column.member == member for column in self.columns)

    def by_source(self) -> dict[str, list[Unit]]:
        sources = defaultdict(list)
        for unit in self.units:
            if unit.kind != VOID:
                sources[unit.source].append(unit)
        return dict(sources)

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": layout.FORMAT_VERSION,
            "generation": self.generation,
            "recipe": self.recipe.model_dump(mode="json"),
            "models": self.models,
            "columns": [dataclasses.asdict(column) for column in self.columns],
            "classes": self.classes,
            "join": self.join,
            "sources": list(self.sources),
            "copied": list(self.copied),
            "units": [[u.kind, u.source, u.identity, u.span, u.estimate] for u in self.units],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Plan":
        if data["format_version"] > layout.FORMAT_VERSION:
            raise UsageError("a newer wdsprep started this dataset; upgrade to go on with it")
        return cls(
            Recipe.model_validate(data["recipe"]),
            data["models"],
            [Column(c["member"], c["dtype"], tuple(c["shape"]), c["info"]) for c in data["columns"]],
            data["classes"],
            [
                Unit(kind, source, identity, span and tuple(span), estimate, index)
                for index, (kind, source, identity, span, estimate) in enumerate(data["units"])
            ],
            data["join"],
            data["sources"],
            data["copied"],
            data["generation"],
        )


def plan_name(generation: int) -> str:
    return f"{layout.PLANS}/{generation:06d}.json"


def load_plan(folder: Folder) -> Plan | None:
    generations = [int(name[:-5]) for name in folder.names(layout.PLANS) if name[:-5].isdigit()]
    if not generations:
        return None
    name = plan_name(max(generations))
    try:
        return Plan.from_json(json.loads(folder.read(name) or b""))
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{folder.url}/{name} is damaged; restore it, or start anew in another --out") from error


def save_plan(folder: Folder, plan: Plan) -> bool:
    """False if another job saved this generation first."""
    return folder.create(plan_name(plan.generation), json.dumps(plan.as_json()).encode())


def remove_demonstration(folder: Folder) -> None:
    """Empties a folder that holds a demonstration. The plan goes last, so that a kill leaves a demonstration."""
    with folder.lock():
        if not ((plan := load_plan(folder)) and plan.is_demonstration):  # another job has replaced it
            return
        state = layout.RECEIPTS, layout.STAGED, layout.FAILURES, layout.OFFSETS, layout.SKIPPED, layout.TUNING
        for name in (*layout.SUMMARY_FILES, *state, *filter(layout.is_output_name, folder.names()), layout.PLANS):
            folder.remove(name)


def check_unused(folder: Folder) -> None:
    """A new dataset must not take names that the user's own files have."""
    taken = sorted(name for name in folder.names() if layout.is_output_name(name))
    if taken and not folder.names(layout.PLANS):
        raise UsageError(f"{folder.url} already holds a {taken[0]} that no run here wrote; choose another --out")


def refusal(folder: Folder, what: str, changes: Sequence[tuple[str, Any, Any]]) -> UsageError:
    pairs = "; ".join(f"{name}: stored {json.dumps(a)}, now {json.dumps(b)}" for name, a, b in changes[:4])
    more = f"; and {len(changes) - 4} more" if len(changes) > 4 else ""
    return UsageError(
        f"{folder.url} was started with another {what} ({pairs}{more}). "
        f"Go back to the stored {what}, or choose another --out"
    )


def _fingerprint(unit: Unit) -> tuple[object, ...]:
    """What a unit is known by under another name. A size and a time alone need the file's name too."""
    telling = re.search("ETag|blob|digest|sha256|command", unit.identity)
    return "" if telling else os.path.basename(unit.source), unit.span, unit.identity


def _is_another_file(old: Unit, new: Unit) -> bool:
    with contextlib.suppress(OSError):
        return "modified" in old.identity and not os.path.samefile(old.source, new.source)
    return False


def _follow_moves(planned: Sequence[Unit], listed: Sequence[Unit], warn: Callable[[str], None]) -> list[Unit]:
    """A source that is now reached by another name keeps its units; it would be encoded twice otherwise."""
    known, named = {unit.source for unit in planned}, {unit.source for unit in listed}
    unnamed = [unit for unit in planned if unit.source not in named]
    by_content = {_fingerprint(unit): unit for unit in unnamed if unit.identity}
    by_name = {os.path.basename(unit.source): unit.source for unit in unnamed}
    moves: dict[str, str] = {}
    for unit in (unit for unit in listed if unit.source not in known):
        if (old := by_content.pop(_fingerprint(unit), None)) and not _is_another_file(old, unit):
            moves[unit.source] = old.source
    if moves:
        warn("{} is taken for {}, which has the same content".format(*next(iter(moves.items()))))
    if twin := next((x for x in named - known - moves.keys() if os.path.basename(x) in by_name), None):
        warn(f"{twin} is added as new data; if it is a copy of {by_name[os.path.basename(twin)]}, it will count twice")
    return [dataclasses.replace(unit, source=moves[unit.source]) if unit.source in moves else unit for unit in listed]


def merge_units(
    planned: Sequence[Unit], listed: Sequence[Unit], finished: Collection[int], warn: Callable[[str], None]
) -> tuple[list[Unit], list[tuple[Unit, str]]]:
    """The planned units, brought up to date, then the new ones; and the finished units that have changed."""
    now = {(unit.source, unit.span): unit for unit in _follow_moves(planned, listed, warn)}
    named = {source for source, _ in now}
    units, changed = [], []
    for old in planned:
        if old.kind == VOID or old.source not in named:
            units.append(old)
            continue
        new = now.pop((old.source, old.span), None) or Unit(VOID, old.source, "no such slice", old.span)
        if old.index in finished and new.identity != old.identity:
            if new.identity.startswith("command"):
                warn("a pipe: command has changed, and is taken to give the tar of the same name that it gave before")
            if not new.identity or new.identity.startswith("command"):  # nothing says that the content changed
                new = dataclasses.replace(new, identity=old.identity)
            else:
                changed.append((old, new.identity))
        units.append(dataclasses.replace(new, index=old.index))
    units += [dataclasses.replace(unit, index=index) for index, unit in enumerate(now.values(), len(units))]
    return units, changed
