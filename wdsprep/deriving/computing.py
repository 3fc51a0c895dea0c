"""The first pass: an ordinary job of `encode` that makes only the new columns, in a scratch dataset."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from wdsprep.dataset import layout
from wdsprep.dataset.columns import Role, with_role
from wdsprep.deriving.kept import needs_originals, pins, reads_view_files, same_encoders
from wdsprep.deriving.parents import Parent
from wdsprep.deriving.pictures import Pictures
from wdsprep.deriving.planning import in_their_places
from wdsprep.deriving.samples import Described, Describer, open_parent
from wdsprep.deriving.wanted import Wanted
from wdsprep.jobs.outcome import Result, describe_failures, errors_of
from wdsprep.pipeline.stock import Stock
from wdsprep.plan import completion
from wdsprep.plan.merging import emptied
from wdsprep.plan.plan import Plan, load_plan, refusal
from wdsprep.plan.standing import Standing
from wdsprep.recipe import Recipe
from wdsprep.records import Basis, Failure, Unit, Version
from wdsprep.run.drafting import Draft, Named, check_same_table, freeze, sort_receipts
from wdsprep.run.job import EncodeJob
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.storage import Folder
from wdsprep.storage.addresses import fingerprint, is_url

_COVERED = f"{layout.STATE}/covered.json"  # which of the parents' shards the scratch dataset is for


def scratch_name(part: tuple[int, int] | None) -> str:
    """Each part computes the columns of its own shards."""
    return f"{layout.NEW_COLUMNS}/{'{}-of-{}'.format(*part) if part else 'all'}"


def _mark(shard: Unit) -> str:
    return f"{shard.access.parent.number}, {shard.access.rows}: {shard.version.text}"


def with_rows(shard: Unit, rows: int) -> Unit:
    """Only so many of its first samples."""
    access = dataclasses.replace(shard.access, rows=rows)
    return dataclasses.replace(shard, access=access, estimate=rows) if rows < shard.estimate else shard


def described_samples(shards: Sequence[Unit]) -> Iterator[Described]:
    for parent, its_shards in itertools.groupby(shards, lambda unit: unit.access.parent):
        reader = open_parent(parent)
        describer = Describer(reader.manifest, parent.number)
        for unit in its_shards:
            for key, members in itertools.islice(
                reader.shard(unit.access.shard).scan(describer.names), unit.access.rows
            ):
                yield describer.describe(key, members, unit.source)


@dataclass(frozen=True)
class Assignment:
    """What is to be computed."""

    plan: Plan  # of the new dataset. If it has no columns yet, the first look at the samples settles them.
    shards: Sequence[Unit]  # those of its units whose samples need the columns
    parents: Sequence[Parent]
    pictures: Pictures
    named: Named
    only: Collection[str] | None = None  # the KEYs whose pictures are looked for, if not all


def _without_limit(recipe: Recipe) -> Recipe:
    """The pictures come in their sources' order, so the limit is applied to the samples that are looked for."""
    return recipe.model_copy(update={"limit": None})


def scratch_plan(assignment: Assignment, folder: Folder, samples: Iterator[Described]) -> Plan:
    """Its units are not numbered. If they need an index of the `samples`, that is built in `folder`."""
    plan, marks = assignment.plan, list(map(_mark, assignment.shards))
    computed = [x for x in plan.columns if x not in plan.kept or x.role is Role.RECORD]
    plan = dataclasses.replace(plan, columns=computed, generation=0, stored_digest="", origins=(), encoded_as={})
    plan = dataclasses.replace(plan, recipe=_without_limit(plan.recipe))
    if not needs_originals(plan.recipe, plan.kept):
        versions = (Version(mark, Basis.DIGEST) for mark in marks)
        units = [dataclasses.replace(x, version=y) for x, y in zip(assignment.shards, versions, strict=True)]
        return dataclasses.replace(plan, units=units)
    assignment.pictures.check()  # before the index is built, which may take long
    if (only := assignment.only) is not None:
        samples = (sample for sample in samples if sample["tag"] in only)
    digest = fingerprint(str(marks), 16)
    index = f"{layout.STATE}/wanted-{digest}.sqlite"
    wanted = Wanted.build(folder, index, samples)
    units = assignment.pictures.units(wanted, digest, reads_view_files(plan.recipe, plan.kept))
    return dataclasses.replace(plan, units=units, wanted=index)


