"""A copy of a dataset that is still a dataset, for the formats that are made of WebDataset tars.

It has one plain tar for each shard. Plans, downloads, the lists of skipped samples and the past stay behind.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path

from wdsprep.dataset import empty_caption, layout
from wdsprep.dataset.columns import RECORD
from wdsprep.dataset.foreign import shard_lists
from wdsprep.dataset.manifest import Checksummed, Manifest, ShardEntry
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.shard import ShardWriter
from wdsprep.export.privacy import record_without_credentials
from wdsprep.storage.addresses import is_url

Advance = Callable[[int], None]


def names_in_copy(reader: Reader) -> list[str]:
    """The manifest is the last."""
    optional = [layout.EMPTY_CAPTION] if reader.manifest.empty_caption else []
    shards = [shard.name for shard in reader.shards]
    return [*shards, layout.INDEX, *optional, layout.SIZES, layout.WIDS_INDEX, layout.MANIFEST]


def copy_empty_caption(reader: Reader, folder: Path) -> Checksummed | None:
    if not reader.manifest.empty_caption:
        return None
    data = empty_caption.to_bytes(reader.empty_caption())
    (folder / layout.EMPTY_CAPTION).write_bytes(data)
    return empty_caption.entry_for(data)


def _write_summary(reader: Reader, manifest: Manifest, folder: Path) -> None:
    changes = {"empty_caption": copy_empty_caption(reader, folder), "format_version": layout.FORMAT_VERSION}
    manifest = manifest.model_copy(update=changes | {"groups": {}, "past": []})
    for name, text in (shard_lists(manifest) | {layout.MANIFEST: json.dumps(manifest.as_json(), indent=1)}).items():
        (folder / name).write_text(text)


def _has_credentials(reader: Reader) -> bool:
    return any(record_without_credentials(record) != record for _, (record,) in reader.scan([RECORD.name]))


def _can_be_linked(reader: Reader) -> bool:
    """Whether the dataset's own tars can serve in a copy."""
    return not (is_url(reader.url) or reader.manifest.groups or _has_credentials(reader))


def _try_to_link(reader: Reader, name: str, target: Path) -> bool:
    """A hard link takes no room. wdsprep replaces shards and never edits them, so a link cannot change."""
    try:
        os.link(Path(reader.files.root, name).resolve(), target)
    except OSError:  # another disk, or a file system without links
        return False
    return True


def _link_dataset(reader: Reader, folder: Path, advance: Advance) -> None:
    """The same tars, as hard links or else as copies."""
    (folder / layout.INDEX).mkdir(parents=True)
    for number, entry in enumerate(reader.shards):
        is_linked = _try_to_link(reader, entry.name, folder / entry.name)
        (tar,) = reader.shard(number).tars
        if is_linked:
            tar.check_link(folder / entry.name)
        else:
            with open(folder / entry.name, "wb") as file:
                file.writelines(tar.chunks())
        (folder / tar.index_name).write_bytes(tar.index_file())
        advance(entry.samples)
    _write_summary(reader, reader.manifest, folder)


def _rewrite_shard(reader: Reader, number: int, folder: Path, change_record: Callable[[bytes], bytes]) -> ShardEntry:
    entry, shard = reader.shards[number], reader.shard(number)
    record = list(reader.columns).index(RECORD.name)
    with open(folder / entry.name, "wb") as file:
        writer = ShardWriter(entry.name, file, list(reader.columns.values()))
        for (key, members), shape in zip(shard.scan(), shard.sizes[:, 0].tolist(), strict=True):
            members[record] = change_record(members[record])
            writer.add(key, shape, members)
            writer.flush()
        written, index = writer.finish()
    (folder / layout.index_name(entry.name)).write_bytes(index)
    return ShardEntry(source=entry.source, **vars(written))


def rewrite_dataset(
    reader: Reader,
    folder: Path,
    advance: Advance,
    change_record: Callable[[bytes], bytes] = record_without_credentials,
    change_manifest: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> None:
    """New tars, in which the groups of columns are joined in."""
    (folder / layout.INDEX).mkdir(parents=True)
    shards = []
    for number, entry in enumerate(reader.shards):
        shards.append(_rewrite_shard(reader, number, folder, change_record))
        advance(entry.samples)
    _write_summary(reader, change_manifest(reader.manifest.model_copy(update={"shards": shards, "drops": []})), folder)


def copy_dataset(reader: Reader, folder: Path, advance: Advance) -> None:
    """As cheaply as the dataset allows."""
    write_copy = _link_dataset if _can_be_linked(reader) else rewrite_dataset
    write_copy(reader, folder, advance)
