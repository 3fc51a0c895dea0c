"""Reads the first samples of a few units from their sources again."""

import contextlib
import dataclasses
import random
import tempfile
from collections.abc import Iterator, Sequence

from wdsprep.audit.state import State
from wdsprep.errors import SourceError, UsageError
from wdsprep.format import layout
from wdsprep.pipeline.probe import Findings
from wdsprep.plan.ledger import Ledger
from wdsprep.records import Batch
from wdsprep.run.options import Options
from wdsprep.run.planning import draft_plan
from wdsprep.run.reporting.console import Console
from wdsprep.run.startup import Startup
from wdsprep.sources.join import build_index
from wdsprep.sources.spec import Context
from wdsprep.storage import LocalFolder

UNITS = 4


def choose_units(state: State, seed: int) -> list[int]:
    units = sorted({layout.unit_of_shard(shard["name"]) or 0 for shard in state.manifest["shards"]})
    return sorted(random.Random(seed).sample(units, min(UNITS, len(units))))


def find_rows(state: State, keys: Sequence[str]) -> dict[str, tuple[int, int]]:
    """The shard and row of each key that is stored."""
    found: dict[str, tuple[int, int]] = {}
    wanted, units = set(keys), {layout.split_key(key)[0] for key in keys}
    for number, shard in enumerate(state.store.shards):
        for row in range(shard["samples"] if layout.unit_of_shard(shard["name"]) in units else 0):
            if len(found) < len(wanted) and (key := state.store.read(number, row, ())[0]) in wanted:
                found[key] = number, row
    return found


@contextlib.contextmanager
def replay(
    state: State, units: Sequence[int], each: int, sources: Sequence[str], options: Options, trusted: bool
) -> Iterator[tuple[Startup, list[Batch]]]:
    """`sources` replaces the plan's own, which have lost any credentials and may have moved."""
    plan, folder = state.plan, state.ledger.folder
    if not plan:
        raise UsageError(f"{folder.url} has no {layout.STATE} folder, which says where its samples came from")
    if not sources and any(source.startswith("pipe:") for source in plan.sources):
        raise UsageError("a pipe: source is not stored; name it again with --source")
    if not trusted and plan.recipe.with_own_code:
        raise UsageError("a model of this dataset brings its own code; if you trust it, add --trust-remote-code")
    with tempfile.TemporaryDirectory(prefix="wdsprep-") as scratch:
        kept = folder.location(f"{layout.STATE}/raw")
        raw = options.raw or (kept if folder.names(f"{layout.STATE}/raw") else f"{scratch}/raw")
        context, ledger = (
            Context(plan.recipe.source, plan.recipe.limits, folder.url, raw, True),
            Ledger(LocalFolder(scratch)),
        )
        draft = draft_plan(sources or plan.sources, plan.recipe, context, state.ledger, lambda _: None)
        if plan.recipe.join:
            build_index(plan.recipe.join, draft.inputs.tables, plan.recipe.limits, ledger.folder)
        with contextlib.closing(Startup(draft.plan, ledger, context, options, Console())) as startup:
            probe = Findings()
            for index in units:
                receipt = state.ledger.receipt(index)
                # With the resize that the unit was made with, since even a rounding moves a latent.
                exact = bool(receipt and receipt.runtime.device == "cpu" and startup.engine.runners)
                work = dataclasses.replace(startup.work_for(plan), exact_resize=exact)
                before = len(probe.batches)
                probe.look(draft.plan.units[index], work, True, min(each, receipt.written) if receipt else each, True)
                if len(probe.batches) == before:
                    fix = "name it, or a copy that kept its name and time, with --source"
                    raise SourceError(f"{plan.units[index].label} cannot be read again; {fix}")
            yield startup, probe.batches
