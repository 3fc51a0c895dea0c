"""The whole job on the CPU against the first release's, which is taken from git."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.kit import ROOT, Setup, code_of, line, race, verdict

COMMIT = "4a2455d"


def _seconds(code: Path, vae: str, tars: list[str], scratch: Path) -> float:
    """From the command's start to its end, so loading and checking the model count too."""
    command = [sys.executable, "-m", "wdsprep.encode", *tars, "--out", tempfile.mkdtemp(dir=scratch), "--vae", vae]
    start = time.perf_counter()
    subprocess.run([*command, "--device", "cpu", "--quiet"], cwd=code, env=os.environ | {"PYTHONPATH": ""}, check=True)
    return time.perf_counter() - start


def run(setup: Setup) -> None:
    tars, codes = setup.tars("release", 5, 10), {"then": code_of(COMMIT, setup.scratch), "now": ROOT}
    contenders = {name: functools.partial(_seconds, x, setup.vae, tars, setup.scratch) for name, x in codes.items()}
    seconds = race(contenders, setup.rounds)
    line(f"commit {COMMIT}, 50 photos", f"{seconds['then']:.1f} s")
    line("this checkout", f"{seconds['now']:.1f} s", verdict(seconds["then"] / seconds["now"], 1))
