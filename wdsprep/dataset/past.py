"""A dataset's past: the samples that each earlier step left out, why, and which sample a duplicate gave way to.

It lies in files of JSON lines that the manifest lists. A file is named by its digest, so datasets that share a part of
their past, such as the sides of a split, bring that part into a merge only once. What `encode` skipped in making
the dataset itself is in its lists of skips, and joins those files when the past is handed on.
"""

import hashlib
import itertools
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from wdsprep.dataset import layout
from wdsprep.dataset.files import damaged
from wdsprep.dataset.identity import IDENTITY_FIELD, VIEW_IDENTITIES
from wdsprep.dataset.layout import PAST
from wdsprep.dataset.manifest import Checksummed
from wdsprep.dataset.migrations.remixes import upgraded_drop
from wdsprep.dataset.reader import Reader
from wdsprep.dataset.takedowns import Takedowns, entry_for, is_of_takedowns
from wdsprep.storage import Folder, open_folder
from wdsprep.storage.addresses import is_on_the_web, without_credentials

_LINES_PER_FILE = 100_000
_ANONYMOUS_FIELDS = ("step", "reason", "key", "first_key", "dataset")

NO_NAMES = {"source_key": "", "names": []}  # for the line of a sample that was taken down in another dataset

Line = dict[str, Any]  # docs/format.md has its fields
Warn = Callable[[str], None]


def _skip_lists(reader: Reader) -> Iterator[bytes]:
    files = reader.files
    if not is_on_the_web(files.root):
        names = sorted(open_folder(files.root).names(layout.SKIPPED))
        yield from (files.read(f"{layout.SKIPPED}/{name}") or b"" for name in names)
        return
    last_with_a_shard = max((shard.unit for shard in reader.shards), default=0)
    for unit in itertools.count():  # a web server cannot list them
        if data := files.read(layout.skips_name(unit)):
            yield data
        elif unit > last_with_a_shard:
            return


def as_past(skip: Line) -> Line:
    """A line of a list of skips. Where `encode` skipped a source's sample, the `key` is its name there."""
    if "dataset" in skip:
        return {"step": "remix"} | upgraded_drop(skip)
    if "source_key" in skip:
        return {"step": "encode"} | skip
    return {"step": "encode"} | {"source_key" if name == "key" else name: value for name, value in skip.items()}


def _own_skips(reader: Reader) -> Iterator[Line]:
    """A remix has put them among its past's files already, for all sides of a split."""
    manifest = reader.manifest
    has_handed_on = manifest.remix and not all(is_of_takedowns(entry.name) for entry in manifest.past)
    if not manifest.skipped or has_handed_on:
        return
    for data in _skip_lists(reader):
        try:
            yield from (as_past(json.loads(line)) for line in data.splitlines())
        except (ValueError, TypeError, AttributeError):
            raise damaged(f"{reader.url}/{layout.SKIPPED}", "holds a damaged list") from None


def _as_files(lines: Iterable[Line]) -> Iterator[bytes]:
    texts = (without_credentials(json.dumps(line)).encode() + b"\n" for line in lines)
    while data := b"".join(itertools.islice(texts, _LINES_PER_FILE)):
        yield data


def name_of(entry: Checksummed) -> str:
    """Whatever a manifest says, its past lies in one folder."""
    return f"{PAST}/{posixpath.basename(entry.name)}"


def is_sound(name: str, data: bytes) -> bool:
    """Each of the files is named after its digest."""
    return entry_for(data).name == name


def _read_file(name: str, read: Callable[[str], bytes | None], url: str) -> bytes | None:
    """None if it is lost. Raises OSError if it is damaged."""
    data = read(name)
    if data is not None and not is_sound(name, data):
        raise OSError(f"{url}/{name} is damaged; restore it, or delete it to go on without it")
    return data


