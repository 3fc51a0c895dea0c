"""Finds a dataset's files, wherever they lie, and reads its manifest."""

import json
import os
from typing import Any

from wdsprep.dataset import layout
from wdsprep.dataset.changing import is_changing
from wdsprep.dataset.files import MAX_OPEN, Files
from wdsprep.dataset.manifest import Manifest, damaged_manifest
from wdsprep.dataset.remote.folder import CacheFolder
from wdsprep.errors import UsageError

Location = str | os.PathLike[str]


def _locate(path: Location) -> str:
    """An absolute path, or a URL."""
    location = os.fspath(path).removeprefix("file://")
    if "://" in location:
        return location.rstrip("/")
    return os.path.abspath(os.path.expanduser(location))


def open_files(path: Location, cache_dir: Location | None, cache_bytes: int, max_open: int = MAX_OPEN) -> Files:
    """For training, which reads a dataset many times. Remote shards stay in `cache_dir`, or else in the home cache."""
    location, cache = _locate(path), CacheFolder(cache_dir, cache_bytes)
    if os.path.isabs(location):
        return Files(location, max_open, cache)
    from wdsprep.dataset.remote.cache import CachedFiles  # a local dataset needs no network library

    return CachedFiles(location, max_open, cache)


def open_uncached(path: Location, shards_at_once: int) -> Files:
    """For a command, which must leave nothing behind. Only the last few remote shards take room, while it runs."""
    location = _locate(path)
    if os.path.isabs(location):
        return Files(location, min(MAX_OPEN, max(8, shards_at_once)))
    from wdsprep.dataset.remote.files import TemporaryCopies

    return TemporaryCopies(location, shards_at_once)


def _lacks_a_manifest(files: Files) -> UsageError:
    if files.read(layout.plan_name(0)):
        return UsageError(f"{files.url} is not complete; run the command that writes it again")
    if files.read(f"{layout.TRAIN}/{layout.MANIFEST}"):
        return UsageError(f"{files.url} holds a dataset for each split; name one of them, such as {files.url}/train")
    return UsageError(f"{files.url} has no {layout.MANIFEST}; name the --out folder of `wdsprep encode`")


def read_document(files: Files, even_if_changing: bool = False) -> dict[str, Any]:
    """The manifest of a complete dataset, as the JSON that is stored.

    During a change that is the old version, whose samples can still be read. Its other files may be the new one's.
    """
    data = files.read(layout.MANIFEST)
    if data is None:
        raise _lacks_a_manifest(files)
    if not even_if_changing and is_changing(files.exists):
        raise UsageError(
            f"{files.url} is not complete, since it is in the middle of a change; wait for the job that changes it, "
            "or, if that has stopped, run its command again"
        )
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged_manifest(files.url, error) from None


def read_for_training(files: Files) -> dict[str, Any]:
    """Training goes on during a change, on the old version. It does not during a repair, since that version is bad."""
    document = read_document(files, even_if_changing=True)
    return read_document(files) if files.exists(layout.CONDEMNED) else document


def read_manifest(files: Files, even_if_changing: bool = False) -> Manifest:
    return Manifest.from_json(read_document(files, even_if_changing), files.url)
