"""Adds up the receipts and, when none is missing, writes the manifest."""

import contextlib
import json
import math
import platform
from collections import Counter
from collections.abc import Sequence
from typing import Any

import wdsprep
from wdsprep.dataset import empty_caption, layout
from wdsprep.dataset.foreign import shard_lists
from wdsprep.dataset.manifest import Damaged, Manifest, ShardEntry, Statistics
from wdsprep.dataset.migrations.stored import OFFSETS
from wdsprep.jobs.handover import Handover, abort_unfinished_uploads, clear_uploads
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt
from wdsprep.plan.plan import Plan
from wdsprep.plan.standing import Standing
from wdsprep.records import Unit
from wdsprep.sources.selection.join_index import INDEXES
from wdsprep.storage import Folder

_LIBRARIES = (
    *("torch", "diffusers", "transformers", "open_clip_torch", "timm"),
    *("webdataset", "pillow", "simplejpeg", "numpy"),
)
DEMONSTRATION = (
    "These latents are only a demonstration. They come from a stand-in VAE with random weights, so do not train on "
    "them. For real ones, run `make encode` again when the model can be had, or add ARGS='--vae FOLDER'."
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
        examples={name: text for receipt in reversed(receipts) for name, text in receipt.examples.items()},
        damaged=[
            Damaged(source=plan.units[receipt.unit].label, error=receipt.damage, samples_kept=receipt.written)
            for receipt in receipts
            if receipt.damage
        ],
        recipe=plan.recipe.model_dump(mode="json"),
        models=plan.models,
        columns={column.name: column for column in plan.columns},
        groups={name: list(columns) for name, columns in plan.groups.items()},
        classes=plan.classes,
        buckets=_total([shard.buckets for receipt in receipts for shard in receipt.shards]),
        latent_statistics=_latent_statistics(receipts),
        runtimes=[runtimes[name] for name in sorted(runtimes)],
        demonstration=DEMONSTRATION if plan.is_demonstration else None,
        remix=plan.remix,
        past=list(plan.past),
        drops=list(map(list, plan.drops)),
        shards=[
            ShardEntry(source=plan.units[receipt.unit].source, **vars(shard))
            for receipt in receipts
            for shard in receipt.shards
        ],
    )


def audit(plan: Plan, ledger: Ledger, units: Sequence[Unit]) -> tuple[list[Receipt], list[Unit]]:
    """The receipts that hold, and the units that lack one. A receipt that does not hold is revoked."""
    standing = Standing(plan, ledger)
    good, bad = standing.sort_out()
    for unit in bad:
        standing.revoke(unit)
    missing = [unit for unit in units if unit.index not in good]
    if missing and ledger.is_complete():
        standing.revoke(missing[0].index)
    return [good[unit.index] for unit in units if unit.index in good], missing


def _remove_stray_shards(ledger: Ledger, plan: Plan, manifest: Manifest) -> None:
    """A kill between a shard and its receipt can leave a shard that the unit's next try did not replace."""
    for name in set(ledger.folder.names()) - {shard.name for shard in manifest.shards}:
        unit = layout.unit_of_shard(name)
        if unit is not None and unit < len(plan.units):
            for file in reversed(layout.files_of(name, plan.groups)):
                ledger.remove_fenced(file)


def _with_empty_caption(folder: Folder, manifest: Manifest) -> Manifest:
    data = folder.read(layout.EMPTY_CAPTION)
    return manifest.model_copy(update={"empty_caption": empty_caption.entry_for(data) if data else None})


def _summary_files(manifest: Manifest) -> dict[str, str]:
    """The indexes for open_clip and for wids, and last the manifest."""
    document = manifest.model_copy(update={"versions": _versions()}).as_json()
    return shard_lists(manifest) | {layout.MANIFEST: json.dumps(document, indent=1)}


def _stored_manifest(folder: Folder) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(folder.read(layout.MANIFEST) or b""))
    return {}


