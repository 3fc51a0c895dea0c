"""A refusal names all that the dataset lacks, and the one `encode` command that makes a dataset which has it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wdsprep.dataset.keys import base_name
from wdsprep.errors import UsageError
from wdsprep.export.feed import Feed
from wdsprep.media.images.spec import WITHOUT_BUCKETS, ImageSpec
from wdsprep.plan.plan import load_plan
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import MAIN
from wdsprep.run.two_passes import flags_for
from wdsprep.storage import open_folder
from wdsprep.storage.addresses import is_url


class Fault(NamedTuple):
    need: str  # in words
    changes: Mapping[str, Any]  # by their paths in the recipe


def _flags(changes: Mapping[str, Any]) -> list[str]:
    """`--model` applies before every `--set`."""
    flags: list[str] = []
    for path, value in changes.items():
        if path == "model":
            flags += ["--model", value]
        elif isinstance(value, str) and value.isalnum():
            flags += ["--set", f"{path}={value}"]
        else:
            flags += ["--set", f"{path}={json.dumps(value)}"]
    return flags


def _refusal(feed: Feed, needs: Sequence[str], arguments: Sequence[str]) -> UsageError:
    beside = base_name(feed.dataset) if is_url(feed.dataset) else feed.dataset.rstrip("/")
    command = shlex.join(["wdsprep", "encode", *arguments, "--out", f"{beside}-for-{feed.format}"])
    return UsageError(f"the format {feed.format} needs {', and '.join(needs)}. Export what this makes: {command}")


def refusal(feed: Feed, faults: Sequence[Fault]) -> UsageError:
    """Its command computes only the columns that change."""
    changes = {path: value for fault in faults for path, value in fault.changes.items()}
    return _refusal(feed, [fault.need for fault in faults], [feed.dataset, *_flags(changes)])


def _fitted(spec: ImageSpec, multiple: int) -> dict[str, Any]:
    """The fields with which every size that comes out divides by `multiple`."""
    fields: dict[str, Any] = {"size": [max(multiple, side // multiple * multiple) for side in spec.size], "as_is": []}
    if spec.buckets:
        fields["buckets"] = {
            "step": -(-spec.buckets.step // multiple) * multiple,
            "max_aspect": spec.buckets.max_aspect,
        }
    elif spec.crop in WITHOUT_BUCKETS:
        fields |= {"crop": "center", "buckets": {"step": multiple}}
    return fields


def _own_sources(feed: Feed) -> Sequence[str]:
    """Empty unless they would give just the samples that the dataset has."""
    plan = None if is_url(feed.dataset) else load_plan(open_folder(feed.dataset))
    return plan.sources if plan and not (plan.is_derived or plan.remix or plan.drops or plan.is_revised) else ()


def refusal_from_sources(feed: Feed, recipe: Recipe, faults: Sequence[Fault], content: str) -> UsageError:
    """A dataset's crops and frames are fixed, so the command starts from the pictures and videos."""
    changes: list[tuple[str, Any]] = [("vae.latent", content)] if recipe.vae else []
    changes += [change for fault in faults for change in fault.changes.items()]
    flags = flags_for(load_recipe(recipe.model_dump(mode="json"), changes))
    return _refusal(feed, [fault.need for fault in faults], [*(_own_sources(feed) or ["SOURCE"]), *flags])


def fault_of_sizes(recipe: Recipe, multiple: int) -> Fault:
    changes: dict[str, Any] = {}
    for view in recipe.all_views().values():
        if view.image == MAIN:
            changes |= {f"{view.section}.{name}": value for name, value in _fitted(view.spec, multiple).items()}
    return Fault(f"sides that divide by {multiple}", changes)
