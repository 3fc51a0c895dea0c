"""The version of a dataset that a revision starts from."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from wdsprep.dataset.manifest import Manifest, Shard
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.view_sizes import cells_of
from wdsprep.errors import UsageError
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt, Sums
from wdsprep.plan.merging import emptied
from wdsprep.plan.plan import Plan, load_plan
from wdsprep.plan.revision import finish_revision
from wdsprep.plan.standing import Standing
from wdsprep.recipe.loading import load_recipe
from wdsprep.records import Basis, Unit, Version, bucket_shape
from wdsprep.remixing.copy.writing import ONLY_COPIED
from wdsprep.sources.kinds import PREPARED
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import is_on_the_web, scrub


def folder_to_change(location: str) -> Folder:
    """With any revision that was killed brought to its end."""
    if is_on_the_web(location):
        raise UsageError(f"{scrub(location)} cannot be changed on a web server; download it, and change the copy")
    folder = open_folder(location)
    finish_revision(folder)
    return folder


def _latent_sums(manifest: Manifest) -> Sums:
    """Those that give the manifest's statistics."""
    latent, statistics = manifest.latent, manifest.latent_statistics
    if not (latent and statistics):
        return Sums()
    cells = {bucket: math.prod(cells_of(latent, bucket_shape(bucket)).values()) for bucket in manifest.buckets}
    count = sum(cells[bucket] * samples for bucket, samples in manifest.buckets.items())
    squares = [count * (mean**2 + std**2) for mean, std in zip(statistics.mean, statistics.std, strict=True)]
    return Sums(count=count, total=[count * mean for mean in statistics.mean], squares=squares)


def _plan_for_a_copy(manifest: Manifest) -> Plan:
    """A copy that left .wdsprep behind can be changed too. It is not saved yet, so its generation is -1."""
    sources = {shard.unit: shard.source for shard in manifest.shards}
    units = [
        Unit(PREPARED, sources.get(n, ""), Version("a copy", Basis.DIGEST), index=n) for n in range(max(sources) + 1)
    ]
    units = [unit if unit.index in sources else emptied(unit) for unit in units]
    plan = Plan(load_recipe(manifest.recipe), manifest.models, list(manifest.columns.values()), manifest.classes, units)
    return dataclasses.replace(plan, generation=-1, remix=manifest.remix, is_revised=True)


def _receipts_for_a_copy(manifest: Manifest, plan: Plan) -> dict[int, Receipt]:
    """The counts that the manifest has only for the whole dataset go with the first unit."""
    receipts: dict[int, Receipt] = {}
    for unit, entries in itertools.groupby(manifest.shards, lambda shard: shard.unit):
        shards, is_first = [Shard(**entry.model_dump(exclude={"source"})) for entry in entries], not receipts
        written, skipped = sum(shard.samples for shard in shards), manifest.skipped if is_first else {}
        receipts[unit] = Receipt(
            unit=unit,
            identity=plan.units[unit].version.text,
            recipe=plan.digest,
            read=written + sum(skipped.values()),
            written=written,
            skipped=skipped,
            notes=manifest.notes if is_first else {},
            shards=shards,
            sums=_latent_sums(manifest) if is_first else Sums(),
            partial=False,
            damage="",
            runtime=ONLY_COPIED,
        )
    return receipts


def _stored_receipts(manifest: Manifest, plan: Plan, ledger: Ledger) -> dict[int, Receipt]:
    receipts, _ = Standing(plan, ledger).sort_out()
    vouched_for = {shard.name: shard.sha256 for receipt in receipts.values() for shard in receipt.shards}
    if vouched_for != {shard.name: shard.sha256 for shard in manifest.shards}:
        ledger.check_fence()
        raise UsageError(
            f"the shards of {ledger.folder.url} are not those of its receipts; run `wdsprep verify` on it, and then "
            "the command that made it"
        )
    return receipts


@dataclass(frozen=True)
class Current:
    ledger: Ledger  # it follows the plan
    reader: Reader
    plan: Plan
    receipts: Mapping[int, Receipt]

    @property
    def manifest(self) -> Manifest:
        return self.reader.manifest

    @property
    def folder(self) -> Folder:
        return self.ledger.folder

    @property
    def version(self) -> str:
        return f"{self.plan.generation} {self.manifest.digest}"

    @classmethod
    def open(cls, location: str) -> "Current":
        """Refuses a dataset that is not complete."""
        ledger = Ledger(folder_to_change(location))
        plan = load_plan(ledger.folder)  # before the manifest, so that a change in between trips the fence
        reader = Reader.open(location)
        manifest = reader.manifest
        if plan:
            ledger.follow(plan.generation)
            receipts = _stored_receipts(manifest, plan, ledger)
        else:
            plan = _plan_for_a_copy(manifest)
            ledger.follow(plan.generation)
            receipts = _receipts_for_a_copy(manifest, plan)
        plan = dataclasses.replace(plan, groups=manifest.groups, drops=manifest.drops, past=manifest.past)
        return cls(ledger, reader, plan, receipts)
