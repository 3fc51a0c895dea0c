"""An output folder in an object store, or in whatever else fsspec can write to."""

import contextlib
import errno
import os
import tempfile
import uuid
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from wdsprep.errors import OUR_OWN_FAULTS, OutputError, TransientError, UsageError, describe
from wdsprep.processes import in_background
from wdsprep.storage.addresses import fingerprint, scrub, without_credentials
from wdsprep.storage.objects.clients import connect
from wdsprep.storage.objects.faults import as_os_errors, http_status, is_denial
from wdsprep.storage.output.copies import shared_copy
from wdsprep.storage.output.folder import Folder
from wdsprep.storage.output.names import TEMPORARY
from wdsprep.storage.output.patience import POLL_SECONDS, Wait
from wdsprep.storage.output.temporary import Temporary
from wdsprep.storage.retry import backoff

T = TypeVar("T")

_WHOLE_OR_NOTHING = ("s3", "s3a", "gs", "gcs", "az", "abfs", "oss")  # an upload appears only when complete
_SLOWEST_BYTES_PER_SECOND = 200_000  # a transfer that is still slower counts as waiting
_LONGEST_PAUSE_SECONDS = 10
_NO_ANSWER = "the store does not answer"


def _may_pass(error: Exception) -> bool:
    if status := http_status(error):
        return status in (408, 409, 429) or (status >= 500 and status != 501)
    is_a_wrong_call = isinstance(error, ValueError | TypeError | NotImplementedError) or is_denial(error)
    return not is_a_wrong_call and getattr(error, "errno", None) not in OUR_OWN_FAULTS


def _in_words(error: Exception) -> str:
    text = without_credentials(getattr(error, "strerror", None) or describe(error))
    if status := http_status(error):
        return f"the store answers {status} ({text})"
    return f"{_NO_ANSWER} ({text})" if _may_pass(error) else text


