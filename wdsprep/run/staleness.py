"""Whether a dataset's local sources are still as they were encoded. `inspect` and `verify` say so."""

import dataclasses
import os
import shlex

from wdsprep.errors import SourceError, UsageError, describe
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan.gone import is_gone, is_there
from wdsprep.plan.merging import match
from wdsprep.plan.plan import Plan, by_source
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.sources import list_units
from wdsprep.sources.base import Listing
from wdsprep.sources.selection import join
from wdsprep.text import first_few


def _edited_or_new(plan: Plan, ledger: Ledger, names: list[str]) -> list[str]:
    """Only a file whose time has changed is read."""
    site = Site.at(ledger.folder, plan.recipe, Options(raw=plan.raw or None))
    context = dataclasses.replace(site.context, may_download=False, expects_no_videos=plan.expects_no_videos)
    listing = Listing(lambda text: None, by_source(plan.units), plan.classes, set(plan.class_sources))
    list_units(names, context, listing)
    receipts = {x.unit: x for x in ledger.receipts(sorted(ledger.finished())) if x and x.unit < len(plan.units)}
    merged = match(plan.units, listing, receipts, context)
    return [unit.source for unit in (*merged.changed.values(), *(() if plan.recipe.limit else merged.added))]


def _has_another_table(plan: Plan) -> bool:
    spec = plan.recipe.join
    if not (spec and plan.join and os.path.exists(spec.table)):
        return False
    return join.identify(join.find_tables(spec, plan.recipe.limits)) != plan.join


def describe_changed_sources(plan: Plan, ledger: Ledger) -> list[str]:
    """For a complete dataset: lines for the user, or none. It goes by sizes and times, and asks no server."""
    if plan.remix or plan.is_derived or plan.is_revised:
        return []
    names = [name for name in plan.sources if os.path.isabs(name) and is_there(name)]
    folders = tuple(f"{name}/" for name in names)
    gone = [source for source in by_source(plan.units) if source.startswith(folders) and is_gone(source)]
    try:
        changed = [*(_edited_or_new(plan, ledger, names) if names else ()), *gone]
        changed += [plan.recipe.join.table] if plan.recipe.join and _has_another_table(plan) else []
    except (UsageError, SourceError, OSError) as error:
        return [f"The sources can no longer be read as they were: {describe(error)}"]
    if not changed:
        return []
    command = shlex.join(["wdsprep", "encode", "--out", ledger.folder.url, "--update"])
    return [f"Changed since the dataset was made: {first_few(list(dict.fromkeys(changed)))}. To follow, run: {command}"]
