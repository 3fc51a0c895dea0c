"""A job that makes a dataset from prepared ones. `DeriveJob.lead` is the whole story."""

import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from wdsprep.captioning.stored import save_stored_answers
from wdsprep.dataset import empty_caption, layout, past
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.manifest import Checksummed
from wdsprep.dataset.migrations import places
from wdsprep.dataset.opening import open_uncached
from wdsprep.dataset.reader import Reader
from wdsprep.deriving.computing import Assignment, ComputeJob, scratch_name
from wdsprep.deriving.copying import NO_ORIGINAL, SEARCHED_IN_VAIN, CopyOrder, JoiningPass
from wdsprep.deriving.kept import reads_view_files
from wdsprep.deriving.limit import LimitSearch
from wdsprep.deriving.parents import Parent
from wdsprep.deriving.pictures import Pictures
from wdsprep.deriving.planning import draft_dataset
from wdsprep.deriving.whereabouts import Whereabouts, build_whereabouts, new_keys
from wdsprep.errors import NothingKept, UsageError
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.outcome import Result
from wdsprep.jobs.passes import Pass
from wdsprep.jobs.progress import Progress
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.plan.unfinished import read_finished_units
from wdsprep.recipe import Recipe
from wdsprep.recipe.loading import going_on_from
from wdsprep.records import Unit
from wdsprep.run.drafting import Draft, Named, check_models, freeze, stored_plan
from wdsprep.run.job import EncodeJob
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.sources.base import Listing
from wdsprep.sources.kinds import VOID
from wdsprep.sources.selection import join
from wdsprep.text import human_bytes


