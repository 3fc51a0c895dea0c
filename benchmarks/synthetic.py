"""Datasets of any size, written by wdsprep's own writer from made-up arrays."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wdsprep.dataset.codecs.members import encode_image
from wdsprep.dataset.columns import CAPTION, LABEL, RECORD, Column
from wdsprep.dataset.manifest import Runtime
from wdsprep.encoders.base import Arrays
from wdsprep.jobs.ledger import Ledger
from wdsprep.plan import completion
from wdsprep.plan.plan import Plan, save_plan
from wdsprep.recipe import Recipe
from wdsprep.records import Batch, End, Task, Unit
from wdsprep.run.writing.unit_output import UnitOutput
from wdsprep.storage import open_folder

_RECORD = {"source": "synthetic", "source_key": "0", "url": "https://example.com/photos/0.jpg", "width": 640}
_RECORD |= {"height": 480, "crop": [80, 0, 560, 480], "crop_top_left": [0, 43], "size": [256, 256], "meta": "{}"}
RUNTIME = Runtime(device="synthetic", precisions={}, forms={}, batch_size=32, threads=1)
_PLAIN = {
    "png": encode_image(np.zeros((8, 8, 3), np.uint8), "png"),
    "json": json.dumps(_RECORD).encode(),
    "txt": b"A caption of about the length that real ones have.",
    "cls": b"7",
}


def make_plan(units: int, arrays: list[Column], recipe: Recipe, labels: bool = False) -> Plan:
    columns = [*arrays, CAPTION, *[LABEL] * labels, RECORD]
    return Plan(recipe, {}, columns, [], [Unit("tar", f"{n:05d}.tar", index=n) for n in range(units)])


def batches(plan: Plan, unit: int, samples: int, size: int = 32) -> Iterator[tuple[Batch, Arrays]]:
    random = np.random.default_rng(unit)
    arrays = {c.name: random.normal(size=(size, *c.shape)).astype(c.dtype) for c in plan.columns if c.shape}  # type: ignore[arg-type]
    for start in range(0, samples, size):
        keys = [f"{unit:012x}{position:012x}" for position in range(start, min(start + size, samples))]
        members = {member: [data] * len(keys) for member, data in _PLAIN.items()}
        yield (
            Batch(unit, (256, 256), keys, members, {}, [], {}, 0),
            {name: x[: len(keys)] for name, x in arrays.items()},
        )


def write_dataset(path: Path, plan: Plan, samples_per_unit: int, own: dict[str, list[bytes]] | None = None) -> None:
    """`own` has a unit's members, where they are not to be the same in all samples."""
    ledger = Ledger(open_folder(str(path)))
    save_plan(ledger.folder, plan)
    for unit in plan.units:
        output = UnitOutput(Task(unit), plan, ledger.folder)
        for batch, arrays in batches(plan, unit.index, samples_per_unit, 256):
            rows = slice(output.written, output.written + len(batch.keys))
            batch.members.update({name: members[rows] for name, members in (own or {}).items()})
            output.add(batch, arrays)
        ledger.commit(output.seal(End(unit.index, samples_per_unit), RUNTIME), output.files)
        output.discard()
    completion.finalize(plan, ledger, completion.summarize(plan, completion.audit(plan, ledger, plan.units)[0]))
