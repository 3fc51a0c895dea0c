"""Memory and time per sample of `verify` and of the Loader, at ten times the samples."""

import contextlib
import io
import shutil
import time
from pathlib import Path

import numpy as np

from benchmarks.growth import report_growth
from benchmarks.kit import Setup, alone, peak_memory
from benchmarks.synthetic import make_plan, write_dataset
from wdsprep.dataset.columns import Column, Role
from wdsprep.recipe import Recipe

_LATENT = Column.array(
    "latent", Role.LATENT, "float16", (4, 8, 8), view="image", encoder="latent", settings={"stride": 32}
)
_STATES = Column.array("t5_hidden", Role.HIDDEN, "float16", (256, 4096), encoder="t5", caption=0)
# The columns, and for the small and the large dataset the number of shards and the samples in each.
_CASES = {
    "50,000 to 500,000 samples": ([_LATENT], [(5, 10_000), (50, 10_000)]),
    "200 to 2,000 samples of 2 MB": ([_LATENT, _STATES], [(4, 50), (4, 500)]),
}


def _verify(dataset: Path) -> float:
    from wdsprep import commands

    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if commands.run(["verify", str(dataset)]):
            raise SystemExit(f"`verify` finds {dataset} bad")
    return time.perf_counter() - start


def _epoch(dataset: Path) -> float:
    from wdsprep import Loader

    start = time.perf_counter()
    for _ in Loader(dataset, batch_size=10):
        pass
    return time.perf_counter() - start


def run(setup: Setup) -> None:
    dataset = setup.scratch / "read"
    for case, (columns, shapes) in _CASES.items():
        figures: dict[str, list[tuple[float, float]]] = {"verify": [], "Loader": []}
        for shards, size in shapes:
            alone(write_dataset, dataset, make_plan(shards, columns, Recipe()), size)
            for name, read in (("verify", _verify), ("Loader", _epoch)):
                seconds, memory = np.median([peak_memory(read, dataset) for _ in range(setup.rounds)], 0)
                figures[name].append((1000 * seconds / (shards * size), memory))
            shutil.rmtree(dataset)
        for name, pairs in figures.items():
            report_growth(f"{name}, {case}", *zip(*pairs, strict=True))