def named_for(assignment: Assignment) -> Named:
    named, manifest = assignment.named, assignment.parents[0].manifest
    listing = dataclasses.replace(
        named.listing,
        captions=bool(with_role(manifest.columns.values(), Role.CAPTION)) and not assignment.plan.recipe.source.caption,
        labels=bool(with_role(manifest.columns.values(), Role.LABEL)),
        origins=dict.fromkeys(("captions", "labels"), "the prepared dataset"),
    )
    return dataclasses.replace(named, listing=listing, pins=pins(assignment.plan.recipe, manifest))


class ComputeJob(EncodeJob):
    assignment: Assignment  # on rank 0, before it leads
    when_settled: Callable[[Plan], None]  # is told the columns and the models, before the first unit
    replaced: Sequence[Stock] = ()  # in an update: the old version of the dataset that the columns are for

    def __init__(self, out: Folder, recipe: Recipe, options: Options) -> None:
        location = out.location(scratch_name(options.part))
        super().__init__((), location, _without_limit(recipe), dataclasses.replace(options, part=None, update=False))
        self.site = dataclasses.replace(self.site, answers=out)  # they cost too much to go with a stale scratch dataset

    def _covered(self) -> Sequence[Unit]:
        """Shards that have been copied since the last run stay covered, or the rest would have to be computed anew."""
        marks, wanted = set(json.loads(self.ledger.folder.read(_COVERED) or b"[]")), self.assignment.shards
        if self.assignment.plan.recipe.limit or not marks.issuperset(map(_mark, wanted)):
            return wanted
        return [unit for unit in self.assignment.plan.units if unit.access and _mark(unit) in marks]

    def draft(self, site: Site) -> Draft:
        stored = load_plan(self.ledger.folder)
        if stored and (changes := self.recipe.changes_from(stored.recipe)):
            raise refusal(self.ledger.folder, "recipe", changes)
        self.assignment = assignment = dataclasses.replace(self.assignment, shards=self._covered())
        fresh = scratch_plan(assignment, site.ledger.folder, described_samples(assignment.shards))
        named = dataclasses.replace(named_for(assignment), draft_again=lambda: self.draft(site))
        units = in_their_places(stored.units if stored else [], fresh.units, [lambda x: (x.source, x.span)])
        units = [emptied(unit) if unit.access is None else unit for unit in units]
        if not stored:
            return Draft(dataclasses.replace(fresh, units=units), None, named)
        check_same_table(named, stored, self.ledger)
        plan = dataclasses.replace(
            stored, recipe=self.recipe, units=units, classes=fresh.classes, wanted=fresh.wanted, is_checked=True
        )
        receipts, unsound = Standing(stored, self.ledger).sort_out()
        draft = Draft(plan, stored, named, redo=dict.fromkeys(unsound))
        sort_receipts(draft, receipts, (), self.ledger)
        return draft

    def stocks(self, draft: Draft) -> list[Stock]:
        """A parent spares the encoders that run again only for new captions.

        The originals come in another order than the shards, and a remote shard would be fetched for each of them.
        """
        stocks = list(self.replaced)
        for parent in self.assignment.parents:
            if encoders := set(same_encoders(self.recipe, parent.manifest)) - draft.plan.kept_encoders:
                stocks.append(Stock.of(parent.location, parent.manifest, encoders=encoders, parent=parent.name))
        return [stock for stock in stocks if not (draft.plan.wanted and is_url(stock.location))]

    def freeze(self, draft: Draft) -> Draft:
        draft = freeze(draft, self.ledger)
        self.ledger.folder.write(_COVERED, json.dumps(list(map(_mark, self.assignment.shards))).encode())
        self.when_settled(draft.plan)
        return draft

    def conclude(self, plan: Plan, needed: Sequence[Unit], failures: dict[str, Failure], report: list[str]) -> Result:
        """It may hold no sample, if all of a part's were skipped."""
        receipts, missing = completion.audit(plan, self.ledger, needed)
        complete = not missing and completion.finalize(plan, self.ledger, completion.summarize(plan, receipts))
        if complete:
            failures.clear()
        if lines := report + ([] if complete else describe_failures(failures, len(missing))):
            self.console.say("\n".join(lines))
        return Result(complete=complete, failures=errors_of(failures))
