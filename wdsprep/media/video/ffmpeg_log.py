"""FFmpeg steps over some faults and tells of them only in its log, of which a process has one."""

import contextlib
import threading
from collections.abc import Iterator

import av.logging

_CONCEALING = "concealing"  # the one fault that is logged as plain information


class _Listeners:
    """The log is on while any thread listens, and is then left as the calling program had set it."""

    def __init__(self) -> None:
        self._lock, self._count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._count:
                self._level, self._skips_repeats = av.logging.get_level(), av.logging.get_skip_repeated()
                av.logging.set_level(av.logging.INFO)
                av.logging.set_skip_repeated(False)
            self._count += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._count -= 1
            if not self._count:
                av.logging.set_level(self._level)
                av.logging.set_skip_repeated(self._skips_repeats)


_listeners = _Listeners()


@contextlib.contextmanager
def logged_faults(part: str) -> Iterator[list[str]]:
    """After the block, the list has what that demuxer or decoder has complained of in this thread."""
    faults: list[str] = []
    with av.logging.Capture() as lines, _listeners:
        yield faults
    for level, name, text in lines:
        if part in name and (level <= av.logging.ERROR or text.startswith(_CONCEALING)):
            faults.append(text.strip())
