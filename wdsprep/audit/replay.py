"""Reads the first samples of a few units from their sources again."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Sequence

from wdsprep.audit.state import State
from wdsprep.dataset import layout
from wdsprep.errors import SourceError, UsageError
from wdsprep.pipeline.probe import Findings
from wdsprep.plan.plan import Plan
from wdsprep.records import Batch, Unit
from wdsprep.run.drafting import draft_plan
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.run.startup import Setup, start_first_rank

UNITS = 4


def choose_units(state: State, seed: int) -> list[int]:
    units = sorted({shard.unit for shard in state.manifest.shards})
    return sorted(random.Random(seed).sample(units, min(UNITS, len(units))))


def find_rows(state: State, units: Sequence[int], keys: Sequence[str]) -> dict[str, tuple[int, int]]:
    """The shard and row of each key that is stored in these units."""
    found: dict[str, tuple[int, int]] = {}
    wanted = set(keys)
    for number, shard in enumerate(state.store.shards):
        if shard.unit not in units:
            continue
        for row in range(shard.samples):
            if len(found) == len(wanted):
                return found
            key, _ = state.store.read(number, row, ())
            if key in wanted:
                found[key] = number, row
    return found


def _usable_plan(state: State, sources: Sequence[str], trusted: bool) -> Plan:
    plan, url = state.plan, state.ledger.folder.url
    if not plan:
        raise UsageError(f"{url} has no {layout.STATE} folder, which says where its samples came from")
    if not sources and any(source.startswith("pipe:") for source in plan.sources):
        raise UsageError("a pipe: source is not stored; name it again with --source")
    if not trusted and plan.recipe.has_own_code:
        raise UsageError(
            "a model or a plug-in of this dataset brings its own code; if you trust it, add --trust-remote-code"
        )
    return plan


def _first_batches(state: State, setup: Setup, plan: Plan, unit: Unit, samples: int) -> list[Batch]:
    receipt, findings, exact_resize = state.ledger.receipt(unit.index), Findings(), False
    if receipt:
        samples = min(samples, receipt.written)
        # With the resize that the unit was made with, since even a rounding moves a latent.
        exact_resize = receipt.runtime.device == "cpu" and bool(setup.models.engine.runners)
    work = dataclasses.replace(setup.work_for(plan), exact_resize=exact_resize)
    findings.look(unit, work, thorough=True, samples=samples, patient=True)
    if not findings.batches:
        fix = "name it, or a copy that kept its name and time, with --source"
        raise SourceError(f"{plan.units[unit.index].label} cannot be read again; {fix}")
    return findings.batches


@contextlib.contextmanager
def replay(
    state: State, units: Sequence[int], each: int, sources: Sequence[str], options: Options, trusted: bool
) -> Iterator[tuple[Setup, list[Batch]]]:
    """`sources` replaces the plan's own, which have lost any credentials and may have moved."""
    plan, folder = _usable_plan(state, sources, trusted), state.ledger.folder
    real_site = Site.at(folder, plan.recipe, dataclasses.replace(options, accept_damaged=True, quiet=True))
    with real_site.in_scratch(keep_downloads=bool(options.raw or folder.names(layout.RAW))) as site:
        draft = draft_plan(sources or plan.sources, plan.recipe, site.context, state.ledger, lambda _: None)
        with start_first_rank(draft, site) as setup:
            yield setup, [x for n in units for x in _first_batches(state, setup, plan, draft.plan.units[n], each)]