class ObjectFolder(Folder):
    """Files are spooled on the local disk and uploaded whole. A request is repeated while the store is down."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._location, self.url = url.rstrip("/"), scrub(url).rstrip("/")
        self._protocol = url.partition("://")[0]
        if self._protocol in ("http", "https", "hf"):
            raise UsageError(f"cannot write to {self.url}; name a local folder or an object store such as s3://")
        if any(mark in self.url for mark in "*?["):  # fsspec would take it for a pattern when it deletes
            raise UsageError(f"cannot write to {self.url}; choose a name without *, ? and [")
        self.spool = Path(tempfile.gettempdir(), f"wdsprep-{os.getuid()}-{fingerprint(self.url)}")

    def _connect(self, name: str) -> tuple[Any, str]:
        with as_os_errors(self.url):
            return connect(self.location(name).rstrip("/"), single_try=True)

    def _ask(self, noun: str, name: str, request: Callable[[Any, str], T], size: int = 0) -> T:
        """Makes a request about one name, which takes the file system and the path, until it gets a lasting answer.

        It runs in a thread that can be left behind, since not every client has a time limit for every step.
        """
        filesystem, path = self._connect(name)
        what = f"the {noun} of {self.url}/{name}".rstrip("/")
        wait = Wait(self.patience, what, _NO_ANSWER)

        def attempt() -> T:
            self.patience.raise_if_over()
            answer = in_background(lambda: request(filesystem, path))
            while futures.wait([answer], POLL_SECONDS).not_done:
                wait.check(allowance=size / _SLOWEST_BYTES_PER_SECOND)
            try:
                return answer.result()
            except (FileNotFoundError, FileExistsError):
                raise
            except Exception as error:
                wait.why = _in_words(error)
                if is_denial(error):
                    raise PermissionError(f"{what} failed: {wait.why}; check the store's credentials") from None
                if not _may_pass(error):
                    raise OutputError(f"{what} failed: {wait.why}") from None
                raise TransientError(wait.why) from None

        may_pass = tenacity.retry_if_exception_type(TransientError)
        return tenacity.Retrying(retry=may_pass, wait=backoff(_LONGEST_PAUSE_SECONDS), sleep=wait.pause)(attempt)

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._ask("download", name, lambda filesystem, path: filesystem.cat_file(path))
        return None

    def _entries(self, directory: str) -> dict[str, int]:
        with contextlib.suppress(FileNotFoundError):
            entries = self._ask("listing", directory, lambda filesystem, path: filesystem.ls(path, detail=True))
            return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in entries}
        return {}

    def names(self, directory: str = "") -> list[str]:
        return list(self._entries(directory))

    def sizes(self) -> dict[str, int]:
        return self._entries("")

    def _info(self, name: str) -> Mapping[str, Any] | None:
        with contextlib.suppress(FileNotFoundError):  # fsspec's `exists` would take a network fault for a no
            return self._ask("look-up", name, lambda filesystem, path: filesystem.info(path))
        return None

    def exists(self, name: str) -> bool:
        return self._info(name) is not None

    def publish(self, temporary: Temporary, name: str) -> None:
        first = name
        if self._protocol not in _WHOLE_OR_NOTHING:
            first = f"{TEMPORARY}/{uuid.uuid4().hex}"

        def upload(filesystem: Any, path: str) -> None:
            self._make_parent(filesystem, path)
            filesystem.put_file(str(temporary.path), path)

        self._ask("upload", first, upload, temporary.path.stat().st_size)
        if first != name:
            self.move(first, name)

    def _make_parent(self, filesystem: Any, path: str) -> None:
        if self._protocol not in _WHOLE_OR_NOTHING:
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)

    def create(self, name: str, data: bytes) -> bool:
        """If the store's answer got lost, this may be False for a file that it wrote itself."""
        if self.exists(name):
            return False
        if self._protocol not in _WHOLE_OR_NOTHING:
            self.write(name, data)
            return True

        def upload(filesystem: Any, path: str) -> bool:
            try:
                filesystem.pipe_file(path, data, mode="create")
            except Exception as error:
                if isinstance(error, FileExistsError) or http_status(error) == 412:
                    return False
                if getattr(error, "errno", None) != errno.ENOSYS:
                    raise
                filesystem.pipe_file(path, data)  # this store has no conditional writes
            return True

        return self._ask("upload", name, upload, len(data))

    def move(self, old: str, new: str) -> None:
        _, source = self._connect(old)

        def rename(filesystem: Any, target: str) -> None:
            self._make_parent(filesystem, target)
            if self._protocol in _WHOLE_OR_NOTHING:
                filesystem.cp_file(source, target)  # `mv` would first list the store
                filesystem.rm_file(source)
            else:
                filesystem.mv(source, target)

        if info := self._info(old):
            with contextlib.suppress(FileNotFoundError):
                self._ask("upload", new, rename, info["size"])

    def copy(self, old: str, new: str) -> None:
        first = new if self._protocol in _WHOLE_OR_NOTHING else f"{TEMPORARY}/{uuid.uuid4().hex}"
        _, source = self._connect(old)

        def duplicate(filesystem: Any, target: str) -> None:
            self._make_parent(filesystem, target)
            filesystem.cp_file(source, target)

        if not self.exists(new) and (info := self._info(old)):
            with contextlib.suppress(FileNotFoundError):
                self._ask("upload", first, duplicate, info["size"])
            if first != new:
                self.move(first, new)

    def remove(self, name: str) -> None:
        def delete(filesystem: Any, path: str) -> None:
            if filesystem.info(path)["type"] == "file":
                filesystem.rm_file(path)  # `rm` would hide a refusal
            else:
                filesystem.rm(path, recursive=True)

        with contextlib.suppress(FileNotFoundError):
            self._ask("removal", name, delete)

    def local_copy(self, name: str) -> Path:
        """For files that never change under one name."""

        def download(target: Path) -> None:
            size = (self._info(name) or {}).get("size", 0)
            self._ask("download", name, lambda store, path: store.get_file(path, str(target)), size)

        return shared_copy(f"{self.url}/{name}", download)

    def location(self, name: str) -> str:
        return f"{self._location}/{name}"
