"""Runs each part of the report in a process of its own, so that a crash or a hang costs only that part."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from wdsprep.processes import die_with_parent

ROOT = Path(__file__).parents[2]


def _serve(connection: Connection, function: Callable[[], dict[str, Any]]) -> None:
    os.setsid()  # so that its workers and compilers can be ended with it
    die_with_parent()
    warnings.simplefilter("ignore")
    importlib.import_module("diffusers").logging.set_verbosity_error()
    connection.recv()
    try:
        connection.send(function())
    except Exception as error:
        connection.send({"failed": f"{type(error).__name__}: {error}"[:500], "traceback": traceback.format_exc()})


class Part:
    """Its process starts at once and does its imports, but touches the device only after `go`."""

    def __init__(self, function: Callable[[], dict[str, Any]]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, function))
        self._process.start()
        theirs.close()

    def go(self) -> None:
        with contextlib.suppress(OSError):  # `result` says that it died
            self._connection.send(None)

    def result(self, seconds: float) -> dict[str, Any]:
        """What the function returned, or else `failed` with the reason."""
        try:
            if self._connection.poll(max(seconds, 0)):
                return self._connection.recv()
            return {"failed": "it ran out of time"}
        except (EOFError, OSError):
            self._process.join(5)
            return {"failed": f"its process died with status {self._process.exitcode}"}
        finally:
            self.end()

    def end(self) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def gpu_tests(selection: Sequence[str], log: Path) -> dict[str, Any]:
    """Writes to `log` as it goes, so that tests that run out of time still leave their results so far."""
    command = [sys.executable, "-u", "-m", "pytest", "-v", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
    with log.open("w") as output:
        run = subprocess.run([*command, *selection], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
    last_line = log.read_text().strip().rpartition("\n")[2].strip("= ")
    if run.returncode:
        return {"failed": last_line}
    return {"passed": last_line}
