"""What the user reads. Names and captions come from strangers, so nothing printed is markup."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from wdsprep.text import printable, storable

_LONG_SECONDS = 10


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self.above: Callable[[str], None] | None = None  # set while a live display owns the terminal
        self._warned: set[str] = set()

    def note(self, text: str) -> None:
        if not self.quiet:
            self._error_stream(text)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._error_stream(f"warning: {text}")

    @contextlib.contextmanager
    def if_long(self, text: str) -> Iterator[None]:
        """Notes `text` if the work inside takes long."""
        timer = threading.Timer(_LONG_SECONDS, self.note, [text])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def error(self, text: str) -> None:
        self._error_stream(f"error: {' '.join(text.splitlines())}")

    def say(self, text: str) -> None:
        if not self.quiet:
            print(printable(storable(text)), flush=True)

    def _error_stream(self, text: str) -> None:
        text = printable(storable(text))
        if self.above:
            self.above(text)
        else:
            print(text, file=sys.stderr, flush=True)
