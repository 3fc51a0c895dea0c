"""Adds up the receipts and, when none is missing, writes the manifest."""

import contextlib
import hashlib
import json
import math
import platform
from collections import Counter
from collections.abc import Sequence
from typing import Any

import wdsprep
from wdsprep.format import layout
from wdsprep.format.manifest import Checksummed, Damaged, Manifest, ShardEntry, Statistics
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan, plan_name
from wdsprep.plan.schedule import describes
from wdsprep.records import Receipt, Unit
from wdsprep.sources.selection.join import INDEXES
from wdsprep.storage import Folder

_LIBRARIES = (
    *("torch", "diffusers", "transformers", "open_clip_torch", "timm"),
    *("webdataset", "pillow", "simplejpeg", "numpy"),
)
DEMONSTRATION = (
    "These latents are only a demonstration. They come from a stand-in VAE with random weights, so do not train on "
    "them. For real ones, run `make encode` again when the model can be had, or add ARGS='--vae FOLDER'. That run "
    "replaces this output."
)


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"wdsprep": wdsprep.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _latent_statistics(receipts: Sequence[Receipt]) -> Statistics | None:
    sums = [receipt.sums for receipt in receipts if receipt.sums.count]
    if not sums:
        return None
    count = sum(part.count for part in sums)
    means = [math.fsum(channel) / count for channel in zip(*(part.total for part in sums), strict=True)]
    squares = [math.fsum(channel) / count for channel in zip(*(part.squares for part in sums), strict=True)]
    deviations = [math.sqrt(max(square - mean**2, 0)) for square, mean in zip(squares, means, strict=True)]
    return Statistics(mean=means, std=deviations)


def _total(counts: Sequence[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in filter(None, counts):
        total.update(part)
    return dict(sorted(total.items()))


def summarize(plan: Plan, receipts: Sequence[Receipt]) -> Manifest:
    """The manifest that these receipts would make."""
    runtimes = {str(receipt.runtime): receipt.runtime for receipt in receipts if receipt.written}
    return Manifest(
        samples=sum(receipt.written for receipt in receipts),
        read=sum(receipt.read for receipt in receipts),
        skipped=_total([receipt.skipped for receipt in receipts]),
        notes=_total([receipt.notes for receipt in receipts]),
        damaged=[
            Damaged(source=plan.units[receipt.unit].label, error=receipt.damage, samples_kept=receipt.written)
            for receipt in receipts
            if receipt.damage
        ],
        recipe=plan.recipe.model_dump(mode="json"),
        models=plan.models,
        columns={column.name: column for column in plan.columns},
        classes=plan.classes,
        buckets=_total([shard.buckets for receipt in receipts for shard in receipt.shards]),
        latent_statistics=_latent_statistics(receipts),
        runtimes=[runtimes[name] for name in sorted(runtimes)],
        demonstration=DEMONSTRATION if plan.is_demonstration else None,
        shards=[
            ShardEntry(source=plan.units[receipt.unit].source, **vars(shard))
            for receipt in receipts
            for shard in receipt.shards
        ],
    )


def audit(plan: Plan, ledger: Ledger, units: Sequence[Unit]) -> tuple[list[Receipt], list[Unit]]:
    """The receipts that hold, and the units that lack one. A receipt that does not hold is revoked."""
    finished = ledger.finished()
    present = [unit for unit in units if unit.index in finished]
    found = ledger.receipts([unit.index for unit in present])
    sizes, digest = ledger.folder.sizes(), plan.recipe.digest()
    receipts = []
    for unit, receipt in zip(present, found, strict=True):
        if (
            receipt
            and describes(receipt, unit, digest)
            and (plan.recipe.limit or not receipt.partial)
            and all(sizes.get(shard.name) == shard.bytes for shard in receipt.shards)
        ):
            receipts.append(receipt)
        elif not ledger.folder.exists(plan_name(plan.generation + 1)):  # else a newer job knows better
            ledger.revoke(unit.index)
    good = {receipt.unit for receipt in receipts}
    return receipts, [unit for unit in units if unit.index not in good]


def _remove_stray_shards(folder: Folder, plan: Plan, manifest: Manifest) -> None:
    """A kill between a shard and its receipt can leave a shard that the unit's next try did not replace."""
    for name in set(folder.names()) - {shard.name for shard in manifest.shards}:
        unit = layout.unit_of_shard(name)
        if unit is not None and unit < len(plan.units):
            folder.remove(name)


def _write_indexes(folder: Folder, shards: Sequence[ShardEntry]) -> None:
    """For open_clip and for wids."""
    listed = [{"url": shard.name, "nsamples": shard.samples, "filesize": shard.bytes} for shard in shards]
    index = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": listed}
    folder.write(layout.SIZES, json.dumps({shard.name: shard.samples for shard in shards}).encode())
    folder.write(layout.WIDS_INDEX, json.dumps(index).encode())


def finalize(plan: Plan, ledger: Ledger, manifest: Manifest) -> bool:
    """Writes the manifest, which says "complete". False if a newer plan has overtaken this one."""
    folder = ledger.folder
    with folder.lock():
        if folder.exists(plan_name(plan.generation + 1)):
            return False
        if folder.exists(layout.MANIFEST):
            return True
        _remove_stray_shards(folder, plan, manifest)
        _write_indexes(folder, manifest.shards)
        extras: dict[str, Any] = {"versions": _versions()}
        if empty := folder.read(layout.EMPTY_CAPTION):
            extras["empty_caption"] = Checksummed(name=layout.EMPTY_CAPTION, sha256=hashlib.sha256(empty).hexdigest())
        folder.write(layout.MANIFEST, json.dumps(manifest.model_copy(update=extras).as_json(), indent=1).encode())
    folder.remove(layout.FAILURES)
    folder.remove(layout.STAGED)  # units that turned out to lie past a limit
    folder.remove(INDEXES)
    folder.sweep(idle=True)
    return True
