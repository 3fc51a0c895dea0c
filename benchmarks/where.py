"""What `where` adds to the Loader's start on a million samples, and what the fields in the index cost to write."""

import functools
import json
import random
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.kit import Setup, alone, ceiling, line
from benchmarks.synthetic import make_plan, write_dataset
from wdsprep.dataset.columns import Column, Role
from wdsprep.dataset.fields import columns_with_fields
from wdsprep.dataset.reader import Reader
from wdsprep.recipe import Recipe

_SHARD_SAMPLES = 10_000
_SCORE = Column.array("score", Role.OUTPUT, "float16", (1,), view="image", encoder="score")
_WORDS = ("a", "the", "of", "on", "red", "old", "dog", "cat", "fox", "street", "photo", "painting", "tree", "water")
_CONDITIONS = (
    ["score >= 0.5"],
    ["aesthetic >= 5"],
    ["similarity > 0.3"],  # a number as text, as a CSV gives it
    ["txt contains 'red fox'"],
    ["tags contains fox"],
    ["score >= 0", "min_side >= 512", "language == en", "txt not contains painting"],
)


@functools.cache
def _web_samples() -> dict[str, list[bytes]]:
    """One shard's captions and records, with metadata as img2dataset stores it. They all differ."""
    draws, captions, records = random.Random(0), [], []
    for number in range(_SHARD_SAMPLES):
        caption, sha256 = " ".join(draws.choices(_WORDS, k=12)), draws.randbytes(32).hex()
        url, size = f"https://example.com/{draws.randbytes(20).hex()}.jpg", draws.choices(range(256, 2000), k=2)
        metadata = {"caption": caption, "url": url, "key": f"{number:09d}", "status": "success", "error_message": None}
        rest = {"aesthetic": draws.uniform(1, 9), "similarity": str(draws.random()), "tags": draws.sample(_WORDS, 3)}
        rest |= {"language": draws.choice(["en", "de"]), "width": size[0], "height": size[1], "sha256": sha256}
        record = {"source": "/data/00000.tar", "source_key": f"{number:09d}", "url": url, "sha256": sha256}
        cut = {"width": size[0], "height": size[1], "crop": [0, 0, 256, 256], "size": [256, 256]}
        captions.append(caption.encode())
        records.append(json.dumps({**record, **cut, "meta": json.dumps({**metadata, **rest})}).encode())
    return {"txt": captions, "json": records}


def _seconds(dataset: Path, where: list[str]) -> tuple[float, float]:
    """From making a Loader to its first batch, in a new process. Also gives its number of steps."""
    from wdsprep import Loader

    start = time.perf_counter()
    next(iter(loader := Loader(dataset, 64, where=where)))
    return time.perf_counter() - start, len(loader)


def _medians(dataset: Path, where: list[str], rounds: int) -> list[float]:
    return np.median([alone(_seconds, dataset, where) for _ in range(rounds)], 0).tolist()


def _microseconds_to_write(dataset: Path) -> float:
    from wdsprep.dataset.field_columns import make_columns

    shard = Reader.open(dataset).shard(0)
    members = [(x, [own for _, (own,) in shard.scan([x.name])]) for x in columns_with_fields(shard.columns.values())]
    start = time.process_time()
    shard.tars[0].index.to_parquet(make_columns(members))
    return 1e6 * (time.process_time() - start) / _SHARD_SAMPLES


def run(setup: Setup) -> None:
    dataset, shards = setup.scratch / "web", max(1, setup.files // _SHARD_SAMPLES)
    write_dataset(dataset, make_plan(shards, [_SCORE], Recipe()), _SHARD_SAMPLES, _web_samples())
    size = sum(path.stat().st_size for path in dataset.glob("index/*")) / (shards * _SHARD_SAMPLES)
    cost = statistics.median(_microseconds_to_write(dataset) for _ in range(setup.rounds))
    line(f"{shards * _SHARD_SAMPLES:,} samples: making the index", f"{cost:.1f} µs a sample", f"{size:.0f} bytes each")
    plain, all_steps = _medians(dataset, [], setup.rounds)
    line("the Loader's start with no condition", f"{plain:.2f} s")
    for where in _CONDITIONS:
        seconds, steps = _medians(dataset, where, setup.rounds)
        name, added = where[0] if len(where) == 1 else f"{len(where)} conditions", seconds - plain
        line(f"{name}, which keeps {steps / all_steps:.0%}", f"{added:+.2f} s", ceiling(added, 2, " s"))