def _has_the_same_shards(stored: dict[str, Any], manifest: Manifest) -> bool:
    with contextlib.suppress(KeyError, TypeError):
        checksums = {shard["name"]: shard["sha256"] for shard in stored["shards"]}
        return checksums == {shard.name: shard.sha256 for shard in manifest.shards} and stored["read"] == manifest.read
    return False


def write_summary(ledger: Ledger, manifest: Manifest) -> None:
    """The manifest takes the old one's place in one step. Two jobs' manifests may differ in their libraries."""
    folder, texts = ledger.folder, _summary_files(manifest)
    wanted = json.loads(texts[layout.MANIFEST]) | {"versions": None}

    def is_wanted() -> bool:
        ledger.check_fence()
        return _stored_manifest(folder) | {"versions": None} != wanted

    with contextlib.ExitStack() as exits:
        files = {}
        for name, text in texts.items():
            files[name] = folder.temporary(text.encode())
            exits.callback(files[name].discard)
        Handover(folder, ledger.generation, "manifest", is_wanted).deliver(files)


def _rests_on_the_receipts(ledger: Ledger, manifest: Manifest) -> bool:
    """Another job may have revoked a unit since they were added up, and even have made it again."""
    receipts = filter(None, ledger.receipts(sorted({shard.unit for shard in manifest.shards})))
    checksums = {shard.name: shard.sha256 for receipt in receipts for shard in receipt.shards}
    return checksums == {shard.name: shard.sha256 for shard in manifest.shards}


def _clear_working_state(ledger: Ledger) -> None:
    for directory in (layout.FAILURES, layout.STAGED, layout.CAPTIONS):
        ledger.check_fence()
        ledger.folder.remove(directory)
    clear_uploads(ledger.folder, before=ledger.generation + 1)
    abort_unfinished_uploads(ledger.folder, before=ledger.generation + 1)
    ledger.folder.sweep(idle=True)


def _remove_old_version(ledger: Ledger, plan: Plan, manifest: Manifest) -> None:
    """Only once the new manifest stands. The mark of the change outlasts this, so a kill leaves it to the next run."""
    _remove_stray_shards(ledger, plan, manifest)
    for name in ledger.folder.names(layout.ASIDE):
        ledger.remove_fenced(f"{layout.ASIDE}/{name}")
    ledger.remove_fenced(layout.CONDEMNED, lambda: _rests_on_the_receipts(ledger, manifest))


def _replace_manifest(plan: Plan, ledger: Ledger, manifest: Manifest) -> bool:
    """False if the manifest is already out of date."""
    folder = ledger.folder
    if folder.exists(layout.MANIFEST) and not _rests_on_the_receipts(ledger, manifest):
        return False
    if ledger.is_complete():
        ledger.mark_as_changing(lambda: not _has_the_same_shards(_stored_manifest(folder), manifest))
    if is_first := not folder.exists(layout.MANIFEST):
        _remove_stray_shards(ledger, plan, manifest)
    write_summary(ledger, _with_empty_caption(folder, manifest))
    if not is_first:
        _remove_old_version(ledger, plan, manifest)
    ledger.remove_fenced(layout.CHANGING, lambda: _rests_on_the_receipts(ledger, manifest))
    for directory in (INDEXES, OFFSETS):
        folder.remove(directory)
    return ledger.is_complete()


def finalize(plan: Plan, ledger: Ledger, manifest: Manifest) -> bool:
    """Writes the manifest, and ends the change. False if a receipt has been revoked since it was added up."""
    with ledger.fenced():
        if not {shard.unit for shard in manifest.shards} <= ledger.finished():
            return False
        is_stored = ledger.is_complete() and _has_the_same_shards(_stored_manifest(ledger.folder), manifest)
        if not (is_stored or _replace_manifest(plan, ledger, manifest)):
            return False
        _clear_working_state(ledger)
    return True
