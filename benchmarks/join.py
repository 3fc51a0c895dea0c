"""A join against 10 million rows, in no order."""

import functools
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet

import wdsprep
from benchmarks.kit import Setup, alone, ceiling, line, peak_memory, race

ROWS = 10_000_000


def _write_table(path: Path) -> None:
    order = np.random.default_rng(0).permutation(ROWS)
    schema = pyarrow.schema([("url", pyarrow.string()), ("text", pyarrow.string())])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for keys in np.split(order, 10):
            urls = [f"https://example.com/photos/{key:09d}.jpg" for key in keys]
            texts = [f"A caption of the usual length, which describes photo number {key} in one line." for key in keys]
            writer.write_table(pyarrow.table([urls, texts], schema))


def _first_part(tars: list[str], out: Path, table: Path) -> float:
    """One part only, because a complete dataset's index is deleted."""
    fields = {"vae": "none", "join.table": table, "join.caption": "text"}
    start = time.perf_counter()
    wdsprep.prepare([*tars, "pipe:false"], out, set=fields, part=(0, 2), workers=2, quiet=True)
    return time.perf_counter() - start


def _milliseconds(tar: str, index: Path | None) -> float:
    from benchmarks.workers import run_worker
    from wdsprep.sources.selection.join import Join, JoinSpec
    from wdsprep.sources.spec import SourceSpec

    return 1000 / run_worker(
        tar, Join(JoinSpec(table="unused", caption=("text",)), SourceSpec(), index) if index else None
    )


def run(setup: Setup) -> None:
    table, out, tars = setup.scratch / "table.parquet", setup.scratch / "joined", setup.tars("join", 3, 1000)
    alone(_write_table, table)
    seconds, megabytes = peak_memory(_first_part, tars, out, table)
    index = next((out / ".wdsprep/join").iterdir())
    line(
        "indexing, and a job of 2,000 samples",
        f"{seconds:.0f} s",
        f"index of {index.stat().st_size / 1e9:.1f} GB on disk",
    )
    line("peak anonymous memory, all processes", f"{megabytes:.0f} MB", ceiling(megabytes, 1000, " MB"))
    contenders = {"plain": None, "joined": index}
    times = race({name: functools.partial(_milliseconds, tars[1], x) for name, x in contenders.items()}, setup.rounds)
    added = 100 * (times["joined"] / times["plain"] - 1)
    line(f"added to a worker's {times['plain']:.2f} ms a sample", f"{added:.1f}%", ceiling(added, 10, "%"))
