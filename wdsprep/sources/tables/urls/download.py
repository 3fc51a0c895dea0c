"""Runs img2dataset for one unit, and commits what it fetched to the raw folder."""

import hashlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

from wdsprep.dataset.takedowns import Takedowns
from wdsprep.errors import Blame, NotDamage, Rejected
from wdsprep.sources.base import Context, Damage
from wdsprep.sources.tables.urls.dropping import DROPPED, blank, dropped_rows, takedowns_of
from wdsprep.sources.tables.urls.outages import check_downloads
from wdsprep.sources.tables.urls.raw import Download, Picture, pictures_in, read_receipt, still_there
from wdsprep.sources.tables.urls.reuse import find_pictures, marked
from wdsprep.sources.tables.urls.rows import Link
from wdsprep.storage import Folder
from wdsprep.storage.addresses import without_credentials
from wdsprep.storage.http.fetch import Fetcher
from wdsprep.storage.http.public_hosts import PRIVATE
from wdsprep.storage.liveness import limited_wait
from wdsprep.storage.output.temporary import Temporary

_START_SECONDS = 300


def load_download(raw: Folder, name: str, context: Context) -> Download | None:
    """None if the unit is still to be downloaded. What an outage left needs --accept-damaged each time."""
    done = read_receipt(raw, name)
    if not done or (done.outage and not context.damage) or still_there(raw, done.pictures) != done.pictures:
        return None
    if context.spec.download.private_hosts and any(reason == PRIVATE for reason, _ in done.failures.values()):
        return None
    return done


def _run_img2dataset(links: Sequence[Link], spool: str, tar: str, context: Context) -> dict[str, tuple[str, str]]:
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
        "rows": [[x.row, x.address, next(iter(x.sample.captions), None), x.sample.meta] for x in links],
    }
    slowest = Fetcher(settings.timeout, settings.retries + 1, 0).longest_seconds
    try:
        process = subprocess.run(
            [sys.executable, "-m", "wdsprep.sources.tables.urls.downloader"],
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=_START_SECONDS + slowest * math.ceil(len(links) / settings.thread_count),
        )
    except subprocess.TimeoutExpired:
        raise NotDamage("the download passed its deadline", Blame.WORKER) from None
    if process.returncode:
        last = without_credentials(process.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        raise NotDamage(f"img2dataset failed with status {process.returncode}: {last}", Blame.WORKER)
    return {row: (reason, detail) for row, (reason, detail) in json.loads(process.stdout).items()}


def _blank_dropped(tar: Temporary, takedowns: Takedowns) -> list[str]:
    """A picture that was taken down may come from another URL. Gives its rows."""
    with open(tar.path, "r+b") as file:
        rows = dropped_rows(file, takedowns) if takedowns else {}
        blank(file, rows)
    return list(rows)


def _publish(tar: Temporary, links: Sequence[Link], raw: Folder, name: str) -> dict[str, Picture]:
    with open(tar.path, "rb") as file:
        name += f"-{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}.tar"
        file.seek(0)
        pictures = pictures_in(file, name)
    tar.sync()
    raw.publish(tar, name)
    return {link.row: marked(pictures[link.row], link) for link in links if link.row in pictures}


def _commit(done: Download, raw: Folder, name: str, context: Context) -> Download:
    """If another job was first, its receipt stands."""
    receipt = done.model_dump_json().encode()
    if raw.create(f"{name}.json", receipt):
        return done
    if standing := load_download(raw, name, context):
        return standing
    raw.write(f"{name}.json", receipt)
    return done


def download(
    links: Sequence[Link],
    whole: bool,
    raw: Folder,
    name: str,
    index: str,
    known: Mapping[str, Picture],
    context: Context,
) -> Download:
    """Fetches the rows whose pictures the raw folder lacks.

    `whole` says that `links` are all the unit's rows, and `known` are pictures that are there, by row.
    """
    raw.sweep()
    takedowns = takedowns_of(raw)
    dropped = {x.row: DROPPED for x in links if takedowns and takedowns.has_row(x.sample.url, x.sample.fields)}
    links = [link for link in links if link.row not in dropped]
    pictures = find_pictures(links, raw, index, context.spec.download)
    pictures |= {link.row: known[link.row] for link in links if link.row in known}
    if unfinished := read_receipt(raw, name):
        pictures |= still_there(raw, unfinished.pictures)
    missing = [link for link in links if link.row not in pictures]
    spool, tar = raw.temporary(), raw.temporary()
    try:
        with limited_wait():
            failures = _run_img2dataset(missing, str(spool.path), str(tar.path), context) if missing else {}
            outcomes = [Rejected(*failures[link.row]) if link.row in failures else None for link in links]
            is_first = bool(links) and int(links[0].row) == 0
            outage = check_downloads(outcomes, whole, is_first, context) is not None
            if len(failures) < len(missing):
                dropped |= dict.fromkeys(_blank_dropped(tar, takedowns), DROPPED)
                pictures |= _publish(tar, missing, raw, name)
    finally:
        spool.discard()
        tar.discard()
    done = Download(pictures=pictures, failures=failures | dropped, outage=outage)
    if outage and context.damage is Damage.OVERLOOKED:
        return done
    return _commit(done, raw, name, context)
