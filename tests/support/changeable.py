"""A small made-up dataset that changes in place as docs/format.md says, with no job and no model."""

import json
import shutil
from collections import Counter
from typing import NamedTuple

import numpy as np
from made_up import LATENT

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.columns import CAPTION, RECORD, Column, Role
from wdsprep.dataset.manifest import Gap, Manifest, ShardEntry
from wdsprep.dataset.shard import ShardWriter

_MAIN = Column.array("latent", Role.LATENT, "float16", (1, 1, None), view="image", settings=LATENT)
_HI = Column.array("hi_latent", Role.LATENT, "float16", (1, 1, None), view="hi", settings=LATENT)


class Photo(NamedTuple):
    key: str  # also its caption
    bucket: int = 0
    hi: int | None = 0  # its bucket in the view `hi`. None if it has no value there.
    repeats: int = 1
    score: int = 0  # a field of its metadata


def _size(bucket):
    return (0, 0) if bucket is None else (8 * (bucket + 1), 8)


def _latent(bucket):
    return b"" if bucket is None else to_npy(np.zeros((1, 1, bucket + 1), np.float16))


class Changeable:
    def __init__(self, folder, shards, has_hi=False):
        self.folder, self.has_hi = folder, has_hi
        self._shards = {layout.shard_name(unit, 0): list(photos) for unit, photos in enumerate(shards)}
        self._first, self._drops = {}, []
        self._write()

    @property
    def photos(self):
        return [photo for photos in self._shards.values() for photo in photos]

    def _write_shard(self, name, photos, columns):
        with open(self.folder / name, "wb") as file:
            writer = ShardWriter(name, file, columns)
            for photo in photos:
                record = {"source": "made-up", "source_key": photo.key, "url": "", "width": 64, "height": 64}
                record |= {"size": _size(photo.bucket), "repeats": photo.repeats}
                record["meta"] = json.dumps({"score": photo.score})
                members = [_latent(photo.bucket), photo.key.encode(), json.dumps(record).encode(), _latent(photo.hi)]
                writer.add(photo.key, _size(photo.bucket), members[: len(columns)])
            shard, index = writer.finish()
        (self.folder / layout.index_name(name)).write_bytes(index)
        missing = +Counter({_HI.name: sum(photo.hi is None for photo in photos) * self.has_hi})
        first = self._first.setdefault(name, shard.sha256)
        changes = {"missing": missing, "first_sha256": first if first != shard.sha256 else ""}
        return ShardEntry(source="made-up", **vars(shard) | changes)

    def _write(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / layout.INDEX).mkdir(parents=True)
        columns = [_MAIN, CAPTION, RECORD, *[_HI] * self.has_hi]
        shards = [self._write_shard(name, photos, columns) for name, photos in self._shards.items() if photos]
        fields = dict.fromkeys(("skipped", "notes", "recipe", "models"), {}) | {"latent_statistics": None}
        fields |= dict.fromkeys(("damaged", "classes", "runtimes"), []) | {"drops": self._drops, "shards": shards}
        fields |= {
            "columns": {x.name: x for x in columns},
            "buckets": sum((Counter(x.buckets) for x in shards), Counter()),
        }
        manifest = Manifest(samples=len(self.photos), read=len(self.photos), **fields)
        (self.folder / layout.MANIFEST).write_text(json.dumps(manifest.as_json()))

    def toggle_hi(self):
        """Adds that view, or drops it."""
        self.has_hi = not self.has_hi
        self._write()

    def _gap(self, name, row, photo):
        buckets = {"image": photo.bucket} | ({"hi": photo.hi} if self.has_hi else {})
        sizes = {view: "{}x{}".format(*_size(bucket)) for view, bucket in buckets.items()}
        return Gap(shard=name, first_sha256=self._first[name], row=row, sizes=sizes, repeats=photo.repeats)

    def drop(self, keys):
        rows = ((name, row, photo) for name, photos in self._shards.items() for row, photo in enumerate(photos))
        self._drops.append([self._gap(name, row, photo) for name, row, photo in rows if photo.key in keys])
        self._shards = {name: [x for x in photos if x.key not in keys] for name, photos in self._shards.items()}
        self._write()
