"""The output of a pipe: source."""

import io
import subprocess
from typing import Any

from wdsprep.errors import Unreachable
from wdsprep.storage.liveness import beat


class CommandOutput(io.RawIOBase):
    """What a shell command prints. If the command fails, so does the stream."""

    def __init__(self, command: str) -> None:
        # Its stderr is dropped, because commands repeat their credentials in their errors.
        self._process = subprocess.Popen(
            command, shell=True, bufsize=0, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._process.stdout.readinto(buffer)  # type: ignore[union-attr]
        beat()
        if not count and (status := self._process.wait()):
            raise Unreachable(f"its command exited with status {status}; run it by hand to see why")
        return count

    def close(self) -> None:
        self._process.stdout.close()  # type: ignore[union-attr]
        self._process.kill()
        self._process.wait()
        super().close()
