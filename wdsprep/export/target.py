"""Puts an export in place: whole or not at all, and never over anything that it did not write itself."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from wdsprep.errors import UsageError
from wdsprep.export.feed import Export
from wdsprep.storage.addresses import fingerprint
from wdsprep.storage.output.locks import try_lock

JOURNAL = ".wdsprep-export"  # lines of name, dataset and stamp: what exports have put in this folder
_SYNC_THREADS = 32


def _stamp(path: Path) -> str:
    """Changes when anything under `path` does. Renaming leaves it alone."""
    if path.is_dir() and not path.is_symlink():
        return fingerprint(" ".join(f"{name} {_stamp(path / name)}" for name in sorted(os.listdir(path))))
    return f"{path.lstat().st_size} {path.lstat().st_mtime_ns}"


def _not_ours(path: Path) -> UsageError:
    return UsageError(
        f"{path} exists, and is not an unchanged export of this dataset; move it, or choose another --out"
    )


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _staging(parent: Path, name: str) -> Iterator[Path]:
    """A hidden folder beside the target. Its fixed name lets the next export clear up after a killed one."""
    folder = parent / f".wdsprep-partial-{fingerprint(name)}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "ab") as lock:
        if not try_lock(lock.fileno()):
            raise UsageError(f"another export of this dataset into {parent} is running")
        try:
            for leftover in ("new", "old"):
                _delete(folder / leftover)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _sync_file(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def _sync_tree(root: Path) -> None:
    """Many files at once, so that the file system can commit them together."""
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        for folder, _, names in os.walk(root):
            list(pool.map(_sync_file, (Path(folder, name) for name in names)))


def write_zip(export: Export, path: Path, dataset: str, format: str) -> None:
    def mark(size: int) -> bytes:
        """The zip's comment. A program that changes the zip drops it, or leaves it at another place."""
        return f"wdsprep export {fingerprint(f'{format} {dataset} {size}')}".encode()

    if not export.write_zip:
        raise UsageError(f"the format {format} cannot be a zip; name a folder")
    if os.path.lexists(path):
        with open(path, "rb") as file:
            size = file.seek(max(0, path.stat().st_size - len(mark(0))))
            if file.read() != mark(size):
                raise _not_ours(path)
    with _staging(path.parent, path.name) as staging:
        export.write_zip(staging / "new", mark)
        _sync_file(staging / "new")
        (staging / "new").replace(path)


def _lies_inside(name: str) -> bool:
    """Whoever can write the journal must not be able to name a file outside its folder."""
    return name != JOURNAL and not {"", ".", ".."} & set(name.split("/"))


def _own_entries(export: Export, folder: Path, owner: str) -> list[str]:
    """What earlier exports of this dataset left here, untouched since. Refuses if anything else is in the way."""
    stamps: dict[str, set[str]] = {}
    for line in (folder / JOURNAL).read_text().splitlines() if (folder / JOURNAL).exists() else ():
        with contextlib.suppress(ValueError):  # a line that a kill cut short
            name, dataset, stamp = json.loads(line)
            if dataset == owner and _lies_inside(name):
                stamps.setdefault(name, set()).add(stamp)
    own = [name for name in stamps if os.path.lexists(folder / name) and _stamp(folder / name) in stamps[name]]
    replaceable = set(own)
    for name in export.names:
        if os.path.lexists(folder / name) and replaceable.isdisjoint([name, name.partition("/")[0]]):
            raise _not_ours(folder / name)
    return own


def write_folder(export: Export, folder: Path, dataset: str, format: str) -> None:
    if folder.is_file():
        raise UsageError(f"{folder} is a file; name a folder")
    owner = f"{format} {fingerprint(dataset)}"
    _own_entries(export, folder, owner)
    with _staging(folder, owner) as staging:
        (new := staging / "new").mkdir()
        export.write(new)
        _sync_tree(new)
        replaced = _own_entries(export, folder, owner)
        with open(folder / JOURNAL, "a") as journal:
            journal.write("".join(f"\n{json.dumps([name, owner, _stamp(new / name)])}" for name in export.names))
        # All of the old goes before any of the new comes, so that the two are never mixed.
        (old := staging / "old").mkdir()
        for number, name in enumerate(reversed(replaced)):
            (folder / name).rename(old / str(number))
        for name in export.names:
            (folder / name).parent.mkdir(exist_ok=True)
            (new / name).rename(folder / name)
