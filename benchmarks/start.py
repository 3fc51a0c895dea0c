"""The Loader's time to its first batch on a million samples, against the commit that `--against` names.

Each code runs this file, to write its own datasets and to read them. A dataset is one shard under a hundred names.
"""

import gc
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.kit import ROOT, Setup, code_of, line, verdict
from benchmarks.synthetic import make_plan, write_dataset
from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import to_npy
from wdsprep.dataset.columns import Column, Role
from wdsprep.dataset.shard import ShardWriter
from wdsprep.recipe import Recipe

_SHARDS, _SHARD_SAMPLES, _BATCH = 100, 10_000, 64
_BUCKETS = (1, 20)


def _write_shard(path: Path, columns: list[Column], buckets: int) -> tuple[dict[str, object], bytes]:
    draws = random.Random(0)
    with open(path, "wb") as file:
        writer = ShardWriter(path.name, file, columns)
        for number in range(_SHARD_SAMPLES):
            cells = 8 + draws.randrange(buckets)
            record = {"source": "synthetic", "source_key": str(number), "url": "", "width": 640, "height": 480}
            members = [to_npy(np.zeros((4, 8, cells), np.float16)), b"caption %d" % number]
            members.append(json.dumps(record | {"size": [8 * cells, 64], "meta": "{}"}).encode())
            writer.add(f"{number:024x}", (8 * cells, 64), members)
        shard, index = writer.finish()
    return shard.model_dump(), index


def _write(dataset: Path, buckets: int) -> None:
    plan = make_plan(1, [Column.array("latent", Role.LATENT, "float16", (4, 8, None), view="image")], Recipe())
    write_dataset(dataset, make_plan(1, [], Recipe()), 1)  # for the manifest's other fields
    manifest, names = (
        json.loads((dataset / layout.MANIFEST).read_text()),
        [layout.shard_name(n, 0) for n in range(_SHARDS)],
    )
    shard, index = _write_shard(dataset / names[0], list(plan.columns), buckets)
    for name in names:
        (dataset / layout.index_name(name)).write_bytes(index)
        if name != names[0]:
            os.link(dataset / names[0], dataset / name)
    manifest["shards"] = [shard | {"name": name, "source": "synthetic"} for name in names]
    manifest["buckets"] = sum((Counter(each["buckets"]) for each in manifest["shards"]), Counter[str]())
    manifest |= {"samples": _SHARDS * _SHARD_SAMPLES, "columns": {x.name: x.as_json() for x in plan.columns}}
    (dataset / layout.MANIFEST).write_text(json.dumps(manifest))


def _seconds(dataset: Path) -> float:
    """Of CPU time, from making the Loader. The files are in the page cache, so nothing else is waited for."""
    from wdsprep import Loader

    gc.collect()  # a pass over what the imports made takes 0.13 s, and falls into this time or not by chance
    start = time.process_time()
    next(iter(Loader(dataset, _BATCH)))
    return time.process_time() - start


def _run_in(code: Path, dataset: Path, buckets: int) -> float:
    command = [sys.executable, "-P", __file__, str(dataset), str(buckets)]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(code)}))


def run(setup: Setup) -> None:
    commit = setup.against or "HEAD"
    codes = {"then": code_of(commit, setup.scratch), "now": ROOT}
    for buckets in _BUCKETS:
        rounds = [
            [_run_in(code, setup.scratch / f"start-{name}-{buckets}", buckets) for name, code in codes.items()]
            for _ in range(1 + setup.rounds)  # the first writes the datasets, and is not counted
        ]
        then, now = map(statistics.median, zip(*rounds[1:], strict=True))
        line(f"buckets: {buckets}; {then:.3f} s at {commit}", f"{now:.3f} s", verdict(then / now, 1))


if __name__ == "__main__":
    if not (folder := Path(sys.argv[1])).exists():
        _write(folder, int(sys.argv[2]))
    print(_seconds(folder))
