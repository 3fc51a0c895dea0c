"""Shuffles small samples, against copying and hashing their shards."""

import functools
import hashlib
import os
import re
import shutil
import statistics
import time
from pathlib import Path

import wdsprep
from benchmarks.kit import Setup, alone, ceiling, line
from benchmarks.synthetic import make_plan, write_dataset
from wdsprep.dataset.columns import Column, Role
from wdsprep.recipe import Recipe

_SHARD_SAMPLES = 10_000
_FEW, _MANY = 100_000, 1_000_000
_LATENT = Column.array("latent", Role.LATENT, "float16", (4, 8, 8), view="image", encoder="latent")


def _copy_and_hash(dataset: Path, out: Path) -> float:
    """Like wdsprep, it waits until each shard is on the disk."""
    start = time.perf_counter()
    out.mkdir()
    for shard in sorted(dataset.glob("*.tar")):
        digest = hashlib.sha256()
        with open(shard, "rb") as source, open(out / shard.name, "wb") as copy:
            for block in iter(functools.partial(source.read, 2**20), b""):
                digest.update(block)
                copy.write(block)
            copy.flush()
            os.fsync(copy.fileno())
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return seconds


def _shuffle(dataset: Path, out: Path) -> tuple[float, int]:
    """The seconds, and the most bytes that the process has held."""
    remix, start = wdsprep.remix, time.perf_counter()
    assert remix(dataset, out, shuffle=0, shard_samples=_SHARD_SAMPLES, quiet=True).complete
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    (peak,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak) * 1024


def _measure(setup: Setup, samples: int) -> tuple[float, float, float]:
    """The median seconds of the copy and of the shuffle, and the shuffle's bytes of memory."""
    dataset, out = setup.scratch / "in-order", setup.scratch / "result"
    write_dataset(dataset, make_plan(samples // _SHARD_SAMPLES, [_LATENT], Recipe()), _SHARD_SAMPLES)
    rounds = [(alone(_copy_and_hash, dataset, out), *alone(_shuffle, dataset, out)) for _ in range(setup.rounds)]
    size = sum(shard.stat().st_size for shard in dataset.glob("*.tar")) / samples
    shutil.rmtree(dataset)
    copy, shuffle, memory = map(statistics.median, zip(*rounds, strict=True))
    line(
        f"{samples:,} samples of {size / 1000:.1f} kB", f"{shuffle:.1f} s", f"copy {copy:.1f} s, {memory / 1e6:.0f} MB"
    )
    return copy, shuffle, memory


def run(setup: Setup) -> None:
    _, few_seconds, few_bytes = _measure(setup, _FEW)
    copy, seconds, many_bytes = _measure(setup, _MANY)
    growth = 100 * (seconds / _MANY / (few_seconds / _FEW) - 1)
    each = (many_bytes - few_bytes) / (_MANY - _FEW)
    line("the time of a copy", f"{seconds / copy:.2f}x", ceiling(seconds / copy, 3, "x"))
    line("time for one sample", f"{growth:+.0f}%", ceiling(growth, 25, "%"))
    line("memory for each further sample", f"{each:.0f} bytes", ceiling(each, 100, " bytes"))
