"""What a dataset that is changed in place holds, read with `tarfile`, Pillow and NumPy, and no code of wdsprep's.

Each picture is one flat colour, which is its number. Each text column is the CRC of its caption. So every value says
which sample, and which version of it, it was computed from. A video's colour also tells its clips apart.
"""

import contextlib
import hashlib
import io
import json
import tarfile
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from stress.storm.oracle import Wrong
from stress.storm.sources import CLIP_FRAMES, CLIPS_PER_VIDEO, FPS, lossless_video

PLUGIN = """import zlib, torch

class Crc(torch.nn.Module):
    def forward(self, captions):
        return torch.tensor([[zlib.crc32(caption.encode())] for caption in captions])

class Colour(torch.nn.Module):
    def forward(self, images):
        return (255 * images[:, :, 0, 0]).round().int()
"""
SHOWN = "shown"  # in a video dataset, this column of colours stands for the kept picture
_OWN_MEMBERS = "png", SHOWN, "txt", "json"


class Row(NamedTuple):
    name: str
    picture: int
    caption: str
    clip: int = 0  # its number in its video


class Version(NamedTuple):
    rows: frozenset[Row]
    columns: frozenset[str]  # the views and the text encoders


def picture_file(number: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (16, 12), (number % 256, number // 256, 0)).save(file, "PNG")
    return file.getvalue()


def video_file(number: int) -> bytes:
    clips = (frame // CLIP_FRAMES for frame in range(CLIP_FRAMES * CLIPS_PER_VIDEO))
    return lossless_video([Image.new("RGB", (16, 12), (number % 256, number // 256, clip)) for clip in clips])


def _shown_in(suffix: str, data: bytes) -> tuple[int, int]:
    """The numbers of the picture and of the clip."""
    file = io.BytesIO(data)
    red, green, blue = map(int, np.load(file) if suffix.endswith("npy") else np.asarray(Image.open(file))[0, 0])
    return red + 256 * green, blue


def _tar(filesystem: Any, out: str, name: str, sha256: str) -> dict[str, dict[str, bytes]]:
    """Each KEY's members. The tar may lie aside, and may move from there to its name meanwhile."""
    for place in (name, f".wdsprep/aside/{sha256}.tar", name):
        with contextlib.suppress(FileNotFoundError):
            if hashlib.sha256(data := filesystem.cat_file(f"{out}/{place}")).hexdigest() == sha256:
                break
    else:
        raise Wrong(f"the manifest's {name} is nowhere")
    samples: dict[str, dict[str, bytes]] = {}
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        for member in tar:
            key, _, suffix = member.name.partition(".")
            samples.setdefault(key, {})[suffix] = data[member.offset_data : member.offset_data + member.size]
    return samples


def _row(members: Mapping[str, bytes], columns: Collection[str], pictures: Collection[int]) -> Row:
    """Only a sample whose picture is not among the sources' `pictures` may lack a view."""
    record, main = json.loads(members["json"]), "png" if "png" in members else f"{SHOWN}.npy"
    picture, clip = _shown_in(main, members[main])
    row = Row(record["source_key"], picture, members["txt"].decode(), clip)
    if round(record.get("clip", {}).get("start", 0) * FPS) != clip * CLIP_FRAMES:
        raise Wrong(f"{row} states another clip than it shows")
    if {suffix.partition(".")[0] for suffix in members.keys() - {main}} != {"txt", "json", *columns}:
        raise Wrong(f"{row} has the members {sorted(members)}, and the manifest the columns {sorted(columns)}")
    for suffix, data in members.items():
        if suffix.endswith(".absent") and row.picture in pictures:
            raise Wrong(f"{row} has no {suffix}, although its picture is there")
        if suffix[0] == "v" and not suffix.endswith(".absent") and _shown_in(suffix, data) != (picture, clip):
            raise Wrong(f"the {suffix} of {row} shows another picture")
        if (
            suffix[0] == "t"
            and suffix.endswith(".npy")
            and np.load(io.BytesIO(data)).item() != zlib.crc32(members["txt"])
        ):
            raise Wrong(f"the {suffix} of {row} is of another caption")
    return row


def read_version(filesystem: Any, out: str, pictures: Collection[int]) -> tuple[Version, dict[str, Row]]:
    """The one that the manifest names, which must be whole at any moment. Also gives its rows by KEY."""
    manifest, rows = json.loads(filesystem.cat_file(f"{out}/manifest.json")), dict[str, Row]()
    columns = frozenset(name.partition(".")[0] for name in manifest["columns"]).difference(_OWN_MEMBERS)
    for shard in manifest["shards"]:
        samples = _tar(filesystem, out, shard["name"], shard["sha256"])
        for group, tar in shard.get("groups", {}).items():
            more = _tar(filesystem, out, f"columns/{group}/{shard['name']}", tar["sha256"])
            if list(more) != list(samples):
                raise Wrong(f"the group {group} does not have the KEYs of {shard['name']}")
            samples = {key: members | more[key] for key, members in samples.items()}
        rows |= {key: _row(members, columns, pictures) for key, members in samples.items()}
    if not manifest["samples"] == len(set(rows.values())) == sum(shard["samples"] for shard in manifest["shards"]):
        raise Wrong("the manifest miscounts its samples, or holds one twice")
    return Version(frozenset(rows.values()), columns), rows
