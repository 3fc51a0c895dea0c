"""An update may choose the captions in another way. All units are then read again, to encode the new ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from wdsprep.errors import UsageError
from wdsprep.plan.plan import Plan
from wdsprep.recipe import Recipe
from wdsprep.records import Unit

Change = tuple[str, Any, Any]  # a path in the recipe, the stored value and the new one
_OF_THE_SOURCE = "caption", "captions", "caption_template", "strip", "tags", "encoding"


def chooses_captions(path: str) -> bool:
    section, field, *_ = *path.split("."), ""
    return section == "join" or (section == "source" and field in _OF_THE_SOURCE)


def _is_stated(path: str, recipe: Recipe) -> bool:
    """A call that merely leaves out a template or a join must not remove it."""
    given: Any = recipe.model_dump(exclude_unset=True)
    for name in path.split("."):
        if name not in given:
            return False
        given = given[name]
    return True


def caption_changes(recipe: Recipe, stored: Recipe) -> list[Change]:
    """The changes that an update takes. Another number of captions would be other columns."""
    if recipe.source.caption_count != stored.source.caption_count:
        return []
    return [x for x in recipe.changes_from(stored) if chooses_captions(x[0]) and _is_stated(x[0], recipe)]


def with_new_captions(plan: Plan, filled: Sequence[Unit], join: str, join_bytes: int | None) -> Plan:
    """No receipt holds under the result. `filled` are its units that have stored samples."""
    for unit in filled:
        if unit.access is None:
            raise UsageError(
                f"the captions of all samples are chosen anew, so {unit.source} must be read too. Name all sources, "
                "or none to take the stored ones"
            )
    return dataclasses.replace(plan, join=join, join_bytes=join_bytes).begun_anew()
