"""Judges a dataset with `tarfile` and Pillow, and no code of wdsprep's."""

import contextlib
import hashlib
import io
import json
import tarfile
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from PIL import Image

from stress.storm.sources import POISON, SAMPLES_PER_TAR, UNREADABLE, caption_of, picture_of


class Wrong(Exception):
    pass


def read_dataset(filesystem: Any, out: str) -> tuple[dict[str, Any], dict[str, bytes]] | None:
    """The manifest and all shards beside it. None if the dataset is not complete, or a job changed it meanwhile."""

    def complete_manifest() -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            manifest = filesystem.cat_file(f"{out}/manifest.json")
            return None if filesystem.exists(f"{out}/.wdsprep/changing") else manifest
        return None

    if not (manifest := complete_manifest()):
        return None
    shards = filesystem.cat(filesystem.glob(f"{out}/shard-*.tar"), on_error="omit")
    if complete_manifest() != manifest:
        return None
    return json.loads(manifest), {path.rpartition("/")[2]: data for path, data in shards.items()}


def _captions(shard: bytes) -> list[str]:
    """Also checks each sample's pixels."""
    with tarfile.open(fileobj=io.BytesIO(shard)) as tar:
        members = {member.name: shard[member.offset_data : member.offset_data + member.size] for member in tar}
    captions = {name[:-4]: data.decode() for name, data in members.items() if name.endswith(".txt")}
    for key, caption in captions.items():
        item, number, _ = caption.split()
        expected = picture_of(caption_of(item, 0, 0) if item.startswith("photo") else caption)
        if Image.open(io.BytesIO(members[f"{key}.png"])).tobytes() != expected.tobytes():
            raise Wrong(f"{key} has the caption {caption} and other pixels")
        if json.loads(members[f"{key}.json"])["source_key"] not in (number, item):
            raise Wrong(f"{key} has the caption {caption} and another's source_key")
    return list(captions.values())


def _expected(item: str, version: int) -> list[str]:
    if item.startswith("photo"):
        return [caption_of(item, 0, version)]
    numbers = [n for n in range(SAMPLES_PER_TAR) if n != UNREADABLE and f"{item} {n}" != POISON]
    return [caption_of(item, number, version) for number in numbers]


def judge(
    manifest: Mapping[str, Any], shards: Mapping[str, bytes], oldest: Mapping[str, int], calm: Mapping[str, set[str]]
) -> None:
    """Every item of `oldest` must be there once and whole, in one version that is no older than that.

    `calm` has the checksums that undisturbed runs gave to the shards of the remote tars, in their first versions.
    """
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in shards.items()}
    listed = {shard["name"]: shard["sha256"] for shard in manifest["shards"]}
    if checksums != listed:
        raise Wrong(f"the manifest and the shards disagree on {sorted(checksums.items() ^ listed.items())}")
    if manifest["damaged"]:
        raise Wrong(f"a sound source was given up: {manifest['damaged']}")
    found = defaultdict(list)
    for name, data in shards.items():
        captions = _captions(data)
        for caption in captions:
            found[caption.split()[0]].append(caption)
        if captions[0].startswith("remote") and captions[0].endswith("v0000") and checksums[name] not in calm[name]:
            raise Wrong(f"{name} does not have the bytes of an undisturbed run")
    if missing := oldest.keys() - found.keys():
        raise Wrong(f"nothing is there of {sorted(missing)}")
    for item, captions in found.items():
        version = int(captions[0].rpartition("v")[2])
        if sorted(captions) != _expected(item, version) or version < oldest.get(item, 0):
            raise Wrong(f"{item} should be whole, and of version {oldest.get(item, 0)} or later, but is {captions}")
    if manifest["samples"] != sum(map(len, found.values())):
        raise Wrong("the manifest miscounts its samples")
