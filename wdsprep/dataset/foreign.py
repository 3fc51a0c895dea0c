"""The files beside a dataset's shards that describe them to other libraries. None may outlive those shards."""

import json

from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Manifest
from wdsprep.storage import Folder

ENERGON_FOLDER = ".nv-meta"
ENERGON_COUNTS = f"{ENERGON_FOLDER}/.info.json"
ENERGON_INDEX_SUFFIX = ".idx"
# `energon prepare` also writes these. Its dataset.yaml and split.yaml may be the user's own work, so they stay.
_ENERGON_DERIVED = (f"{ENERGON_FOLDER}/index.sqlite", f"{ENERGON_FOLDER}/index.uuid", f"{ENERGON_FOLDER}/.info.yaml")


def shard_lists(manifest: Manifest) -> dict[str, str]:
    """The text of the lists for open_clip and for wids, by file name."""
    listed = [{"url": shard.name, "nsamples": shard.samples, "filesize": shard.bytes} for shard in manifest.shards]
    return {
        layout.SIZES: json.dumps({shard.name: shard.samples for shard in manifest.shards}),
        layout.WIDS_INDEX: json.dumps({"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": listed}),
    }


def remove_energon_index(folder: Folder) -> str | None:
    """For a dataset whose shards change, which Energon would read at their old offsets.

    Returns a note for the user, or None if there was no such index.
    """
    indexes = [name for name in folder.names() if name.endswith(f".tar{ENERGON_INDEX_SUFFIX}")]
    if not indexes and not folder.exists(ENERGON_COUNTS):
        return None
    for name in (*indexes, *_ENERGON_DERIVED, ENERGON_COUNTS):
        folder.remove(name)
    return (
        f"the Energon index in {folder.url} was out of date, and has been removed; "
        "write it again with `wdsprep export --format energon`"
    )