def _files_of(reader: Reader, warn: Warn) -> Iterator[bytes]:
    for name in map(name_of, reader.manifest.past):
        data = _read_file(name, reader.files.read, reader.url)
        if data is None:
            warn(f"{reader.url} lacks {name}, so a takedown cannot follow the samples that were dropped from it")
        else:
            yield data
    yield from _as_files(_own_skips(reader))


def _distinct_files(readers: Sequence[Reader], warn: Warn) -> Iterator[bytes]:
    seen = set()
    for reader in readers:
        for data in _files_of(reader, warn):
            if (digest := hashlib.sha256(data).digest()) not in seen:
                seen.add(digest)
                yield data


def _parsed(data: bytes) -> list[Line]:
    return json.loads(b"[%b]" % b",".join(data.splitlines()))


def read(readers: Sequence[Reader], warn: Warn) -> Iterator[list[Line]]:
    """The past of these datasets, many lines at a time. Each dataset's oldest come first."""
    return map(_parsed, _distinct_files(readers, warn))


def _files_of_takedowns(readers: Sequence[Reader]) -> Iterator[bytes]:
    """Handing the past on tells of one that is lost."""
    names = ((x, name) for x in readers for name in map(name_of, x.manifest.past) if is_of_takedowns(name))
    return filter(None, (_read_file(name, reader.files.read, reader.url) for reader, name in names))


def takedowns(readers: Sequence[Reader]) -> Takedowns:
    """Of all these datasets."""
    return Takedowns.of(line for data in _files_of_takedowns(readers) for line in _parsed(data))


def anonymous(line: Line) -> Line:
    """Without any name or detail. Only a duplicate tells its pictures, which a takedown needs to find the copy."""
    pictures = (IDENTITY_FIELD, VIEW_IDENTITIES) if "kept" in line or "reason" not in line else ()
    harmless = {name: value for name, value in line.items() if name in (*_ANONYMOUS_FIELDS, *pictures)}
    if "reason" in line:
        harmless = {IDENTITY_FIELD: ""} | harmless | {"detail": ""}
    if "kept" in line:
        harmless["kept"] = anonymous(line["kept"])
    return harmless


def _save(data: bytes, folder: Folder) -> Checksummed:
    entry = entry_for(data)
    if not folder.exists(entry.name):
        folder.write(entry.name, data)
    return entry


def stored_in(folder: Folder) -> list[Checksummed]:
    """All that has been handed on to this folder, by any run."""
    files = (_read_file(f"{PAST}/{name}", folder.read, folder.url) for name in sorted(folder.names(PAST)))
    return [entry_for(data) for data in files if data is not None]


def hand_on(
    readers: Sequence[Reader], folder: Folder, warn: Warn, dropped: Iterable[Line] = (), is_anonymous: bool = False
) -> list[Checksummed]:
    """Stores the past of a dataset that is made from these, and gives the `past` of its manifest.

    `dropped` are the samples that the step which makes it leaves out.
    """
    files: Iterable[bytes] = itertools.chain(_distinct_files(readers, warn), _as_files(dropped))
    if is_anonymous:
        files = _as_files(anonymous(line) for data in files for line in _parsed(data))
    return [_save(data, folder) for data in files]


def copy_takedowns(readers: Sequence[Reader], folder: Folder) -> None:
    """For a scratch dataset, whose job is to obey them."""
    for data in _files_of_takedowns(readers):
        _save(data, folder)


def add(lines: Iterable[Line], folder: Folder) -> list[Checksummed]:
    """Stores lines that are to join the past of the dataset in `folder`."""
    return [_save(data, folder) for data in _as_files(lines)]


def amended(entry: Checksummed, folder: Folder, amend: Callable[[bytes], bytes]) -> Checksummed | None:
    """Stores what `amend` makes of one of its files, beside that file. None if it is lost."""
    data = _read_file(name_of(entry), folder.read, folder.url)
    return None if data is None else _save(amend(data), folder)
