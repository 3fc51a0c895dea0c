"""Judges a dataset with `tarfile`, Pillow and NumPy, and no code of wdsprep's."""

import contextlib
import hashlib
import io
import json
import tarfile
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from stress.storm.sources import (
    CLIP_FRAMES,
    CLIPS_PER_VIDEO,
    FPS,
    POISON,
    SAMPLES_PER_TAR,
    UNREADABLE,
    caption_of,
    is_a_video,
    picture_of,
)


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


def _shows(members: Mapping[str, bytes], key: str, picture: Image.Image) -> bool:
    """A video dataset stores no pixels, but a plug-in has given some of the red values that it saw."""
    if f"{key}.png" in members:
        return Image.open(io.BytesIO(members[f"{key}.png"])).tobytes() == picture.tobytes()
    seen = np.load(io.BytesIO(members[f"{key}.seen.npy"])).astype(float)
    return np.array_equal(np.rint(255 * seen), np.asarray(picture)[..., 0].ravel()[: len(seen)])


def _samples(shard: bytes) -> list[tuple[str, int]]:
    """The caption and the first frame of each. Also checks its pixels, which of a clip are the middle frame's."""
    with tarfile.open(fileobj=io.BytesIO(shard)) as tar:
        members = {member.name: shard[member.offset_data : member.offset_data + member.size] for member in tar}
    captions, samples = {name[:-4]: data.decode() for name, data in members.items() if name.endswith(".txt")}, []
    for key, caption in captions.items():
        (item, number, _), record = caption.split(), json.loads(members[f"{key}.json"])
        clip = record.get("clip", {"start": 0, "frames": 1})
        first, pixels_of = round(clip["start"] * FPS), caption_of(item, 0, 0) if item.startswith("photo") else caption
        if not _shows(members, key, picture_of(pixels_of, first + clip["frames"] // 2)):
            raise Wrong(f"{key} has the caption {caption} and other pixels")
        if record["source_key"] not in (number, item):
            raise Wrong(f"{key} has the caption {caption} and another's source_key")
        samples.append((caption, first))
    return samples


def _expected(item: str, version: int, with_video: bool) -> list[tuple[str, int]]:
    numbers = [n for n in range(SAMPLES_PER_TAR) if n != UNREADABLE and f"{item} {n}" != POISON]
    return [
        (caption_of(item, number, version), clip * CLIP_FRAMES)
        for number in ([0] if item.startswith("photo") else numbers)
        for clip in range(CLIPS_PER_VIDEO if with_video and is_a_video(number) else 1)
    ]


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
    found, with_video = defaultdict(list), bool(manifest.get("recipe", {}).get("video"))
    for name, data in shards.items():
        samples = _samples(data)
        for caption, first_frame in samples:
            found[caption.split()[0]].append((caption, first_frame))
        caption = samples[0][0]
        if caption.startswith("remote") and caption.endswith("v0000") and checksums[name] not in calm[name]:
            raise Wrong(f"{name} does not have the bytes of an undisturbed run")
    if missing := oldest.keys() - found.keys():
        raise Wrong(f"nothing is there of {sorted(missing)}")
    for item, samples in found.items():
        version = int(samples[0][0].rpartition("v")[2])
        if sorted(samples) != _expected(item, version, with_video) or version < oldest.get(item, 0):
            raise Wrong(f"{item} should be whole, and of version {oldest.get(item, 0)} or later, but is {samples}")
    if manifest["samples"] != sum(map(len, found.values())):
        raise Wrong("the manifest miscounts its samples")
