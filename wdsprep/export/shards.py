"""A dataset's own files, checked and put into an export."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.files import damaged
from wdsprep.dataset.manifest import ShardEntry
from wdsprep.dataset.reader import Store
from wdsprep.storage import tar
from wdsprep.storage.addresses import is_url

_CHUNK_BYTES = 4 * 2**20


def sample_bounds(store: Store, number: int) -> np.ndarray:
    """The offset of each sample's first tar header, and then the offset at which the last sample ends.

    Each member must begin where the one before it ends, or else the table of offsets is damaged.
    """
    shard, table = store.shards[number], store.table(number)[:, : 2 + 2 * len(store.columns)]
    offsets, sizes = table[:, 2::2].ravel(), table[:, 3::2].ravel()
    headers, ends = offsets - tar.BLOCK, offsets + sizes + -sizes % tar.BLOCK
    if headers[0] != 0 or not np.array_equal(headers[1:], ends[:-1]):
        raise damaged(layout.offsets_name(shard.name), "does not match its shard")
    return np.append(headers[:: len(store.columns)], ends[-1])


def check_size(store: Store, shard: ShardEntry) -> None:
    """Opening a shard checks that it is there, and has the manifest's size."""
    store.files.pieces(shard, [(0, 1)])


def checked_chunks(store: Store, shard: ShardEntry) -> Iterator[bytes]:
    """The whole shard. Raises at the end unless it has the manifest's checksum."""
    digest = hashlib.sha256()
    for start in range(0, shard.bytes, _CHUNK_BYTES):
        (chunk,) = store.files.pieces(shard, [(start, min(_CHUNK_BYTES, shard.bytes - start))])
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != shard.sha256:
        raise damaged(shard.name, "does not have its checksum")


def _link(store: Store, shard: ShardEntry, target: Path) -> bool:
    """Tries a hard link, which takes no room. wdsprep replaces shards and never edits them, so a link cannot change."""
    if is_url(store.files.root):
        return False
    check_size(store, shard)
    try:
        os.link(Path(store.files.root, shard.name).resolve(), target)
    except OSError:  # another disk, or a file system without links
        return False
    return True


def companions(store: Store) -> dict[str, bytes]:
    """The small files that describe a dataset, by name. The manifest is the last."""
    names = [layout.SIZES, layout.WIDS_INDEX]
    if store.empty_caption():  # this checks the file
        names.append(layout.EMPTY_CAPTION)
    found = {name: store.files.read(name) for name in (*names, layout.MANIFEST)}
    return {name: data for name, data in found.items() if data is not None}


def names_in_copy(store: Store) -> list[str]:
    return [*(shard.name for shard in store.shards), layout.STATE, *companions(store)]


def copy_dataset(store: Store, folder: Path, advance: Callable[[int], None]) -> None:
    """All that wdsprep's readers need. Plans, downloads and the lists of skipped samples stay behind."""
    (folder / layout.OFFSETS).mkdir(parents=True)
    for number, shard in enumerate(store.shards):
        if not _link(store, shard, folder / shard.name):
            with open(folder / shard.name, "wb") as file:
                file.writelines(checked_chunks(store, shard))
        sample_bounds(store, number)
        (folder / layout.offsets_name(shard.name)).write_bytes(to_npy(store.table(number)))
        store.forget()
        advance(shard.samples)
    for name, data in companions(store).items():
        (folder / name).write_bytes(data)
