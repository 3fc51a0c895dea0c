"""A plan of 100,000 units, with made-up receipts of 10,000 samples each."""

import time
from pathlib import Path

import wdsprep
from benchmarks.kit import Setup, ceiling, line
from benchmarks.synthetic import RUNTIME
from wdsprep.dataset import layout
from wdsprep.dataset.manifest import Shard
from wdsprep.jobs.ledger import Ledger
from wdsprep.jobs.receipts import Receipt, Sums
from wdsprep.plan.plan import Plan
from wdsprep.plan.schedule import Schedule
from wdsprep.recipe import Recipe
from wdsprep.records import Unit
from wdsprep.run.drafting import draft_plan, freeze
from wdsprep.sources.base import Context
from wdsprep.storage import open_folder

UNITS = 100_000


def _timed_start(what: str, pattern: str, out: Path) -> Plan:
    recipe, ledger, start = Recipe(), Ledger(open_folder(str(out))), time.perf_counter()
    draft = freeze(draft_plan([pattern], recipe, Context(recipe.source, recipe.limits), ledger, print), ledger)
    tasks, seconds = Schedule(draft.plan.units, draft.finished).next_round(), time.perf_counter() - start
    line(f"{what}, with {len(tasks):,} to do", f"{seconds:.1f} s", ceiling(seconds, 60, " s"))
    return draft.plan


def _pretend(units: list[Unit], digest: str, out: Path) -> None:
    (out / layout.RECEIPTS).mkdir(exist_ok=True)
    sums = Sums(count=10**7, total=[0.1] * 4, squares=[1e7] * 4)
    for unit in units:
        shard = Shard(
            name=layout.shard_name(unit.index, 0), samples=10_000, bytes=0, sha256="0" * 64, buckets={"256x256": 10_000}
        )
        receipt = Receipt(
            unit=unit.index,
            identity=unit.version.text,
            recipe=digest,
            read=10_001,
            written=10_000,
            skipped={"too_small": 1},
            notes={},
            shards=[shard],
            sums=sums,
            partial=False,
            damage="",
            runtime=RUNTIME,
        )
        (out / shard.name).touch()
        (out / layout.receipt_name(unit.index)).write_text(receipt.model_dump_json())


def run(setup: Setup) -> None:
    (folder := setup.scratch / "many").mkdir()
    for number in range(UNITS):
        (folder / f"{number:06d}.tar").touch()
    pattern, out = f"{folder}/{{000000..{UNITS - 1:06d}}}.tar", setup.scratch / "billion"
    plan = _timed_start("made", pattern, out)
    _pretend(plan.units[:-1000], plan.digest, out)
    _timed_start("resumed", pattern, out)
    _pretend(plan.units[-1000:], plan.digest, out)
    start = time.perf_counter()
    samples, seconds = wdsprep.prepare(pattern, out, quiet=True).samples, time.perf_counter() - start
    line(f"finalised, with {samples:,} samples", f"{seconds:.1f} s", ceiling(seconds, 60, " s"))
