"""One start of a job, and its processes."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence

import psutil

from stress.storm.network import Loopback
from stress.storm.store import free_port

_TAG = "WDSPREP_STORM_JOB"  # in the environment of every process of a job, so that even an orphan can be found
_LINGERING_SECONDS = 8


def send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def children(processes: Iterable[psutil.Process], recursive: bool = False) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [x for x in process.children(recursive) if x.status() != psutil.STATUS_ZOMBIE]
    return found


class Job:
    """With `ranks` for each node, it runs under torchrun. With none, it is one process on the last node."""

    def __init__(self, arguments: Sequence[str], network: Loopback, ranks: int, environment: Mapping[str, str]) -> None:
        self._tag, self._log, self._has_launchers = uuid.uuid4().hex, tempfile.TemporaryFile("a+"), bool(ranks)
        self._idle_since: dict[int, float] = {}
        self._had_ranks: set[int] = set()
        commands = [[*network.prefix(network.nodes - 1), sys.executable]]
        if ranks:
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={network.nodes}"]
            torchrun += [f"--nproc_per_node={ranks}", f"--master_addr={network.address(0)}"]
            torchrun += [f"--master_port={free_port()}"]
            commands = [
                [*network.prefix(node), *torchrun, f"--node_rank={node}", f"--local_addr={network.address(node)}"]
                for node in range(network.nodes)
            ]
        self.launchers = [
            psutil.Popen(
                [*command, "-m", "wdsprep.encode", *arguments],
                stdout=self._log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **environment, _TAG: self._tag},
            )
            for command in commands
        ]

    def ranks(self) -> list[psutil.Process]:
        if self._has_launchers:
            return children(self.launchers)
        return [process for process in self.launchers if process.poll() is None]

    def workers(self) -> list[psutil.Process]:
        return children(self.ranks())

    def survivors(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_TAG) == self._tag:
                    found.append(process)
        return found

    def has_ended(self) -> bool:
        """A launcher whose own ranks have ended waits five minutes for a node that is gone. This cuts that short."""
        for node, launcher in enumerate(self.launchers):
            if not self._has_launchers or launcher.poll() is not None:
                continue
            if children([launcher]):
                self._had_ranks.add(node)
            elif node in self._had_ranks and not self.ranks():
                idle_since = self._idle_since.setdefault(node, time.monotonic())
                if time.monotonic() - idle_since > _LINGERING_SECONDS:
                    send([launcher], signal.SIGKILL)
        return all(launcher.poll() is not None for launcher in self.launchers)

    @property
    def output(self) -> str:
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    @property
    def claims_success(self) -> bool:
        """By any node's status, or by its words if it was killed after them."""
        return "\nComplete: " in f"\n{self.output}" or any(launcher.poll() == 0 for launcher in self.launchers)
