"""`verify --deep`: holds a few stored samples against what their sources give now."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsprep.audit.kept import unlike_the_parents
from wdsprep.audit.replay import choose_units, replay
from wdsprep.audit.state import State
from wdsprep.dataset import layout
from wdsprep.dataset.codecs.arrays import as_members
from wdsprep.dataset.codecs.members import decode_sample
from wdsprep.dataset.codecs.states import unpack
from wdsprep.dataset.columns import RECORD, Column, Role, numbered
from wdsprep.dataset.migrations.runs import known_faults
from wdsprep.dataset.reader import Place
from wdsprep.deriving.revisit import Finding, best_of
from wdsprep.encoders.distance import column_distances
from wdsprep.encoders.each_caption import by_caption
from wdsprep.records import Batch
from wdsprep.run.first_look import encode_unconditional, unconditional_inputs
from wdsprep.run.options import Options
from wdsprep.run.startup import Setup

_TOLERANCE = 0.06  # above what a run accepts from a narrow precision, and far below any mix-up
_SAMPLES = 2  # per unit


def _arbitrary_tokens(setup: Setup, tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """By column, as `Encoder.arbitrary_tokens` gives them."""
    found: dict[str, torch.Tensor] = {}
    for encoder in (runner.encoder for runner in setup.models.engine.runners):
        for caption, own in enumerate(by_caption(tensors, encoder.name)):
            found |= {numbered(name, caption): x for name, x in encoder.arbitrary_tokens(own).items()}
    return found


def _difference(
    name: str, column: Column, stored: Any, fresh: Any, left_out: torch.Tensor | None
) -> tuple[float, str | None]:
    """The error, and the fault if it is one. A plug-in's codes may differ in a few places, as floats do."""
    if column.role is Role.MEASURES:  # the other measures follow from the file
        stored, fresh = stored["sha256"], fresh["sha256"]
    if column.role is Role.IMAGE:  # two machines may round a pixel differently
        stored, fresh = stored.astype(np.float32), fresh.astype(np.float32)
    has_same_shape = isinstance(fresh, np.ndarray | np.generic) and fresh.shape == stored.shape
    if has_same_shape and (fresh.dtype.kind == "f" or column.role is Role.OUTPUT):
        error = float(column_distances(column, torch.tensor(stored)[None], torch.tensor(fresh)[None], left_out))
        return error, None if error <= _TOLERANCE else f"{name} is {error:.0%} away from its source's"
    if np.array_equal(stored, fresh):
        return 0.0, None
    return 0.0, f"{name} is not its source's"


def _has_wrong_empty_caption(state: State, setup: Setup) -> bool:
    inputs, stored = unconditional_inputs(setup), state.reader.decoded_empty_caption()
    left_out = _arbitrary_tokens(setup, inputs.tensors)
    for name, fresh in encode_unconditional(setup, inputs).items():
        column = state.manifest.columns[name]
        if _difference(name, column, stored[name], unpack(column, fresh), left_out.get(name))[1]:
            return True
    return False


def _losers(batches: Sequence[Batch]) -> set[tuple[int, int]]:
    """The batch and the row of each finding that is not the best for its sample."""
    met = defaultdict(list)
    for number, batch in enumerate(batches):
        for at, (key, record) in enumerate(zip(batch.keys, map(json.loads, batch.members[RECORD.member]), strict=True)):
            if record.get("finding"):
                met[key, record["source_key"]].append(((number, at), Finding(*record["finding"])))
    best = {own[best_of([finding for _, finding in own], name)][0] for (_, name), own in met.items()}
    return {place for own in met.values() for place, _ in own} - best


def _with_values(state: State, place: Place, names: Sequence[str]) -> list[str]:
    """A picture that was gone when a column was added may be back."""
    shard = state.reader.shard(place[0])
    return [name for name in names if name not in shard.record.missing or shard.member_sizes(name)[place[1]]]


def verify_deeply(
    state: State, bad: set[str], sources: Sequence[str], options: Options, trusted: bool, seed: int
) -> tuple[dict[str, str], int, float]:
    """Faults by file, the number of samples compared, and the largest relative error."""
    units = [unit for unit in choose_units(state, seed) if unit not in map(layout.unit_of_shard, bad)]
    columns, faults, count, worst = state.manifest.columns, {}, 0, 0.0
    named_already = known_faults(state.manifest.models)
    checked = [name for name, x in columns.items() if x.role is not Role.RECORD and x.encoder not in named_already]
    with replay(state, units, _SAMPLES, sources, options, trusted) as (setup, batches):
        setup.models.load(setup.models.make_check())
        if state.manifest.empty_caption and layout.EMPTY_CAPTION not in bad and _has_wrong_empty_caption(state, setup):
            faults[layout.EMPTY_CAPTION] = "it is not the unconditional input that the models give"
        shards = [number for number, shard in enumerate(state.reader.shards) if shard.unit in units]
        rows = state.reader.places_of([key for batch in batches for key in batch.keys], shards)
        losers = _losers(batches)
        for number, batch in enumerate(batches):
            made = batch.members | as_members(setup.models.engine.encode(batch))
            names = [name for name in checked if columns[name].member in made]
            arbitrary = _arbitrary_tokens(setup, batch.tensors)
            for at, key in enumerate(batch.keys):
                if (number, at) in losers:
                    continue
                if key not in rows:
                    faults[layout.shard_name(batch.unit, 0)] = f"it lacks {key}, which its source gives"
                    continue
                count += 1
                valued = _with_values(state, rows[key], names)
                _, stored = state.reader.sample(*rows[key], valued)
                fresh = decode_sample({name: made[columns[name].member][at] for name in valued}, columns)
                for name in sorted(stored.keys() ^ fresh.keys()):
                    ours, theirs = ("has", "lacks") if name in stored else ("lacks", "gives")
                    mismatch = f"{key} {ours} {name}, which its source {theirs}"
                    faults.setdefault(state.reader.shards[rows[key][0]].name, mismatch)
                for name in (name for name in stored if name in fresh):
                    left_out = arbitrary[name][at] if name in arbitrary else None
                    error, fault = _difference(f"{key}'s {name}", columns[name], stored[name], fresh[name], left_out)
                    worst = max(worst, error)
                    if fault:
                        faults.setdefault(state.reader.shards[rows[key][0]].name, fault)
    return faults | unlike_the_parents(state, units, _SAMPLES), count, worst
