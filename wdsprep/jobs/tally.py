"""One rank's counts for a pass."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from wdsprep.jobs.ranks.messages import Status
from wdsprep.records import Failure, Task


class UnitInProgress(Protocol):
    task: Task
    written: int
    skipped: Counter[str]

    @property
    def progress(self) -> float: ...


@dataclass
class Tally:
    """`Status` explains the counts. Threads that add to them hold `lock`."""

    written: int = 0
    units: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    skipped_ahead: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)  # by source
    seconds: dict[str, float] = field(default_factory=dict)
    writer_seconds: dict[str, float] = field(default_factory=lambda: {"cpu": 0.0, "disk": 0.0})
    must_stop: bool = False  # this rank can commit nothing more
    unfinished: set[UnitInProgress] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def status(self, pass_name: str) -> Status:
        with self.lock:
            staged = [unit for unit in self.unfinished if unit.task.staged]
            return Status(
                pass_name=pass_name,
                written=self.written + sum(unit.written for unit in self.unfinished),
                skipped=sum((Counter(dict(unit.skipped)) for unit in self.unfinished), self.skipped),
                skipped_ahead=sum((Counter(dict(unit.skipped)) for unit in staged), self.skipped_ahead),
                examples=dict(self.examples),
                units=self.units,
                failed=len(self.failures),
                progress=self.units + sum(unit.progress for unit in self.unfinished),
                seconds=dict(self.seconds),
                writer_seconds=self.writer_seconds,
                time=time.monotonic(),
            )
