"""Takes the first samples of a few units through the workers' stages again."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator, Sequence

from wdsprep.audit.state import State
from wdsprep.captioning.stored import with_stored_answers
from wdsprep.dataset import layout
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.corrections import CORRECTED
from wdsprep.deriving.computing import Assignment, described_samples, scratch_plan, with_rows
from wdsprep.deriving.parents import manifest_of, parent_at
from wdsprep.deriving.pictures import Pictures
from wdsprep.deriving.planning import listed_shards
from wdsprep.deriving.recipe import inherited_fields
from wdsprep.errors import SourceError, UsageError
from wdsprep.pipeline.probe import Findings
from wdsprep.pipeline.stock import Stock
from wdsprep.pipeline.work import Work
from wdsprep.plan.merging import numbered
from wdsprep.plan.plan import Plan
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import UNKNOWN_CONTENT, Batch, Unit
from wdsprep.run.drafting import Draft, Named, draft_plan
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.run.startup import Setup, start_first_rank
from wdsprep.sources.base import Listing

UNITS = 4


def choose_units(state: State, seed: int) -> list[int]:
    units = sorted({shard.unit for shard in state.manifest.shards})
    return sorted(random.Random(seed).sample(units, min(UNITS, len(units))))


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


def _work_as_it_was(state: State, setup: Setup, plan: Plan, unit: int) -> Work:
    """With the resize that the unit was made with, since even a rounding moves a latent, and its corrected captions."""
    receipt = state.ledger.receipt(unit)
    exact_resize = bool(receipt and receipt.runtime.device == "cpu" and setup.models.engine.runners)
    work = dataclasses.replace(setup.work_for(plan), exact_resize=exact_resize)
    if CORRECTED not in state.manifest.notes:
        return work
    only_corrections = Stock.of(state.location, state.manifest, encoders=(), units=[unit])
    return dataclasses.replace(work, stocks=[only_corrections])


def _first_batches(state: State, setup: Setup, plan: Plan, unit: Unit, samples: int) -> list[Batch]:
    receipt, findings = state.ledger.receipt(unit.index), Findings()
    samples = min(samples, receipt.written) if receipt else samples
    work = with_stored_answers(_work_as_it_was(state, setup, plan, unit.index), state.reader, [unit.index])
    findings.look(unit, work, thorough=True, samples=samples, patient=True)
    if not findings.batches:
        fix = "name it, or a copy that kept its name and time, with --source"
        raise SourceError(f"{plan.units[unit.index].label} cannot be read again; {fix}")
    return findings.batches


@contextlib.contextmanager
def _from_the_sources(
    state: State, plan: Plan, site: Site, units: Sequence[int], each: int, sources: Sequence[str]
) -> Iterator[tuple[Setup, list[Batch]]]:
    draft = draft_plan(sources or plan.sources, plan.recipe, site.context, state.ledger, lambda _: None)
    with start_first_rank(draft, site) as setup:
        yield setup, [x for n in units for x in _first_batches(state, setup, plan, draft.plan.units[n], each)]


def _own_new_columns(state: State, plan: Plan, site: Site, units: Sequence[int], each: int) -> Draft:
    """For computing them again, with the dataset as its own parent: its real ones may be gone."""
    parent, kept = parent_at(state.location, state.manifest), [*(x for x in plan.kept if x != RECORD), RECORD]
    plan = dataclasses.replace(plan, recipe=load_recipe(inherited_fields(state.manifest)), kept=kept)
    shards = [
        with_rows(x, each) for x in listed_shards([parent], plan) if state.manifest.shards[x.access.shard].unit in units
    ]
    named = Named((), site.context, Listing(lambda _: None), [], lambda: draft)
    assignment = Assignment(plan, shards, [parent], Pictures([parent], site), named)
    plan = scratch_plan(assignment, site.ledger.folder, described_samples(shards))
    draft = Draft(dataclasses.replace(plan, units=numbered(plan.units)), plan, named)
    return draft


@contextlib.contextmanager
def _from_stored_samples(
    state: State, plan: Plan, site: Site, units: Sequence[int], each: int
) -> Iterator[tuple[Setup, list[Batch]]]:
    draft, findings = _own_new_columns(state, plan, site, units, each), Findings()
    wanted = sum(min(each, shard.samples) for shard in state.manifest.shards if shard.unit in units)
    site = dataclasses.replace(site, context=dataclasses.replace(site.context, spec=draft.plan.recipe.reading))
    with start_first_rank(draft, site) as setup:
        work = _work_as_it_was(state, setup, draft.plan, units[0] if units else 0)
        work = with_stored_answers(work, state.reader, units)
        for unit in draft.plan.units:
            lacking = wanted - len({key for batch in findings.batches for key in batch.keys})
            if draft.plan.wanted and unit.access.reads_view_files:  # a picture may come again, beside its own files
                findings.look(unit, work, thorough=True, samples=unit.estimate + wanted, patient=True)
            elif lacking:
                findings.look(unit, work, thorough=True, samples=lacking if draft.plan.wanted else each, patient=True)
        if wanted and not findings.batches:
            raise SourceError("the samples' pictures cannot be found; say where they are now with --source")
        yield setup, findings.batches


def _has_gained_files(state: State, units: Sequence[int]) -> bool:
    """Their sources count as changed then, until an update."""
    return any(x and x.content and x.content.digest == UNKNOWN_CONTENT for x in state.ledger.receipts(units))


@contextlib.contextmanager
def replay(
    state: State, units: Sequence[int], each: int, sources: Sequence[str], options: Options, trusted: bool
) -> Iterator[tuple[Setup, list[Batch]]]:
    """`sources` say where the images are now. Those that the plan names have lost any credentials, and may have moved.

    Of a dataset that was made from prepared ones, the batches have only the columns that it added.
    """
    plan, folder = _usable_plan(state, sources, trusted), state.ledger.folder
    images = tuple(source for source in sources if not manifest_of(source))
    options = dataclasses.replace(options, accept_damaged=True, quiet=True, source=images)
    keep_downloads = bool(options.raw or folder.names(layout.RAW))
    with Site.at(folder, plan.recipe, options).in_scratch(keep_downloads) as site:
        if plan.is_derived or plan.is_revised or _has_gained_files(state, units):
            reading = _from_stored_samples(state, plan, site, units, each)
        else:
            reading = _from_the_sources(state, plan, site, units, each, sources)
        with reading as result:
            yield result
