"""An output folder on a local or network file system."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from wdsprep.errors import UsageError
from wdsprep.storage.output.folder import Folder
from wdsprep.storage.output.locks import FolderLocks
from wdsprep.storage.output.names import TEMPORARY
from wdsprep.storage.output.temporary import Temporary


class LocalFolder(Folder):
    def __init__(self, path: str) -> None:
        super().__init__()
        self.root = Path(path).expanduser().resolve()
        self.url = str(self.root)
        self.spool = self.root / TEMPORARY
        self._locks = FolderLocks(self.root)
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{path} is a file; name a folder")

    def read(self, name: str) -> bytes | None:
        try:
            with open(f"{self.url}/{name}", "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def names(self, directory: str = "") -> list[str]:
        try:
            return os.listdir(self.root / directory)
        except FileNotFoundError:
            return []

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = os.stat(f"{self.url}/{name}").st_size
        return sizes

    def exists(self, name: str) -> bool:
        return (self.root / name).exists()

    @contextlib.contextmanager
    def _placing(self, name: str) -> Iterator[Path]:
        """Syncs the directory afterwards, so that no receipt outlives its shard in a power cut."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        yield path
        directory = os.open(path.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(directory)
        os.close(directory)

    def publish(self, temporary: Temporary, name: str) -> None:
        with self._placing(name) as path:
            os.replace(temporary.path, path)

    def create(self, name: str, data: bytes) -> bool:
        temporary = self.temporary(data)
        try:
            with self._placing(name) as path:
                try:
                    os.link(temporary.path, path)
                except FileExistsError:
                    return False
                except OSError:  # no hard links, as on exFAT and on mounted buckets
                    if path.exists():
                        return False
                    os.replace(temporary.path, path)
            return True
        finally:
            temporary.discard()

    def move(self, old: str, new: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._placing(new) as path:
            os.replace(self.root / old, path)

    def copy(self, old: str, new: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._placing(new) as path:
            try:
                os.link(self.root / old, path)
            except OSError:
                if not path.exists():
                    self._copy_bytes(self.root / old, path)

    def _copy_bytes(self, old: Path, new: Path) -> None:
        """For a file system that has no hard links."""
        temporary = self.temporary()
        try:
            with old.open("rb") as file:
                shutil.copyfileobj(file, temporary.file)
            temporary.sync()
            os.replace(temporary.path, new)
        finally:
            temporary.discard()

    def remove(self, name: str) -> None:
        path = self.root / name
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def local_copy(self, name: str) -> Path:
        return self.root / name

    def location(self, name: str) -> str:
        return f"{self.url}/{name}"

    def lock(self, unit: int | None = None) -> contextlib.AbstractContextManager[None]:
        return self._locks.holding(unit, self.patience)
