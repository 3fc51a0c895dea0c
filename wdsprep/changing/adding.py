"""A job of `add`. `AddJob.lead` is the whole story."""

import dataclasses
import functools
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from wdsprep.changing import reporting
from wdsprep.changing.additions import Addition, Setting
from wdsprep.changing.committing import Change, decide, revise
from wdsprep.changing.current import Current, folder_to_change
from wdsprep.changing.new_values import ShardValues
from wdsprep.changing.revising import ReviseOrder, RevisePass, Workspace, pending, run_pass
from wdsprep.dataset import empty_caption, layout
from wdsprep.dataset.columns import CAPTION, RECORD, Role
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard_reader import ShardReader
from wdsprep.deriving.computing import Assignment, ComputeJob, scratch_name
from wdsprep.deriving.copying import SEARCHED_IN_VAIN
from wdsprep.deriving.new_columns import NewColumns
from wdsprep.deriving.parents import parent_at
from wdsprep.deriving.pictures import Pictures
from wdsprep.deriving.planning import listed_shards
from wdsprep.deriving.recipe import RecipeName
from wdsprep.deriving.whereabouts import Fate, Whereabouts, build_whereabouts
from wdsprep.errors import NothingKept, Overtaken, SourceError
from wdsprep.jobs.job import run_job
from wdsprep.jobs.leader import Leader
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.outcome import Result
from wdsprep.jobs.passes import Pass
from wdsprep.plan.merging import numbered
from wdsprep.plan.plan import Plan, load_plan, save_plan
from wdsprep.run.drafting import Named, check_models
from wdsprep.run.options import Options
from wdsprep.run.site import Site
from wdsprep.sources.base import Listing
from wdsprep.sources.selection import join
from wdsprep.storage import Folder
from wdsprep.text import first_few

_NOT_IN_THE_TABLE = "not_in_join", "no_caption"  # such a sample is meant to keep its caption
_SOME_WERE_SKIPPED = "some-were-skipped"  # a file in the workspace


class _AddingPass(RevisePass):
    def __init__(self, folder: Folder, scratch: Folder, addition: Addition, accept_damaged: bool) -> None:
        super().__init__(folder)
        self._scratch, self._addition, self._accept_damaged = scratch, addition, accept_damaged

    @functools.cached_property
    def _computed(self) -> tuple[NewColumns, Whereabouts]:
        return NewColumns(self._scratch), Whereabouts(self._scratch, self.order.whereabouts)

    def new_values(self, shard: ShardReader) -> ShardValues:
        """The first pass also gives every caption, label and record, which seldom change."""
        scratch, whereabouts = self._computed
        unchanged = {Role.LABEL}
        may_draw_other_variants = self._addition.recipe.source.tags  # under an anonymous KEY
        if not (self._addition.has_new_captions or may_draw_other_variants):
            unchanged.add(Role.CAPTION)
            has_new_views = self._addition.recipe.views.keys() - {column.view for column in shard.columns.values()}
            if RECORD in self._addition.kept and not has_new_views:
                unchanged.add(Role.RECORD)
        replaceable = [name for name, column in scratch.reader.columns.items() if column.role not in unchanged]
        values = ShardValues(shard, self.plan.columns, replaceable, scratch, whereabouts, self._corrected_columns())
        if self._addition.has_new_captions and not self._accept_damaged:
            self._check_all_get_their_captions(shard, values.fates)
        return values

    def _corrected_columns(self) -> list[str]:
        count = self._addition.recipe.source.own_caption_count if self._addition.corrects_captions else 0
        return [CAPTION.of_caption(number).name for number in range(count)]

    def _check_all_get_their_captions(self, shard: ShardReader, fates: Sequence[Fate]) -> None:
        """Nothing would show that a sample has kept its old one. A new captioner's missing text does show."""
        if self._addition.recipe.captioners.keys() - {column.encoder for column in self._addition.kept}:
            return
        for key, (place, skip, _) in zip(shard.keys, fates, strict=True):
            if not place and not (skip and skip["reason"] in _NOT_IN_THE_TABLE):
                self._scratch.write(SEARCHED_IN_VAIN, b"")
                why = f"it is skipped as {skip['reason']} ({skip['detail']})" if skip else "its picture was not found"
                raise SourceError(
                    f"{skip['key'] if skip else key} cannot get its new caption, since {why}. "
                    "With --accept-damaged, such samples keep their old captions"
                )


