"""Datasets of any size, written by wdsprep's own writer from made-up arrays."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from wdsprep.dataset.codecs.members import encode_image
from wdsprep.dataset.codecs.padding import is_trimmed
from wdsprep.dataset.codecs.state_types import is_in_blocks
from wdsprep.dataset.codecs.states import to_blocks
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


def _made_up(column: Column, count: int, random: np.random.Generator) -> Sequence[np.ndarray] | np.ndarray:
    """As it is stored. A trimmed caption has any length from an eighth of its `max_length` on."""
    shape = [side or column.settings["max_length"] for side in column.shape]
    values = random.standard_normal((count, *shape), np.float32)
    stored = to_blocks(torch.from_numpy(values)).numpy() if is_in_blocks(column) else values.astype(column.dtype)
    if not is_trimmed(column):
        return stored
    return [row[: random.integers(len(row) // 8, len(row) + 1)] for row in stored]


def batches(plan: Plan, unit: int, samples: int, size: int = 32) -> Iterator[tuple[Batch, Arrays]]:
    random = np.random.default_rng(unit)
    arrays = {column.name: _made_up(column, min(size, samples), random) for column in plan.columns if column.shape}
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
