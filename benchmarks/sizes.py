"""One worker that cuts three sizes from each photo, against three jobs of one size each."""

import functools
import time
from collections.abc import Sequence

import torch

from benchmarks.kit import Setup, ceiling, line, race
from benchmarks.workers import batches
from wdsprep.run.device.hardware import keep_large_blocks

_SIZES = (256, 512, 1024)
_SAMPLES = 96


def _milliseconds(tar: str, sizes: Sequence[int]) -> float:
    """Of CPU time for one sample."""
    torch.set_num_threads(1)
    keep_large_blocks()
    start = time.process_time()
    count = sum(len(batch.keys) for batch in batches(tar, sizes=sizes))
    return (time.process_time() - start) / count * 1000


def run(setup: Setup) -> None:
    (tar,) = setup.tars("sizes", 1, _SAMPLES)
    jobs = {f"{size} px alone": [size] for size in _SIZES} | {"all three in one job": list(_SIZES)}
    times = race({name: functools.partial(_milliseconds, tar, sizes) for name, sizes in jobs.items()}, setup.rounds)
    for name, milliseconds in times.items():
        line(name, f"{milliseconds:.1f} ms a sample")
    *separate, together = times.values()
    share = together / sum(separate) * 100
    line("its share of the three jobs' time", f"{share:.0f}%", ceiling(share, 60, "%"))
