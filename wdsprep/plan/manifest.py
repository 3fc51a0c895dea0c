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
from wdsprep.plan.ledger import Ledger
from wdsprep.plan.plan import Plan, plan_name
from wdsprep.plan.schedule import describes
from wdsprep.records import Receipt, Unit
from wdsprep.sources.join import INDEXES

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


def _latent_statistics(receipts: Sequence[Receipt]) -> dict[str, list[float]] | None:
    sums = [receipt.sums for receipt in receipts if receipt.sums.count]
    if not sums:
        return None
    count = sum(part.count for part in sums)
    means = [math.fsum(channel) / count for channel in zip(*(part.total for part in sums), strict=True)]
    squares = [math.fsum(channel) / count for channel in zip(*(part.squares for part in sums), strict=True)]
    deviations = [math.sqrt(max(square - mean**2, 0)) for square, mean in zip(squares, means, strict=True)]
    return {"mean": means, "std": deviations}


def _total(counts: Sequence[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for part in filter(None, counts):
        total.update(part)
    return dict(sorted(total.items()))


def summarize(plan: Plan, receipts: Sequence[Receipt]) -> dict[str, Any]:
    """The manifest that these receipts would make."""
    shards = [
        {"name": s.name, "source": plan.units[r.unit].source, "samples": s.samples, "bytes": s.bytes}
        | {"sha256": s.sha256, "buckets": s.buckets}
        for r in receipts
        for s in r.shards
    ]
    runtimes = {str(receipt.runtime): receipt.runtime for receipt in receipts if receipt.written}
    return {
        "format_version": layout.FORMAT_VERSION,
        "samples": sum(receipt.written for receipt in receipts),
        "read": sum(receipt.read for receipt in receipts),
        "skipped": _total([receipt.skipped for receipt in receipts]),
        "notes": _total([receipt.notes for receipt in receipts]),
        "damaged": [
            {"source": plan.units[r.unit].label, "error": r.damage, "samples_kept": r.written}
            for r in receipts
            if r.damage
        ],
        "recipe": plan.recipe.model_dump(mode="json"),
        "models": plan.models,
        "columns": {
            column.name: {
                "member": column.member,
                "dtype": column.dtype,
                "shape": column.shape,
                **column.info,
            }
            for column in plan.columns
        },
        "classes": plan.classes,
        "buckets": _total([shard.buckets for receipt in receipts for shard in receipt.shards]),
        "latent_statistics": _latent_statistics(receipts),
        "runtimes": [runtimes[name].model_dump() for name in sorted(runtimes)],
        **({"demonstration": DEMONSTRATION} if plan.is_demonstration else {}),
        "shards": shards,
    }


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


def finalize(plan: Plan, ledger: Ledger, summary: dict[str, Any]) -> bool:
    """False if a newer plan has overtaken this one. The manifest is written last: it says "complete"."""
    folder, shards = ledger.folder, summary["shards"]
    with folder.lock():
        if folder.exists(plan_name(plan.generation + 1)):
            return False
        if folder.exists(layout.MANIFEST):
            return True
        # A kill between a shard and its receipt can leave a shard that the unit's next try did not replace.
        for name in set(folder.names()) - {shard["name"] for shard in shards}:
            if (unit := layout.unit_of_shard(name)) is not None and unit < len(plan.units):
                folder.remove(name)
        index = {
            "__kind__": "wids-shard-index-v1",
            "wids_version": 1,
            "shardlist": [{"url": s["name"], "nsamples": s["samples"], "filesize": s["bytes"]} for s in shards],
        }
        extras: dict[str, Any] = {"versions": _versions()}
        if empty := folder.read(layout.EMPTY_CAPTION):
            extras["empty_caption"] = {
                "name": layout.EMPTY_CAPTION,
                "sha256": hashlib.sha256(empty).hexdigest(),
            }
        manifest = {key: value for key, value in summary.items() if key != "shards"} | extras | {"shards": shards}
        folder.write(layout.SIZES, json.dumps({s["name"]: s["samples"] for s in shards}).encode())
        folder.write(layout.WIDS_INDEX, json.dumps(index).encode())
        folder.write(layout.MANIFEST, json.dumps(manifest, indent=1).encode())
    folder.remove(layout.FAILURES)
    folder.remove(layout.STAGED)  # units that turned out to lie past a limit
    folder.remove(INDEXES)
    folder.sweep(idle=True)
    return True
