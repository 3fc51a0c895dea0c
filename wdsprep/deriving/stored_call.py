"""What an update takes from the dataset's plan, where the call does not say it: the sources and the recipe."""

import contextlib
import dataclasses
import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from wdsprep.deriving.recipe import check_consent, is_named
from wdsprep.errors import UsageError
from wdsprep.plan.gone import is_there
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.run.drafting import refused_as_it_is, refused_in_an_update
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import is_url
from wdsprep.text import first_few

Changes = Sequence[tuple[str, Any]]


def plan_to_update(out: str) -> Plan:
    folder = open_folder(out)
    if not (plan := load_plan(folder)):
        raise UsageError(f"{folder.url} holds no dataset that says what it was made from; name the sources")
    if plan.remix:
        raise UsageError(f"{folder.url} is the output of `wdsprep remix`; update its inputs, and remix them again")
    return plan


def _can_be_listed(name: str) -> bool:
    """A command is not stored whole, and a plan would be no consent to run it."""
    return not name.startswith("pipe:") and (is_url(name) or is_there(name))


def stored_sources(plan: Plan) -> list[str]:
    """Without those that are gone, whose samples the update then asks about."""
    if names := list(filter(_can_be_listed, plan.sources)):
        return names
    raise UsageError(f"the dataset was made from {first_few(list(plan.sources))}; name where that is now")


def _powers_of(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """What else only the call itself can allow: its path in the recipe, and what to say."""
    if recipe.filter.use:
        flag = shlex.join(["--set", f"filter.use={json.dumps(list(recipe.filter.use))}"])
        yield "filter.use", f"would run a plug-in; if you trust it, add {flag}"
    if recipe.source.download.private_hosts:
        path = "source.download.private_hosts"
        yield path, f"lets its URLs lead into private networks; if you trust them, add --set {path}=true"


def stored_recipe(plan: Plan, changes: Changes) -> Recipe:
    fields = plan.recipe.model_dump(mode="json", exclude={"video"} if plan.expects_no_videos else None)
    recipe, paths = load_recipe(fields, changes), dict(changes)
    check_consent(recipe, plan.kept_encoders, paths)
    for path, what in _powers_of(recipe):
        if not is_named(path, paths):
            raise UsageError(f"the stored recipe {what}")
    return recipe


def _encoders(recipe: Recipe) -> dict[str, str]:
    return {entry.name: entry.spec.model_dump_json() for entry in recipe.encoder_entries()}


def is_the_first_call(plan: Plan, on_its_own: Callable[[], Recipe]) -> bool:
    """Whether the call is the one that made a dataset which has gained columns since, and lost no model."""
    if not plan.first_recipe or plan.is_revised:
        return False
    first = Recipe.model_validate(plan.first_recipe)
    with contextlib.suppress(UsageError):
        has_its_models = _encoders(first).items() <= _encoders(plan.recipe).items()
        return has_its_models and not refused_as_it_is(on_its_own(), dataclasses.replace(plan, recipe=first))
    return False


def revised_recipe(plan: Plan, first: Recipe) -> Recipe:
    """For that call. The columns are the stored ones, and what is never stored or may change is the call's."""
    own = {name: getattr(first, name) for name in ("limit", "limits")}
    own |= {"video": first.video} if "video" in first.model_fields_set else {}
    own["source"] = plan.recipe.source.model_copy(update={"download": first.source.download})
    own["captioners"] = plan.recipe.captioners | first.captioners
    recipe = plan.recipe.model_copy(update=own)
    check_consent(recipe, (), [entry.path for entry in first.encoder_entries()])
    return recipe


def recipe_beside_sources(plan: Plan, changes: Changes, on_its_own: Callable[[], Recipe]) -> Recipe:
    """The command that made the dataset means what it meant. Any other changes the stored recipe, less its limit."""
    with contextlib.suppress(UsageError):
        if not refused_in_an_update(recipe := on_its_own(), plan):
            return recipe
    return stored_recipe(plan, [("limit", None), *changes])
