"""How large a dataset will be, from its first samples."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wdsprep.dataset.codecs.arrays import NPY_HEADER_BYTES, as_members
from wdsprep.dataset.codecs.state_types import stored_dtype, stored_shape
from wdsprep.dataset.columns import TIME, TIME_STRIDE, Column, Role
from wdsprep.dataset.shard import stored_size
from wdsprep.jobs.console import Console
from wdsprep.media.images.spec import pixels_tensor
from wdsprep.plan.plan import Plan
from wdsprep.records import MAIN, Batch, Unit
from wdsprep.run.device.engine import Engine
from wdsprep.storage import Folder, LocalFolder, tar
from wdsprep.text import human_bytes


def _known_bytes(column: Column, batch: Batch) -> int | None:
    """What one sample's member takes in a shard. None if only its model can tell."""
    shape = stored_shape(column)
    if column.role is Role.LATENT:
        _, *frames, height, width, _ = batch.tensors[pixels_tensor(column.view or MAIN)].shape
        in_time = [1 + (frames[0] - 1) // column.settings[TIME_STRIDE]] if TIME in column.axes else []
        shape = shape[0], *in_time, height // column.settings["stride"], width // column.settings["stride"]
    if None in shape:
        return None
    length = NPY_HEADER_BYTES + np.dtype(stored_dtype(column)).itemsize * math.prod(filter(None, shape))
    return tar.BLOCK + length + -length % tar.BLOCK


def sample_bytes(engine: Engine, columns: Sequence[Column], batches: Sequence[Batch]) -> float:
    """The mean for these batches. A model runs only if a column's size depends on it."""
    total = 0
    for batch in batches:
        members = batch.members
        known = {x.member: _known_bytes(x, batch) for x in columns if x.member not in members}
        if unknown := {x.encoder for x in columns if known.get(x.member, 0) is None}:
            runners = [runner for runner in engine.runners if runner.encoder.name in unknown]
            members = members | as_members(Engine(runners, engine.hardware).encode(batch))
        for column in columns:
            if column.member in members:
                total += stored_size(members[column.member])
            else:
                total += len(batch.keys) * (known[column.member] or 0)
    return total / sum(len(batch.keys) for batch in batches)


def likely_samples(plan: Plan, batches: Sequence[Batch], looked_at: Sequence[Unit], units: Sequence[Unit]) -> int:
    """In `units`, if they keep as large a share as the start of `looked_at`, from which the batches come."""
    last, kept = batches[-1], sum(len(batch.keys) for batch in batches)
    read_whole = sum(unit.estimate for unit in looked_at if unit.index < last.unit)
    read_in_part = sum(unit.estimate * (last.progress or 1) for unit in looked_at if unit.index == last.unit)
    kept_share = kept / max(read_whole + read_in_part, 1e-9)
    samples = round(kept_share * sum(unit.estimate for unit in units))
    return min(samples, plan.recipe.limit or samples)


def describe_total(samples: int, each: float) -> str:
    return f"About {samples:,} samples of {human_bytes(each)}: {human_bytes(samples * each)}."


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def check_room(folder: Folder, needed: float, console: Console) -> None:
    if isinstance(folder, LocalFolder) and needed > (free := _free_bytes(folder.root)):
        console.warn(f"the disk of {folder.url} is too small: it has {human_bytes(free)} free")
