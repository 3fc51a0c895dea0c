"""What a job needs from the place that it writes to."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from wdsprep.storage.output.patience import Patience
from wdsprep.storage.output.temporary import Temporary, remove_abandoned


class Folder(ABC):
    """Names are relative, with slashes. No method leaves a partial file under a final name."""

    url: str  # free of credentials
    spool: Path  # a local directory for temporaries

    def __init__(self) -> None:
        self.patience = Patience()

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    @abstractmethod
    def names(self, directory: str = "") -> list[str]:
        """Empty if there is no such directory."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The files at the top."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def publish(self, temporary: Temporary, name: str) -> None:
        """Give a synced temporary its final name, replacing any file of that name."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists, and tell whether this call did."""

    @abstractmethod
    def move(self, old: str, new: str) -> None:
        """Does nothing if `old` is not there, since another job may have made the same move."""

    @abstractmethod
    def copy(self, old: str, new: str) -> None:
        """Does nothing if `old` is not there, or if `new` is. Where it can, it only makes a link."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file or a whole directory. It need not exist."""

    @abstractmethod
    def local_copy(self, name: str) -> Path:
        """A path at which this machine can read the file until the job ends."""

    @abstractmethod
    def location(self, name: str) -> str:
        """A path or URL from which it can be streamed. This may hold credentials."""

    def lock(self, unit: int | None = None) -> contextlib.AbstractContextManager[None]:
        """Takes turns at one unit, or with None at the whole folder, with those jobs that a lock reaches."""
        return contextlib.nullcontext()

    def remove_if(self, name: str, is_due: Callable[[], bool]) -> bool:
        """Delete a file if `is_due`, and tell whether this call did.

        A store with conditional deletes spares a file that was replaced after `is_due` had been asked.
        """
        if not (self.exists(name) and is_due()):
            return False
        self.remove(name)
        return True

    def abort_uploads(self, is_abandoned: Callable[[str], bool]) -> None:
        """Where a store keeps the parts of unfinished uploads: frees those of these names."""
        return None

    def temporary(self, data: bytes | None = None) -> Temporary:
        """An empty temporary to write to, or a synced one that holds `data`."""
        temporary = Temporary(self.spool)
        if data is not None:
            try:
                temporary.file.write(data)
                temporary.sync()
            except BaseException:
                temporary.discard()
                raise
        return temporary

    def write(self, name: str, data: bytes) -> None:
        temporary = self.temporary(data)
        try:
            self.publish(temporary, name)
        finally:
            temporary.discard()

    def sweep(self, idle: bool = False) -> None:
        """Delete the temporaries of dead processes. `idle` says that no job is known to be at work here."""
        remove_abandoned(self.spool, idle)
