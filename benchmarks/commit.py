"""The whole job and one worker, against another commit of wdsprep, which `--against` names."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.kit import ROOT, Setup, code_of, line, verdict

_TARGET = 0.97
_CALLS = {
    "the whole job": ("job", "whole_job({vae!r}, 'cpu', {job!r}, pathlib.Path({scratch!r}))"),
    "one worker": ("workers", "run_worker({photos!r})"),
}


def _images_per_second(code: Path, row: str, call: str) -> float:
    """Each commit is measured by its own benchmark, wherever that lies in it."""
    (file,) = [*code.glob(f"benchmarks/{row}.py"), *code.glob(f"*/bench/{row}.py")]
    module = ".".join(file.relative_to(code).with_suffix("").parts)
    program = f"import pathlib, {module} as row; print(row.{call})"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=code, env=os.environ | {"PYTHONPATH": ""})
    return float(output.split()[-1])


def run(setup: Setup) -> None:
    codes = [code_of(setup.against, setup.scratch), ROOT]
    inputs = {"job": setup.tars("commit-job", 5, 8), "photos": setup.tars("commit-workers", 1, 1600)[0]}
    for what, (row, template) in _CALLS.items():
        call = template.format(vae=setup.vae, scratch=str(setup.scratch), **inputs)
        rounds = [[_images_per_second(code, row, call) for code in codes] for _ in range(setup.rounds)]
        then, now = map(statistics.median, zip(*rounds, strict=True))
        line(f"{what}, {then:.3g} images/s at {setup.against}", f"{now:.3g} images/s", verdict(now / then, _TARGET))
