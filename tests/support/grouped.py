"""Turns a local dataset into one that has a group of columns, or into one that has no indexes."""

import json
import shutil

from wdsprep.dataset import layout
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.manifest import GroupTar, Shard
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard import ShardWriter


def _write_tar(folder, name, shard, columns):
    """Some columns of a shard, under a name that may be the shard's own."""
    samples, sizes = list(shard.scan([column.name for column in columns])), shard.sizes[:, 0].tolist()
    path, index_path = folder / name, folder / layout.index_name(name)
    for file in (path, index_path):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
    with open(path, "wb") as file:
        writer = ShardWriter(name, file, columns)
        for (key, members), size in zip(samples, sizes, strict=True):
            writer.add(key, size if RECORD in columns else (), members)
        written, index = writer.finish()
    index_path.write_bytes(index)
    return written.model_dump(include={"bytes", "sha256", "index_digest"})


def _restate_receipts(folder, entries):
    for path in (folder / layout.RECEIPTS).glob("*.json"):
        receipt = json.loads(path.read_text())
        receipt["shards"] = [entries[x["name"]].model_dump(include=set(Shard.model_fields)) for x in receipt["shards"]]
        path.write_text(json.dumps(receipt))


def move_into_group(folder, group, names):
    """Moves these columns out of the shards, in place. No reader may notice."""
    reader, entries = Reader.open(folder), {}
    for number, entry in enumerate(reader.shards):
        shard = reader.shard(number)
        own = shard.tars[0].columns
        moved = _write_tar(folder, layout.group_tar(group, entry.name), shard, [x for x in own if x.name in names])
        rest = _write_tar(folder, entry.name, shard, [x for x in own if x.name not in names])
        entries[entry.name] = entry.model_copy(update=rest | {"groups": entry.groups | {group: GroupTar(**moved)}})
    changes = {"groups": reader.manifest.groups | {group: list(names)}, "shards": list(entries.values())}
    manifest = reader.manifest.model_copy(update=changes | {"format_version": layout.FORMAT_VERSION})
    (folder / layout.MANIFEST).write_text(json.dumps(manifest.as_json(), indent=1))
    _restate_receipts(folder, entries)
    if (wids := folder / layout.WIDS_INDEX).exists():
        listed = [{"url": x.name, "nsamples": x.samples, "filesize": x.bytes} for x in entries.values()]
        wids.write_text(json.dumps(json.loads(wids.read_text()) | {"shardlist": listed}))
    return folder


def forget_indexes(folder):
    """Leaves the shards as format 1 stored them: with no index, and no digest of one in the manifest."""
    shutil.rmtree(folder / layout.INDEX)
    manifest = json.loads((folder / layout.MANIFEST).read_text())
    for shard in manifest["shards"]:
        del shard["index_digest"]
    (folder / layout.MANIFEST).write_text(json.dumps(manifest))
    return folder


def without_values(folder, names, is_lost):
    """Empties these members of the samples whose caption `is_lost`, as `add` does where a picture is gone."""
    reader, entries = Reader.open(folder), {}
    for number, entry in enumerate(reader.shards):
        shard, columns = reader.shard(number), list(reader.columns.values())
        samples = [(key, dict(zip(reader.columns, members, strict=True))) for key, members in shard.scan()]
        (folder / entry.name).unlink()
        with open(folder / entry.name, "wb") as file:
            writer = ShardWriter(entry.name, file, columns)
            for (key, members), size in zip(samples, shard.sizes[:, 0].tolist(), strict=True):
                lost = dict.fromkeys(names if is_lost(members["txt"].decode()) else (), b"")
                writer.add(key, size, list((members | lost).values()))
            written, index = writer.finish()
        (folder / layout.index_name(entry.name)).write_bytes(index)
        entries[entry.name] = entry.model_copy(update=vars(written))
    manifest = reader.manifest.model_copy(update={"shards": list(entries.values())})
    (folder / layout.MANIFEST).write_text(json.dumps(manifest.as_json(), indent=1))
    _restate_receipts(folder, entries)
    return folder