class AddJob:
    def __init__(self, location: str, recipe: RecipeName, changes: Sequence[Setting], options: Options) -> None:
        self._folder, self._options = folder_to_change(location), options
        self._parent = parent_at(location, Reader.open(location).manifest)
        self._addition = Addition.asked_for(self._parent.manifest, recipe, changes)
        self._site = Site.at(self._folder, self._addition.recipe, options)
        self.console = self._site.console
        asked = self._addition.recipe
        self._tables = join.find_tables(asked.join, asked.limits) if asked.join else []
        versions = [table.version.text for table in self._tables]  # an edited table begins the work anew
        self._workspace = Workspace.of(self._folder, self._parent.manifest.digest, asked.digest(), *versions)
        self._computing = ComputeJob(self._workspace.folder, self._addition.recipe, options)
        self._computing.site = dataclasses.replace(self._computing.site, home=self._folder)
        self._scratch, self._computed = self._computing.ledger.folder, Result(complete=True)
        self._revising = _AddingPass(self._folder, self._scratch, self._addition, options.accept_damaged)
        self.sides: Collection[AddJob] = [self]  # the jobs of all sides of a split
        self.is_unlisted = False  # its table of corrections has none of this side's samples

    def run(self) -> Result:
        return run_job(self.lead, self.passes, self.console, self._folder.url)

    def passes(self) -> list[Pass[Any]]:
        return [*self._computing.passes(), self._revising]

    def lead(self, leader: Leader) -> Result:
        try:
            return self._add(leader)
        except NothingKept:
            self.is_unlisted = self._addition.only_corrects_captions and not self._options.part
            if not self.is_unlisted or all(job.is_unlisted for job in self.sides):
                raise
        self._workspace.clear()
        return reporting.as_it_stands(self._folder, self.console, "The table has no caption for this side.")

    def _add(self, leader: Leader) -> Result:
        current, shards = Current.open(self._parent.location), self._shards_to_revise()
        if current.manifest.digest != self._parent.manifest.digest:
            raise Overtaken(f"another job has changed {self._folder.url} while this one started")
        if not shards:
            return reporting.as_it_stands(self._folder, self.console, "The dataset has all these columns already.")

        def steps() -> bool:
            if mine := pending(current, self._workspace, shards, self._options.part):
                self._assign(current, mine)
                self._computed = self._computing.lead(leader)
                if not self._computed.complete:
                    return False
                self._put_in_order(leader, current, mine)
            if not leader.failures or self._scratch.exists(SEARCHED_IN_VAIN):
                self._workspace.folder.remove(scratch_name(self._options.part))
            change = self._change(current)
            return change is not None and decide(current, self._workspace, change, shards)

        if revise(current, self._workspace, steps):
            return reporting.as_it_stands(self._folder, self.console, self._what_is_new())
        return reporting.not_committed(self.console, leader.failures) if self._computed.complete else self._computed

    def _what_is_new(self) -> str:
        manifest = Reader.open(self._parent.location).manifest
        new = [name for name in manifest.columns if name not in self._parent.manifest.columns]
        if new:
            return f"Added: {first_few(new)}."
        if not self._addition.has_new_captions:
            return "The columns are up to date."
        is_the_same = manifest.shards == self._parent.manifest.shards
        return "No caption has changed." if is_the_same else "The new captions are stored."

    def _shards_to_revise(self) -> list[int]:
        shards, addition = enumerate(self._parent.manifest.shards), self._addition
        return [number for number, x in shards if addition.adds_more or addition.retried & x.missing.keys()]

    def _lacking(self, current: Current, shards: Sequence[int]) -> set[str]:
        """The KEYs of the samples whose values are looked for again."""
        keys = set[str]()
        for shard in map(current.reader.shard, shards):
            own = shard.keys
            for name in self._addition.retried:
                keys.update(own[row] for row in (shard.member_sizes(name) == 0).nonzero()[0])
        return keys

    def _assign(self, current: Current, shards: Sequence[int]) -> None:
        recipe, kept, manifest = self._addition.recipe, self._addition.kept, current.manifest
        named = Named(
            (), self._site.context, Listing(self.console.warn), self._tables, lambda: self._computing.draft(self._site)
        )
        models = {name: model for name, model in manifest.models.items() if name in {x.encoder for x in kept}}
        plan = Plan(recipe, models, [], manifest.classes, [], named.join_version, [self._parent.name], kept=kept)
        units = numbered(listed_shards([self._parent], plan))
        plan = dataclasses.replace(plan, units=units, join_bytes=named.join_bytes)
        only = None if self._addition.adds_more else self._lacking(current, shards)
        pictures, own = Pictures([self._parent], self._site), [units[number] for number in shards]
        self._computing.assignment = Assignment(plan, own, [self._parent], pictures, named, only)
        self._computing.when_settled = functools.partial(self._settle, current)

    def _settle(self, current: Current, computing: Plan) -> None:
        """Before the first unit. All parts must run the same models, and those that a stored column came from."""
        self._addition.revised_plan(current.plan, computing)
        check_models(current.ledger, current.plan, computing.models)
        folder = self._workspace.folder
        save_plan(folder, dataclasses.replace(computing, generation=0, units=[]))
        check_models(Ledger(self._folder), load_plan(folder) or computing, computing.models)

    def _change(self, current: Current) -> Change | None:
        """None until some part has settled the columns."""
        if not (computing := load_plan(self._workspace.folder)):
            return None
        owners = {owner for x in computing.columns for owner in (x.encoder, x.view) if owner}
        had = {column.encoder for column in current.plan.columns} if self._ran_on_only_some() else set()
        return Change(
            self._addition.revised_plan(current.plan, computing),
            owners - had if self._addition.adds_more else (),
            empty_caption.from_bytes(self._workspace.folder.read(layout.EMPTY_CAPTION)),
            uncounted=owners & had,
            reads_more_files=bool(set(self._addition.recipe.view_files) - set(current.plan.recipe.view_files)),
        )

    def _ran_on_only_some(self) -> bool:
        return self._workspace.folder.exists(_SOME_WERE_SKIPPED)

    def _put_in_order(self, leader: Leader, current: Current, shards: Sequence[int]) -> None:
        """The second pass, which puts the new values in the shards' order."""
        computed = Reader.open(self._scratch.location(""))
        empty_caption.store(self._workspace.folder, computed.empty_caption())
        if self._addition.adds_more and computed.manifest.skipped:
            self._workspace.folder.write(_SOME_WERE_SKIPPED, b"")
        whereabouts, change = f"{layout.STATE}/{uuid.uuid4().hex}.sqlite", self._change(current)
        if not change:
            raise Overtaken(f"another job has changed {self._folder.url}, and removed the work of this one")
        with self.console.if_long("Still indexing the new columns"):
            build_whereabouts(self._scratch, whereabouts, ())
        self.console.note(f"Shards whose new columns are to be put in order: {len(shards):,}")
        digest, name = current.manifest.digest, self._workspace.name
        order = ReviseOrder(plan=change.plan.outline(), digest=digest, workspace=name, whereabouts=whereabouts)
        run_pass(leader, self._revising, order, dict.fromkeys(shards, ()))

    def dry_run(self) -> None:
        from wdsprep.run import trial

        current = Current.open(self._parent.location)
        if shards := pending(current, self._workspace, self._shards_to_revise(), self._options.part):
            self._assign(current, shards)
            trial.dry_run(self._computing)
        else:
            self.console.say("Nothing is left to compute.")
