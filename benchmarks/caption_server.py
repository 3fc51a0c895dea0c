"""How busy one rank keeps a mock server that has 64 slots and a fixed delay."""

import contextlib
import statistics
import threading
import time
from collections.abc import Mapping
from typing import Any

import wdsprep
from benchmarks.chat_server import ChatServer, Reply, completion
from benchmarks.kit import Setup, alone, line

SLOTS, DELAY = 64, 1.0
TARS, SAMPLES_IN_A_TAR = 8, 250


class _Slots:
    """A request waits for a slot, and holds it for the delay."""

    def __init__(self) -> None:
        self._free, self.starts = threading.Semaphore(SLOTS), list[float]()

    def respond(self, body: dict[str, Any], headers: Mapping[str, str]) -> Reply:
        with self._free:
            self.starts.append(time.perf_counter())
            time.sleep(DELAY)
        return completion("A photo of something, in a place.")

    def busy_share(self) -> float:
        """From the first sample's request to the last answer. The request before them only checks the server."""
        starts = sorted(self.starts)[1:]
        return len(starts) * DELAY / (SLOTS * (starts[-1] + DELAY - starts[0]))


def _caption(tars: list[str], out: str, url: str) -> int:
    fields = {"vae": "none", "captioners.long.model": "a-model", "captioners.long.url": url}
    return wdsprep.prepare(tars, out, set=fields, quiet=True).samples


def run(setup: Setup) -> None:
    tars, shares = setup.tars("to-caption", TARS, SAMPLES_IN_A_TAR), []
    for number in range(setup.rounds):
        slots = _Slots()
        with contextlib.closing(ChatServer(slots.respond)) as server:
            samples = alone(_caption, tars, str(setup.scratch / f"captioned-{number}"), server.url)
        assert samples == len(slots.starts) - 1 == TARS * SAMPLES_IN_A_TAR
        shares.append(slots.busy_share())
    share = statistics.median(shares)
    target = f"target 90% {'met' if share >= 0.9 else 'MISSED'}"
    line(f"{SLOTS} slots, {DELAY:g} s for each of {TARS * SAMPLES_IN_A_TAR:,} photos", f"{share:.1%} busy", target)
