"""A source's unit as JSON, on its way from rank 0 to the rank that claims it."""

import dataclasses
from typing import Any

from wdsprep.jobs.passes import Pass
from wdsprep.plan.plan import unit_as_json, unit_from_json
from wdsprep.records import Task, Unit
from wdsprep.sources import access_as_json, with_access


def post_unit(unit: Unit) -> list[Any]:
    """Unlike the plan, it says how to open the unit, which may take credentials."""
    return [unit.index, unit_as_json(unit), access_as_json(unit)]


def posted_unit(data: list[Any]) -> Unit:
    index, row, access = data
    return with_access(unit_from_json(index, row), access)


class UnitPass(Pass[Unit]):
    """A pass that works on such units."""

    def as_json(self, unit: Unit) -> Any:
        return post_unit(unit)

    def from_json(self, data: Any) -> Unit:
        return posted_unit(data)


def post_task(task: Task) -> dict[str, Any]:
    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    return fields | {"unit": post_unit(task.unit)}


def posted_task(data: dict[str, Any]) -> Task:
    return dataclasses.replace(Task(**data), unit=posted_unit(data["unit"]))
