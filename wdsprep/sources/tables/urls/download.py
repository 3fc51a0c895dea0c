"""Runs img2dataset for one unit, and commits what it fetched to the raw folder."""

import contextlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from wdsprep.errors import Blame, NotDamage, TransientError
from wdsprep.records import Sample
from wdsprep.sources.base import Context, Damage
from wdsprep.storage import Folder
from wdsprep.storage.http.fetch import Fetcher, is_outage
from wdsprep.storage.liveness import limited_wait

ORIGINAL_SIZE = "wdsprep_original_size"  # in the JSON of an image that was resized
_START_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Download:
    tar: str | None  # its location; None if no row gave an image
    images: int
    failures: dict[str, list[str]]  # by key: reason and detail


def load_download(raw: Folder, name: str, context: Context) -> Download | None:
    """As with a shard, only the receipt makes it done. What an outage left needs --accept-damaged each time."""
    with contextlib.suppress(ValueError, KeyError):
        receipt = json.loads(raw.read(f"{name}.json") or b"")
        if receipt["outage"] and not context.damage:
            return None
        if not receipt["images"]:
            return Download(None, 0, receipt["failures"])
        if raw.exists(f"{name}.tar"):
            return Download(raw.location(f"{name}.tar"), receipt["images"], receipt["failures"])
    return None


def _run_img2dataset(samples: Sequence[Sample], spool: str, tar: str, context: Context) -> dict[str, list[str]]:
    """In a process of its own: it fails in a DataLoader worker, and only a process can be ended for sure."""
    settings = context.spec.download
    request = {
        "parent": os.getpid(),
        "spool": spool,
        "tar": tar,
        "settings": settings.model_dump(mode="json"),
        "max_bytes": context.limits.member_bytes,
        "max_pixels": context.limits.pixels,
        "colors": context.colors.model_dump(include={"color", "background"}),
        "rows": [[sample.key, sample.url, next(iter(sample.captions), None), sample.meta] for sample in samples],
    }
    slowest = Fetcher(settings.timeout, settings.retries + 1, 0).longest_seconds
    try:
        process = subprocess.run(
            [sys.executable, "-m", "wdsprep.sources.tables.urls.downloader"],
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=_START_SECONDS + slowest * math.ceil(len(samples) / settings.thread_count),
        )
    except subprocess.TimeoutExpired:
        raise NotDamage("the download passed its deadline", Blame.WORKER) from None
    if process.returncode:
        last = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NotDamage(f"img2dataset failed with status {process.returncode}: {last}", Blame.WORKER)
    return json.loads(process.stdout)


def download(samples: Sequence[Sample], whole: bool, raw: Folder, name: str, context: Context) -> Download:
    raw.sweep()
    spool, tar = raw.temporary(), raw.temporary()
    try:
        failures = {}
        if samples:
            with limited_wait():
                failures = _run_img2dataset(samples, str(spool.path), str(tar.path), context)
        reasons = [failures[sample.key][0] if sample.key in failures else None for sample in samples]
        outage = is_outage(reasons, whole)
        if outage:
            _, example = failures.get(samples[-1].key, ["", ""])
            failed = f"{len(failures)} of its {len(samples)} downloads failed"
            error = TransientError(f"{failed}, as in an outage ({example})")
            if not context.accepts(error):
                raise error
        images = len(samples) - len(failures)
        tar.sync()
        with raw.lock():
            if not load_download(raw, name, context):
                if images:
                    raw.publish(tar, f"{name}.tar")
                receipt = {"images": images, "failures": failures, "outage": outage}
                if not (outage and context.damage is Damage.OVERLOOKED):
                    raw.write(f"{name}.json", json.dumps(receipt).encode())
    finally:
        spool.discard()
        tar.discard()
    location = raw.location(f"{name}.tar") if images else None
    return load_download(raw, name, context) or Download(location, images, failures)
