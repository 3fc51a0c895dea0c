"""Planning a folder of images in classes of 1,000, and with `--against` the same in another commit."""

import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.kit import ROOT, Setup, ceiling, code_of, line, result_in, verdict

_CLASS_SIZE = 1000


def _plan(folder: Path, out: Path) -> tuple[float, int]:
    """Later commits call this by its name, to compare themselves with this one."""
    from wdsprep.jobs.ledger import Ledger
    from wdsprep.recipe import Recipe
    from wdsprep.run.drafting import draft_plan, freeze
    from wdsprep.sources.base import Context
    from wdsprep.storage import open_folder

    recipe, ledger, start = Recipe(), Ledger(open_folder(str(out))), time.perf_counter()
    draft = freeze(draft_plan([str(folder)], recipe, Context(recipe.source, recipe.limits), ledger, print), ledger)
    return time.perf_counter() - start, sum(unit.estimate for unit in draft.plan.units)


def _write_files(folder: Path, count: int) -> None:
    for number in range(count):
        group, nth = divmod(number, _CLASS_SIZE)
        if not nth:
            (folder / f"n{group:08d}").mkdir(parents=True)
        (folder / f"n{group:08d}" / f"n{group:08d}_{nth}.JPEG").touch()


def _measure(code: Path, folder: Path, setup: Setup) -> tuple[float, float]:
    """The seconds and the peak MB."""
    out = tempfile.mkdtemp(dir=setup.scratch)
    call = f"kit.peak_memory(row._plan, pathlib.Path({str(folder)!r}), pathlib.Path({out!r}))"
    (seconds, files), megabytes = result_in(code, "folder", call)
    if files != setup.files:
        raise SystemExit(f"the code in {code} planned {files:,} of {setup.files:,} files")
    return seconds, megabytes


def run(setup: Setup) -> None:
    _write_files(folder := setup.scratch / "classes", setup.files)
    codes = [ROOT, code_of(setup.against, setup.scratch)] if setup.against else [ROOT]
    rounds = [[_measure(code, folder, setup) for code in codes] for _ in range(setup.rounds)]
    (seconds, megabytes), *others = np.median(rounds, 0)
    line(f"{setup.files:,} files, with a peak of {megabytes:.0f} MB", f"{seconds:.1f} s", ceiling(seconds, 60, " s"))
    for then, megabytes in others:
        line(f"at {setup.against}, with a peak of {megabytes:.0f} MB", f"{then:.1f} s", verdict(then / seconds, 1))