class DeriveJob(EncodeJob):
    def __init__(self, parents: Sequence[Parent], out: str, recipe: Recipe, options: Options) -> None:
        super().__init__([parent.location for parent in parents], out, recipe, options)
        self._parents, self._pictures = parents, Pictures(parents, self.site)
        self._computing = ComputeJob(self.ledger.folder, recipe, options)
        self._scratch, self._scratch_name = self._computing.ledger.folder, scratch_name(options.part)
        self._copying, self._whereabouts = JoiningPass(self.site, self._scratch), ""

    def passes(self) -> list[Pass[Any]]:
        return [*self._computing.passes(), self._copying]

    def lead(self, leader: Leader) -> Result:
        stored = stored_plan(self.recipe, self.ledger)
        if stored and (standing := self._finished_by_other_rules(stored)):
            return self.conclude(standing, standing.units, {}, [])
        self._clear_stale_scratch()
        with self.console.if_long("Still listing the sources"):
            self._draft = self._draft_after(stored, self.site)
        self.refuse_known_faults(self._draft.plan)
        if self._draft.stored:
            save_stored_answers(self.ledger, self._draft.stored, self._draft.finished, self.ledger.folder)
            self._draft = freeze(self._draft, self.ledger)

        shards: list[Unit] | None = self._pending_shards(self._draft)
        if shards:
            shards = self._compute_to_the_limit(leader) if self.recipe.limit else self._compute(leader, shards)
        if shards is None:
            return Result(complete=False, failures=self._computed.failures)
        if not self._draft.stored:
            self.console.say("This part has no shard to work on.")
            return Result(complete=True)

        self._copy(leader, shards)
        result = self.conclude(self._draft.plan, self._draft.plan.units, leader.failures, [])
        if result.complete:
            self.ledger.folder.remove(layout.NEW_COLUMNS if result.shards else self._scratch_name)
        return result

    def _clear_stale_scratch(self) -> None:
        """A kill may have left one. A picture that an earlier run did not find may be back."""
        must_search_again = self._scratch.exists(SEARCHED_IN_VAIN) and not self.site.options.accept_damaged
        if must_search_again or self.ledger.is_complete():
            self.ledger.folder.remove(self._scratch_name)

    def _finished_by_other_rules(self, stored: Plan) -> Plan | None:
        """A complete dataset whose units cannot be held against the parents' shards stands until it is updated."""
        names = {parent.name for parent in self._parents}
        if not (stored.is_to_be_redone and self.ledger.is_complete()) or self.site.options.update:
            return None
        if stored.recipe.limit != self.recipe.limit or not names <= set(stored.sources):
            return None
        self.ledger.follow(stored.generation)
        receipts = {x.unit for x in self.ledger.receipts(sorted(self.ledger.finished())) if x}
        return dataclasses.replace(stored, units=stored.units[: max(receipts, default=-1) + 1])

    def draft(self, site: Site) -> Draft:
        return self._draft_after(stored_plan(self.recipe, self.ledger), site)

    def _draft_after(self, stored: Plan | None, site: Site) -> Draft:
        recipe = going_on_from(stored.recipe, self.recipe) if stored else self.recipe
        tables = join.find_tables(recipe.join, recipe.limits) if recipe.join else []
        named = Named(self.sources, site.context, Listing(self.console.warn), tables, lambda: self.draft(site))
        draft = draft_dataset(recipe, self._parents, self._pictures, stored, named, self.ledger)
        if site.options.update and not load_plan(self._scratch):  # else an update has begun, and has done this
            # An edit may keep a file's size and time, and no digest of a view's file is stored.
            redoes_all = reads_view_files(recipe, draft.plan.kept)
            for unit in self.share(draft.plan):
                receipt = draft.receipts.get(unit.index)
                if unit.access is not None and receipt and (redoes_all or NO_ORIGINAL in receipt.skipped):
                    draft.redo[unit.index] = draft.receipts.pop(unit.index)
        return draft

    def _pending_shards(self, draft: Draft) -> list[Unit]:
        return [unit for unit in draft.pending(self.share(draft.plan)) if unit.access is not None]

    def _assign(self, draft: Draft, shards: Sequence[Unit]) -> None:
        self._computing.assignment = Assignment(draft.plan, shards, self._parents, self._pictures, draft.named)
        self._computing.when_settled, self._computing.replaced = self._settle, self.stocks(draft)

    def _compute(self, leader: Leader, shards: list[Unit]) -> list[Unit] | None:
        """The first pass. Gives the shards back if it is complete."""
        self._assign(self._draft, shards)
        past.copy_takedowns(self._readers, self._scratch)
        self._computed = self._computing.lead(leader)
        if not self._computed.complete:
            return None
        self._store_empty_caption()
        self._whereabouts = f"{layout.STATE}/{uuid.uuid4().hex}.sqlite"
        with self.console.if_long("Still indexing the new columns"):
            build_whereabouts(self._scratch, self._whereabouts, self._new_keys(self._draft))
        return shards

    def _limit_search(self, draft: Draft) -> LimitSearch:
        units = [unit for unit in draft.plan.units if unit.kind != VOID]
        if any(unit.access is None for unit in units):
            raise UsageError("--limit counts the samples of all prepared datasets, so name all of them")
        return LimitSearch(self.recipe.limit or 0, units, self._scratch)

    def _compute_to_the_limit(self, leader: Leader) -> list[Unit] | None:
        """The shards that it gives back have only their samples up to the limit."""
        search = self._limit_search(self._draft)
        while True:
            try:
                if self._compute(leader, search.first_shards()) is None:
                    return None
                shards, kept = search.cut(Whereabouts(self._scratch, self._whereabouts))
            except NothingKept:
                if not search.has_more:
                    raise
                shards, kept = [], 0
            if kept == self.recipe.limit or not search.has_more:
                return self._draft.pending(shards)
            search.widen(kept)

    def to_try(self, site: Site) -> EncodeJob | None:
        draft = self.draft(site)
        total = sum(parent.manifest.total_bytes for parent in self._parents)
        for line in draft.changes:
            self.console.say(line)
        self.console.say(
            f"The kept columns are copied, and take up to {human_bytes(total)}. The rest is of the new ones."
        )
        shards = self._pending_shards(draft)
        self._assign(draft, self._limit_search(draft).first_shards() if shards and self.recipe.limit else shards)
        return self._computing if shards else None

    def _settle(self, computing: Plan) -> None:
        """Saves the new dataset's plan, once the first pass knows the columns and the models."""
        draft = self._draft
        if not draft.stored:
            columns = [*(column for column in draft.plan.kept if column != RECORD), *computing.columns]
            draft.plan = dataclasses.replace(draft.plan, columns=columns, models=computing.models)
            self._draft = freeze(draft, self.ledger)
        check_models(self.ledger, self._draft.plan, computing.models)

    def _store_empty_caption(self) -> None:
        folder, plan = self.ledger.folder, self._draft.plan
        if folder.exists(layout.EMPTY_CAPTION):
            return
        names = [x.name for x in plan.kept if x.caption is not None and not x.view]
        kept = self._readers[0].empty_caption() if names else {}
        computed = Reader.open(self._scratch.location("")).empty_caption()
        empty_caption.store(folder, {name: kept[name] for name in names if name in kept} | computed)

    @property
    def _readers(self) -> list[Reader]:
        """Of the parents, as they were when the job began."""
        return [Reader(open_uncached(parent.location, 1), parent.manifest) for parent in self._parents]

    def _stored_keys(self, draft: Draft) -> Iterator[str]:
        reader = read_finished_units(self.ledger.folder.location(""), draft.plan, draft.receipts.values())
        for shard in reader.each_shard():
            yield from shard.keys

    def _new_keys(self, draft: Draft) -> Iterable[tuple[str, str]]:
        """There are none if all samples have the KEYs that they have in one parent."""
        if len(draft.plan.sources) == 1 and not places.numbers_samples(draft.plan.units):
            return ()
        shards = [unit for unit in draft.pending(draft.plan.units) if unit.access is not None]
        return new_keys(self._scratch, f"{self._whereabouts}-keys", self._stored_keys(draft), shards)

    def _copy(self, leader: Leader, shards: Sequence[Unit]) -> None:
        """The second pass. A unit that has been emptied only needs its receipt."""
        draft, share = self._draft, self.share(self._draft.plan)
        units = [*shards, *(unit for unit in draft.pending(share) if unit.kind == VOID)]
        if not units:
            return
        if len(draft.plan.sources) > 1:  # a later call may finish the dataset, and name only some of them
            self.past()
        self.console.note(f"Shards to copy, with the new columns: {len(shards):,}")
        order = CopyOrder(plan=draft.plan.outline(), whereabouts=self._whereabouts)
        leader.tell(self._copying, order)
        self._copying.obey(order, 0)
        leader.run(self._copying, units, Progress(len(share), len(share) - len(units), None))

    def past(self) -> list[Checksummed]:
        """A parent that this call leaves out has handed its past on in an earlier run."""
        own = past.hand_on(self._readers, self.ledger.folder, self.console.warn)
        has_other_parents = set(self._draft.plan.sources) - {parent.name for parent in self._parents}
        return past.stored_in(self.ledger.folder) if has_other_parents else own
