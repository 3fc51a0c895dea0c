"""Shuffled, collated batches from the page cache, in samples for each second of CPU time on one core."""

import contextlib
import dataclasses
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.kit import Setup, line, verdict
from benchmarks.synthetic import make_plan, write_dataset
from wdsprep.dataset.columns import Column, Role
from wdsprep.export.api import export_dataset
from wdsprep.recipe import Recipe

ROOT = Path(__file__).parents[1]
READERS = ROOT / ".venv/readers/bin/python"
OTHERS = {"litdata": "LitData", "streaming": "MosaicML streaming", "energon": "Energon", "webdataset": "webdataset"}
SHARDS = 8

LATENT = Column.array("latent", Role.LATENT, "float16", (4, 32, 32), view="image")
STATES = Column.array("t5_hidden", Role.HIDDEN, "float16", (128, 4096), encoder="t5", caption=0)
_TRIMMING = {"padding": "trim", "max_length": 128}
TRIMMED = dataclasses.replace(STATES, shape=(None, 4096), settings=_TRIMMING)
IN_INT8 = dataclasses.replace(TRIMMED, dtype="int8")
GROUPED = "grouped"  # the Loader again, with the last two of the columns in a group each


@dataclass(frozen=True)
class Case:
    title: str
    arrays: list[Column]
    samples: int
    batch_size: int
    targets: dict[str, float]
    others: Sequence[str] = tuple(OTHERS)

    @property
    def columns(self) -> list[str]:
        return [*(column.name for column in self.arrays), "txt"]


_WIDE: dict[str, float] = {"litdata": 5, GROUPED: 0.8}
CASES = [
    Case("4x32x32 latents with captions", [LATENT], 32_000, 64, {"litdata": 3, "webdataset": 20}),
    Case("the same with 128x4096 text states", [LATENT, STATES], 1024, 16, _WIDE),
    Case("the same, trimmed to 16 to 128 tokens", [LATENT, TRIMMED], 1024, 16, _WIDE, ["litdata"]),
    Case("the same, trimmed and in int8", [LATENT, IN_INT8], 1024, 16, _WIDE, ["litdata"]),
]


@contextlib.contextmanager
def _contender(name: str, case: Case, tars: Path) -> Iterator[Callable[[], float]]:
    """Starts a loader's process, and gives a function that times one epoch in it."""
    python = sys.executable if name == "wdsprep" else READERS
    command = [str(x) for x in (python, "-m", "benchmarks.contenders", name, tars, case.batch_size, *case.columns)]
    scratch = str(tars.parent)  # for the libraries' caches
    settings = {"HOME": scratch, "TMPDIR": scratch, "LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1"}
    log, pipe = tars.with_name(f"{name}-{tars.name}.log"), subprocess.PIPE
    with (
        open(log, "w") as errors,
        subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=errors, cwd=ROOT, env=os.environ | settings) as it,
    ):

        def samples_per_second() -> float:
            assert it.stdin and it.stdout
            it.stdin.write(b"\n")
            seconds = it.stdout.readline()
            if not seconds:
                raise SystemExit(f"{name} failed:\n{log.read_text()[-3000:]}")
            return case.samples / float(seconds)

        samples_per_second()  # a first epoch, which is not counted
        yield samples_per_second


def _rates(case: Case, folder: Path, rounds: int) -> dict[str, list[float]]:
    tars, plan = folder / "tars", make_plan(SHARDS, case.arrays, Recipe())
    write_dataset(tars, plan, case.samples // SHARDS)
    groups = {name: [name] for name in case.columns[-2:]}
    write_dataset(folder / GROUPED, dataclasses.replace(plan, groups=groups), case.samples // SHARDS)
    if "energon" in case.others:
        export_dataset(tars, tars, format="energon", quiet=True)
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(_contender(name, case, tars)) for name in ("wdsprep", *case.others)}
        contenders[GROUPED] = stack.enter_context(_contender("wdsprep", case, folder / GROUPED))
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, measure in contenders.items():
                rates[name].append(measure())
    shutil.rmtree(folder)
    return rates


def _report(title: str, rates: list[float], beside: str = "") -> None:
    line(f"  {title} ({min(rates):,.0f} to {max(rates):,.0f})", f"{statistics.median(rates):,.0f} samples/s", beside)


def run(setup: Setup) -> None:
    if not READERS.exists():
        raise SystemExit("the other loaders are not installed; run this row with `make bench ARGS=loader`")
    for case in CASES:
        rates = _rates(case, setup.scratch / "loaders", setup.rounds)
        line(f"{case.title}, in batches of {case.batch_size}", "")
        _report("wdsprep.Loader", rates["wdsprep"])
        ours = statistics.median(rates["wdsprep"])
        ratios = {GROUPED: statistics.median(rates[GROUPED]) / ours}
        ratios |= {name: ours / statistics.median(rates[name]) for name in case.others}
        for name, ratio in ratios.items():
            beside = verdict(ratio, case.targets[name]) if name in case.targets else f"{ratio:.2f}x"
            _report(OTHERS.get(name, "wdsprep.Loader on two groups"), rates[name], beside)
