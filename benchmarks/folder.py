"""Planning a folder of 1 million images in 1,000 classes."""

import time
from pathlib import Path

from benchmarks.kit import Setup, ceiling, line, peak_memory


def _plan(folder: Path, out: Path) -> tuple[float, int]:
    from wdsprep.jobs.ledger import Ledger
    from wdsprep.recipe import Recipe
    from wdsprep.run.drafting import draft_plan, freeze
    from wdsprep.sources.base import Context
    from wdsprep.storage import open_folder

    recipe, ledger, start = Recipe(), Ledger(open_folder(str(out))), time.perf_counter()
    draft = freeze(draft_plan([str(folder)], recipe, Context(recipe.source, recipe.limits), ledger, print), ledger)
    return time.perf_counter() - start, sum(unit.estimate for unit in draft.plan.units)


def run(setup: Setup) -> None:
    for group in range(1000):
        (folder := setup.scratch / "million" / f"n{group:08d}").mkdir(parents=True)
        for number in range(1000):
            (folder / f"n{group:08d}_{number}.JPEG").touch()
    (seconds, files), megabytes = peak_memory(_plan, setup.scratch / "million", setup.scratch / "planned")
    line(f"{files:,} files, with a peak of {megabytes:.0f} MB", f"{seconds:.1f} s", ceiling(seconds, 60, " s"))
