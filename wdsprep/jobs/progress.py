"""One display for all ranks of a pass."""

import contextlib
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from wdsprep.jobs.console import Console
from wdsprep.jobs.ranks.messages import Status
from wdsprep.text import human_rate, human_time

_PLAIN_LINE_SECONDS = 10
_RATE_WINDOW = 120  # ticks


@dataclass(frozen=True)
class Totals:
    """All ranks' counts for a pass."""

    written: int
    skipped: Counter[str]
    skipped_ahead: Counter[str]
    examples: dict[str, str]
    units: int
    failed: int
    progress: float  # in units
    seconds: Counter[str]
    writer_seconds: Counter[str]

    @classmethod
    def of(cls, statuses: Sequence[Status]) -> "Totals":
        return cls(
            written=sum(status.written for status in statuses),
            skipped=sum((Counter(status.skipped) for status in statuses), Counter()),
            skipped_ahead=sum((Counter(status.skipped_ahead) for status in statuses), Counter()),
            examples={key: text for status in statuses for key, text in status.examples.items()},
            units=sum(status.units for status in statuses),
            failed=sum(status.failed for status in statuses),
            progress=sum(status.progress for status in statuses),
            seconds=sum((Counter(status.seconds) for status in statuses), Counter()),
            writer_seconds=sum((Counter(status.writer_seconds) for status in statuses), Counter()),
        )


class Progress:
    def __init__(self, units: int, finished: int, wanted: int | None) -> None:
        """`wanted` is what a limit still asks for."""
        self.units, self.finished, self.wanted = units, finished, wanted
        self._history: deque[tuple[float, int, float]] = deque(maxlen=_RATE_WINDOW)
        self.rate = 0.0

    def update(self, totals: Totals) -> tuple[float, str]:
        """The fraction of this run that is done, and a line of text."""
        done = min(1.0, (totals.progress + totals.failed) / max(1, self.units - self.finished))
        if self.wanted:
            done = max(done, min(1.0, totals.written / self.wanted))
        now = time.monotonic()
        if not self._history or self._history[-1][1:] != (totals.written, done):
            self._history.append((now, totals.written, done))
        (start, written, earlier), (latest, *_) = self._history[0], self._history[-1]
        self.rate, left = 0.0, "-:--:--"
        if latest > start:
            self.rate = max(0.0, (totals.written - written) / (latest - start))
        if done > earlier:
            left = human_time((1 - done) * (now - start) / (done - earlier))
        parts = [
            f"{totals.written:,} samples",
            human_rate(self.rate),
            f"{self.finished + totals.units:,}/{self.units:,} units",
            f"{totals.skipped.total():,} skipped",
        ]
        if totals.failed:
            parts.append(f"{totals.failed:,} failed")
        return done, ", ".join([*parts, f"{left} left"])


@contextlib.contextmanager
def _display(console: Console) -> Iterator[Callable[[float, str], None]]:
    if console.quiet or not sys.stderr.isatty():
        last = time.monotonic()

        def plain(done: float, text: str) -> None:
            nonlocal last
            if time.monotonic() - last >= _PLAIN_LINE_SECONDS:
                last = time.monotonic()
                console.note(f"{done:4.0%} {text}")

        yield plain
        return
    import rich.console
    from rich import progress

    terminal = rich.console.Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = progress.BarColumn(12), progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(
        *columns,
        console=terminal,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task, console.above = bar.add_task("", total=1), terminal.print
        try:
            yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)
        finally:
            console.above = None


@contextlib.contextmanager
def watching(
    console: Console, progress: Progress, totals: Callable[[], Totals], observe: Callable[[Totals], None]
) -> Iterator[None]:
    """Shows the totals and hands them to `observe`, four times a second."""
    over = threading.Event()

    def tick() -> None:
        with _display(console) as show:
            last = False
            while not last:
                last = over.wait(0.25)
                now = totals()
                show(*progress.update(now))
                observe(now)

    thread = threading.Thread(target=tick, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def counting(console: Console, total: int, noun: str) -> Iterator[Callable[[int], None]]:
    """The same display for a plain count. Gives a function that adds to it."""
    done, start, shown = 0, time.monotonic(), 0.0
    with _display(console) as show:

        def advance(count: int) -> None:
            nonlocal done, shown
            done, now = done + count, time.monotonic()
            if done and now - shown > 0.1:
                shown = now
                show(done / total, f"{done:,}/{total:,} {noun}, {human_time((now - start) * (total / done - 1))} left")

        yield advance
